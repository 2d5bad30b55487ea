"""An epoch's global batches: mix the sources, group by bucket, cut into steps, and split by rank last."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardflow.order.interleave import Interleave
from shardflow.order.permutation import derive
from shardflow.order.runs import lane_count, shuffle_in_runs


class Supply(NamedTuple):
    """One source. It is gone through in cycles, which run on across epochs."""

    bucket_sizes: tuple[int, ...]
    per_epoch: int
    run_length: int = 1


@dataclass(frozen=True)
class Order:
    supplies: tuple[Supply, ...]
    global_batch: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False


class Picks(NamedTuple):
    """The items of one rank for some steps, end to end."""

    step_sizes: np.ndarray
    source: np.ndarray
    bucket: np.ndarray
    item: np.ndarray  # within that bucket of that source
    cycle: np.ndarray
    padding: np.ndarray


class Epoch:
    def __init__(self, order: Order, epoch: int) -> None:
        self._order = order
        self._starts = np.array([_consumed(supply, epoch) for supply in order.supplies])  # [source, bucket]
        self._counts = np.array([_consumed(supply, epoch + 1) for supply in order.supplies]) - self._starts
        self._bucket_items = self._counts.sum(axis=0)
        spare = 0 if order.drop_last else order.global_batch - 1
        bucket_steps = (self._bucket_items + spare) // order.global_batch
        self._key = derive(order.seed, epoch) if order.shuffle else 0
        self._buckets = Interleave(bucket_steps.tolist(), self._key)
        self.steps = int(bucket_steps.sum())

    def picks(self, steps: np.ndarray, rank: int, world_size: int, slots: range | None = None) -> Picks:
        """`slots` keeps a part of each of the rank's batches."""
        batch = self._order.global_batch
        buckets, bucket_steps = self._buckets.locate(steps)
        sizes = np.minimum(batch, self._bucket_items[buckets] - bucket_steps * batch)
        each, larger_ranks = np.divmod(sizes, world_size)
        counts = each + (rank < larger_ranks)
        first_slots = rank * each + np.minimum(rank, larger_ranks)
        padded = counts == 0
        counts[padded], first_slots[padded] = 1, rank % sizes[padded]
        if slots is not None:
            counts, first_slots = (counts - slots.start).clip(0, len(slots)), first_slots + slots.start

        offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = np.repeat(bucket_steps * batch + first_slots, counts) + offsets
        buckets = np.repeat(buckets, counts)
        sources, items, cycles = np.empty((3, len(positions)), np.int64)
        for bucket in np.unique(buckets).tolist():
            here = np.flatnonzero(buckets == bucket)
            mix = Interleave(self._counts[:, bucket].tolist(), derive(self._key, bucket))
            sources[here], indices = mix.locate(positions[here])
            for source in np.unique(sources[here]).tolist():
                own = sources[here] == source
                items[here[own]], cycles[here[own]] = self._draw(source, bucket, indices[own])
        return Picks(counts, sources, buckets, items, cycles, np.repeat(padded, counts))

    def _draw(self, source: int, bucket: int, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order, supply = self._order, self._order.supplies[source]
        size = supply.bucket_sizes[bucket]
        cycles, items = np.divmod(self._starts[source, bucket] + indices, size)
        if order.shuffle:
            lanes = lane_count(order.global_batch)
            for cycle in np.unique(cycles).tolist():
                key, here = derive(order.seed, cycle, source, bucket), cycles == cycle
                items[here] = shuffle_in_runs(items[here], size, key, supply.run_length, lanes)
        return items, cycles


def _consumed(supply: Supply, epochs: int) -> list[int]:
    """How many items each bucket of a source has given after so many epochs."""
    cycles, rest = divmod(epochs * supply.per_epoch, sum(supply.bucket_sizes))
    taken = Interleave(supply.bucket_sizes, 0).taken(rest)
    return [cycles * size + more for size, more in zip(supply.bucket_sizes, taken, strict=True)]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` in proportion to the weights, by largest remainder."""
    exact = [Fraction(weight) for weight in weights]
    shares = [total * weight / sum(exact) for weight in exact]
    counts = [int(share) for share in shares]
    neediest = sorted(range(len(shares)), key=lambda at: counts[at] - shares[at])
    for at in neediest[: total - sum(counts)]:
        counts[at] += 1
    return counts
