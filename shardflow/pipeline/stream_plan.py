"""The plan for a `Stream`: each process reads its share of the tars, and batches what it finds."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, count, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardflow.errors import UsageError
from shardflow.order.permutation import derive, permute
from shardflow.pipeline.job import Job
from shardflow.pipeline.plan import Batching, Share
from shardflow.pipeline.stream_items import Held, Pick, batched, planned, shuffled, with_neighbours
from shardflow.pipeline.streamed_tar import RawSample, read_samples, shown, size_of
from shardflow.sample import NOTES, PADDING, Item, Kinds
from shardflow.shards.columns import Row, describe
from shardflow.shards.grouping import metadata_of
from shardflow.shards.layout import Layout, Selection
from shardflow.shards.scan import within_limit
from shardflow.shards.writer import frame_rate
from shardflow.stages.chain import Chain
from shardflow.stages.fields.opening import hold_members, open_item
from shardflow.stages.stage import Stage
from shardflow.storage import Read, Storage

_BUFFER_BYTES = 1 << 30  # of a rank's shuffle buffers together
_NEIGHBOURS = 4  # at least, on each side of an item


class StreamOptions(NamedTuple):
    fields: Selection | None
    kinds: Kinds
    fps: float | None
    steps: int | None
    shuffle_buffer: int


class _Arrived(NamedTuple):
    """Stands for a request whose bytes are already here."""

    data: Any

    def result(self) -> Any:
        return self.data

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False


class StreamPlan:
    def __init__(
        self,
        storage: Storage,
        urls: Sequence[str],
        options: StreamOptions,
        stages: Sequence[Stage],
        batching: Batching,
    ) -> None:
        self.storages, self._urls, self._options, self._batching = [storage], urls, options, batching
        self._chain = Chain(stages)
        self._planning = self._chain.planning
        self.chains = [self._chain]
        self.decodes_pictures = bool(self._chain.decoding or self._chain.after_read)

    def num_steps(self, epoch: int, world_size: int) -> int | None:
        if self._options.steps is None and world_size > 1:
            raise UsageError(
                f"a Stream cannot tell how many batches each of {world_size} ranks will get, and unequal "
                "counts would hang them; pass steps= to Stream, or index the tars and use Shards."
            )
        return self._options.steps

    def steps(self, share: Share) -> Generator[list[Job]]:
        rank, world_size = share.topology
        steps = self.num_steps(share.epoch, world_size)
        size = self._batching.global_batch(world_size) // world_size
        # Numbered so that a rank has the same tars for any number of workers, where there are enough.
        reader, readers = share.first * world_size + rank, share.every * world_size
        if steps is None:
            picks: Generator[Pick, None, Any] = self._pass(share, reader, readers, 0)
        else:
            picks = self._endless(share, reader, readers)
        with closing(picks):
            own_steps = len(range(share.first, steps or 0, share.every))
            if steps is None or self._batching.shuffle:
                batches: Iterator[list[Pick]] = batched(picks, size, self._batching.drop_last, {})
                batches = batches if steps is None else islice(batches, own_steps)
            else:
                batches = self._covering(picks, size, own_steps)
            for batch, near in with_neighbours(batches, -(-_NEIGHBOURS // size)):
                yield [self._job(pick, share.epoch, near) for pick in batch]

    def _covering(self, picks: Iterator[Pick], size: int, steps: int) -> Iterator[list[Pick]]:
        """So many batches, which must hold all the picks: unshuffled, each epoch would lose the same."""
        waiting: dict[int, list[Pick]] = {}
        batches = islice(batched(picks, size, False, waiting), steps)
        yield from islice(batches, max(steps - 1, 0))
        last = list(batches)  # held back, since a trainer that knows the length asks for nothing after it
        left = sum(not pick.sample.padding for pick in chain(*waiting.values(), islice(picks, size)))
        if left >= (size if self._batching.drop_last else 1):
            raise UsageError(
                f"steps={self._options.steps} ends the epoch before the tars do, so no epoch would read the "
                "rest; raise steps (repeats are marked in __padding__), or pass shuffle=True."
            )
        yield from last

    def _endless(self, share: Share, reader: int, readers: int) -> Generator[Pick]:
        for cycle in count():
            if not (yield from self._pass(share, reader, readers, cycle)):
                reader, readers = 0, 1  # its own share is empty, so it repeats those of the others

    def _pass(self, share: Share, reader: int, readers: int, cycle: int) -> Generator[Pick, None, int]:
        """Once through a reader's share. Returns the number of items."""
        items = 0
        with closing(self._samples(share.epoch, reader, readers, cycle)) as samples:
            # With steps, a reader whose share gives nothing goes on to all the tars, and is judged on those.
            judged = readers == 1 or self._options.steps is None
            picks = (
                planned(samples, self._planning, judged)
                if self._planning
                else (Pick(held) for held, _ in samples)
            )
            if self._batching.shuffle:
                rng = Random(derive(self._batching.seed, share.epoch, reader, cycle))
                picks = shuffled(picks, rng, self._options.shuffle_buffer, _BUFFER_BYTES // share.every)
            for pick in picks:
                items += 1
                yield pick
        if not items and readers == 1:
            raise UsageError(
                f"the Stream of {shown(self._urls[0])} gives no items: it has no samples, "
                "or every one is filtered out or too short."
            )
        return items

    def _samples(self, epoch: int, reader: int, readers: int, cycle: int) -> Generator[tuple[Held, Row]]:
        """Readers take the tars in turn. Where there are too few, several take turns at one's samples."""
        numbers, seed = np.arange(len(self._urls)), self._batching.seed
        order = permute(numbers, len(numbers), derive(seed, epoch)) if self._batching.shuffle else numbers
        groups = min(len(order), readers)
        turn, sharers = reader // groups, len(range(reader % groups, readers, groups))
        for number in order[reader % groups :: groups].tolist():
            url, layout, columns = shown(self._urls[number]), None, set[str]()
            with closing(read_samples(self.storages[0], self._urls[number])) as samples:
                for ordinal, raw in islice(enumerate(samples), turn, None, sharers):
                    layout = layout or Layout(raw.schema and raw.schema.fields, *self._options[:2])
                    own_seed = derive(seed, epoch, number, ordinal, cycle)
                    yield self._hold(raw, url, layout, own_seed, cycle > 0, columns)

    def _hold(
        self, raw: RawSample, url: str, layout: Layout, seed: int, padding: bool, columns: set[str]
    ) -> tuple[Held, Row]:
        metadata = metadata_of(raw.members)
        record, _ = hold_members(raw.key, raw.members, frame_rate(metadata) or self._options.fps)
        requests: list[tuple[int, Read]] = [
            (record.member(position).offset, _Arrived(data))
            for position, data in enumerate(raw.members.values())
        ]
        row: Row = {}
        if self._planning:
            row = describe(record, layout, metadata if raw.schema else within_limit(metadata, columns))
        return Held(url, record, layout, requests, size_of(raw.members), seed, padding), row

    def _job(self, pick: Pick, epoch: int, near: list[Pick], padding: bool = False) -> Job:
        sample = pick.sample
        seed = derive(sample.seed, pick.window[0])
        job = Job(self._chain, sample.url, sample.record.key, seed, (pick, epoch, near))
        job.plan(self._open, pick, epoch, padding or sample.padding)
        job.requests = sample.requests
        return job

    def _open(self, pick: Pick, epoch: int, padding: bool) -> Item:
        item = open_item(pick.sample.record, pick.sample.layout, self._chain.decoding)
        item[NOTES].update(window=pick.window, bucket=self._chain.shapes[pick.bucket], epoch=epoch)
        item[PADDING] = padding
        return item

    def substitute(self, job: Job, attempt: int) -> Job:
        bad, epoch, near = job.origin
        others = [pick for pick in near if pick.bucket == bad.bucket and pick.sample is not bad.sample]
        pick = others[(job.seed + attempt) % len(others)] if others else bad
        return self._job(pick, epoch, [], padding=True)

    def forget(self, job: Job) -> None:
        """Nothing is cached."""

    def identity(self) -> dict[str, Any]:
        names = json.dumps([*map(shown, self._urls)]).encode()
        return {
            "stream": f"{len(self._urls)}:{xxhash.xxh3_64_hexdigest(names)}",
            "steps": self._options.steps,
        }

    def matching(self, state: Mapping[str, Any]) -> "StreamPlan":
        if state.get("step"):
            raise UsageError(
                "a Stream cannot resume within an epoch; start the next with set_epoch(), "
                "or index the tars and use Shards."
            )
        return self
