"""A source and its stages, as a torch `IterableDataset`."""

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from shardflow.codecs.pool import POOL
from shardflow.errors import UsageError
from shardflow.pipeline.bad_samples import BadSamples
from shardflow.pipeline.callers import outer_batch_size, refuse_restart_under_lightning, under_accelerate
from shardflow.pipeline.cursor import Cursor
from shardflow.pipeline.describe import describe
from shardflow.pipeline.executor import Result, Work, execute
from shardflow.pipeline.indexed_plan import Feed, IndexedPlan
from shardflow.pipeline.job import BadSample
from shardflow.pipeline.map_view import MapView
from shardflow.pipeline.memory import plain_memory, shared_memory
from shardflow.pipeline.plan import Batching, Plan, Share
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.state import check_state, make_state
from shardflow.pipeline.topology import Topology, detect_topology, own_cores
from shardflow.stages.stage import Stage, require, require_counts

_MAX_THREADS = 16


class Source(Protocol):
    def plan(self, stages: Sequence[Stage], batching: Batching) -> Plan: ...


class Pipeline(IterableDataset):
    """Yields this rank's batches or, without a batch size, its items. Each pass over it is a new epoch.

    `batch_size` is per rank; `global_batch_size` is over all ranks, and lets a run resume on another number
    of them. `rank` and `world_size` are those of the data-parallel group, and default to
    `torch.distributed`'s or the launcher's. With `on_error="replace"`, up to `max_errors` bad samples in an
    epoch give their slots to others. An item that takes over `timeout` seconds is an error.
    """

    def __init__(
        self,
        source: Shards | Source,
        *stages: Stage,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        max_errors: int = 100,
        timeout: float = 600,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_counts(
            "Pipeline", batch_size=batch_size, global_batch_size=global_batch_size, world_size=world_size
        )
        require(not (batch_size and global_batch_size), "give batch_size or global_batch_size, not both.")
        require(
            batch_size or global_batch_size or not collate, "collate needs a batch size; for items, use Map."
        )
        require(on_error in ("raise", "replace"), f"on_error={on_error!r}; use 'raise' or 'replace'.")
        require((rank is None) == (world_size is None), "give both rank and world_size, or neither.")
        require(
            rank is None or 0 <= rank < (world_size or 0), f"rank={rank} is outside world_size={world_size}."
        )
        require(
            isinstance(source, Shards) or hasattr(source, "plan"),
            f"a Pipeline starts with Shards(url), Mix or Stream, and got a {type(source).__name__}.",
        )
        self.source, self.stages, self.max_errors = source, stages, max_errors
        self.batching = Batching(
            batch_size, global_batch_size, bool(shuffle), int(seed) % 2**64, bool(drop_last)
        )
        if isinstance(source, Shards):
            plan: Plan = IndexedPlan([Feed(source, stages)], self.batching)
        else:
            plan = source.plan(stages, self.batching)
        self.work = Work(plan, self.batching.batched, collate, on_error == "replace", timeout)
        self.given_topology = None if rank is None or world_size is None else Topology(rank, world_size)
        self.cursor = Cursor()
        self.followers: weakref.WeakSet[Cursor] = weakref.WeakSet()  # of its Loaders
        self._bad = BadSamples(max_errors)
        self._parent_topology: Topology | None = None
        self._in_worker: tuple[int, int] | None = None  # a worker's own epoch and next step
        self._worker_restored = False
        weakref.finalize(self, POOL.release)

    @property
    def topology(self) -> Topology:
        inherited = self._parent_topology if get_worker_info() else None
        return self.given_topology or inherited or detect_topology()

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those replaced in the latest epoch. A DataLoader's workers log theirs instead."""
        return self._bad.as_list()

    def __len__(self) -> int:
        """Steps in an epoch: the same on every rank."""
        if self.cursor.upcoming == (0, 0):
            refuse_restart_under_lightning(self)
        return self.steps_in(self.epoch)

    def steps_in(self, epoch: int) -> int:
        if (steps := self.work.plan.num_steps(epoch, self.topology.world_size)) is None:
            raise TypeError("a Stream has no length unless it is given steps=")
        return steps

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the current one keeps a restored position."""
        require(epoch >= 0, f"epoch={epoch}; epochs count from 0.")
        if under_accelerate(detect_topology().world_size) and epoch <= self.cursor.upcoming[0]:
            return  # its own count starts from 0 on resuming, and stands still when a loop stops early
        for cursor in (self.cursor, *self.followers):
            cursor.set_epoch(epoch)

    @property
    def sampler(self) -> "Pipeline":
        """Lightning, like many a loop, names the epoch through `sampler.set_epoch`."""
        return self

    def as_map(self) -> MapView:
        """The items by number, for a trainer that shuffles, splits and batches them itself."""
        return MapView(self)

    def __iter__(self) -> Iterator[Any]:
        if (worker := get_worker_info()) is None:
            self.cursor.begin()
            return self._own_batches()
        restored = self._in_worker if self._worker_restored else None
        if restored and worker.id == 0:
            self.cursor.move_to(*restored)
        token, several_ranks = (worker.seed - worker.id) % 2**63, self.topology.world_size > 1
        epoch, start = self.cursor.begin_in_worker(worker.id, worker.num_workers, token, several_ranks)
        self._in_worker, self._worker_restored = restored or (epoch, start + worker.id), False
        share = Share(*self._in_worker, worker.num_workers, self.topology)
        steps = self.work.plan.num_steps(epoch, share.topology.world_size)
        self.cursor.requested(epoch, start, steps)
        return self._worker_batches(share, worker.id, 0 if restored else start, steps)

    def _own_batches(self) -> Iterator[Any]:
        per_batch = self._check_caller()
        epoch, first = self.cursor.begin()  # again, since Lightning names the epoch after calling iter()
        results = execute(self.work, Share(epoch, first, 1, self.topology), self.threads(), plain_memory)
        with closing(deliver(results, self.cursor, epoch, self._bad, per_batch)) as delivered:
            yield from (result.batch for result in delivered)

    def _worker_batches(self, share: Share, worker: int, start: int, steps: int | None) -> Iterator[Any]:
        per_batch, threads = self._check_caller(), self.threads(share.every)
        exact_length = steps if isinstance(self.work.plan, IndexedPlan) else None
        for part, count in _worker_parts(share, worker, start, exact_length, per_batch):
            with closing(execute(self.work, part, threads, shared_memory())) as results:
                for taken, result in enumerate(islice(results, count), 1):
                    self._bad.record(share.epoch, result.bad)
                    self._in_worker = share.epoch, (step := part.first + taken * part.every)
                    yield result.batch
                    self.cursor.requested(share.epoch, step, steps, per_batch)

    def _check_caller(self) -> int:
        """Returns how many steps make one of the trainer's batches."""
        under_accelerate(self.topology.world_size)
        return outer_batch_size(self, self.batching.batched)

    def threads(self, processes: int = 1) -> int:
        """The default for each of so many processes."""
        return min(max(own_cores() // processes, 1), _MAX_THREADS) if self.work.plan.decodes_pictures else 1

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's StatefulDataLoader, or a loop over the pipeline itself."""
        if get_worker_info() and self._in_worker:
            return self.state_at(*self._in_worker)
        if (step := self.cursor.step) is None:
            raise UsageError(
                "a DataLoader's workers run ahead of the trainer, so the pipeline cannot know its position; "
                "save the state of a shardflow Loader, or of torchdata's StatefulDataLoader."
            )
        return self.state_at(self.epoch, step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self.position_of(state)
        if get_worker_info():
            self._in_worker, self._worker_restored = position, True
        else:
            for cursor in (self.cursor, *self.followers):
                cursor.move_to(*position)

    def state_at(self, epoch: int, step: int) -> dict[str, Any]:
        return make_state(self.work.plan, self.batching, self.topology.world_size, epoch, step)

    def position_of(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Check a state, and go back to the version of the dataset that it was saved on."""
        plan = self.work.plan.matching(state) if isinstance(state, Mapping) else self.work.plan
        position = check_state(state, plan, self.batching, self.topology.world_size)
        self.work = replace(self.work, plan=plan)
        return position

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return self.__dict__ | {"followers": (), "_parent_topology": self.topology}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, followers=weakref.WeakSet())

    def __repr__(self) -> str:
        return describe(self)


def _worker_parts(
    share: Share, worker: int, start: int, steps: int | None, per_batch: int
) -> list[tuple[Share, int | None]]:
    """A DataLoader worker's steps, and how many of each part to take.

    Workers take turns by step, except that each takes a whole batch of an epoch's last items. Otherwise each
    would end on a short batch, more than `len()` promised, and a trainer that stops there would lose them.
    """
    if per_batch == 1 or steps is None:
        return [(share, None)]
    tail = steps - (steps - start) % (per_batch * share.every)
    # A saved position is always between batches: before the tail, on entering it, or past this worker's.
    entering = share.first <= tail + worker
    return [
        (share, len(range(share.first, tail, share.every))),
        (share._replace(first=tail + worker * per_batch, every=1), per_batch if entering else 0),
    ]


def deliver(
    results: Generator[Result], cursor: Cursor, epoch: int, bad: BadSamples, per_batch: int = 1
) -> Generator[Result]:
    """Count results as the trainer takes them."""
    with closing(results):
        for count, result in enumerate(results, 1):
            bad.record(epoch, result.bad)
            cursor.delivered(epoch, count, per_batch)
            yield result
    cursor.finished(epoch)
