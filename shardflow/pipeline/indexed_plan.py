"""The plan for indexed sources: from positions in an epoch to jobs."""

import copy
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardflow.errors import UsageError
from shardflow.order.epoch import Epoch, Order, Supply, apportion
from shardflow.order.permutation import derive
from shardflow.order.runs import lane_count
from shardflow.pipeline.item_table import build_item_table
from shardflow.pipeline.job import Job
from shardflow.pipeline.plain_job import MAX_BYTES, PlainJob, Readers, plain_readers
from shardflow.pipeline.plan import Batching, Share
from shardflow.pipeline.reading import Origin, read_ahead, request
from shardflow.pipeline.shards import Shards
from shardflow.pipeline.sharing import share_decodes
from shardflow.sample import NOTES, PADDING, SOURCE, Item
from shardflow.shards.record import Record
from shardflow.stages.bucket import Shape
from shardflow.stages.chain import Chain
from shardflow.stages.field_names import check_field_names
from shardflow.stages.fields.opening import open_item
from shardflow.stages.stage import Stage
from shardflow.storage import Storage, is_local

# Changing either of these changes the order, and so needs a new version of the saved state.
_SMALL_SAMPLE_BYTES = 256 << 10
_RUN_LENGTH = 24

_KNOWN_LAYOUTS = 1024
_CHUNK_ITEMS = 1024  # planned at a time
_CHUNK_BYTES = 2 << 30  # of samples, whose records are about a hundredth of that


class Feed(NamedTuple):
    """A source with all the stages that its items go through."""

    source: Shards
    stages: Sequence[Stage]
    name: int | str | None = None  # its items' `__source__`


class Branch:
    def __init__(self, feed: Feed) -> None:
        self.source, self.name, self.dataset = feed.source, feed.name, feed.source.dataset
        self.chain = Chain([*feed.source.stages, *feed.stages])
        self.items = build_item_table(feed.source, self.chain.planning, len(self.chain.shapes))
        if not sum(self.items.sizes):
            cause = "every sample is filtered out or too short" if len(self.dataset) else "it has no samples"
            raise UsageError(f"{self.source!r} gives no items: {cause}.")
        small = self.dataset.sample_bytes <= _SMALL_SAMPLE_BYTES and not self.items.has_windows
        self.run_length = _RUN_LENGTH if small else 1
        self.has_stages = bool(self.chain.before_read or self.chain.after_read or self.name is not None)
        self._readers: dict[str, Readers | None] = {}

    def plain_job(self, seed: int, origin: Origin, padding: bool) -> PlainJob | None:
        record = origin.record
        start, stop = span = record.span
        if stop - start > MAX_BYTES:
            return None
        if record.suffixes not in self._readers:
            self._readers = self._readers if len(self._readers) < _KNOWN_LAYOUTS else {}
            self._readers[record.suffixes] = plain_readers(
                self.source.layout, self.chain.decoding, record.suffixes
            )
        if not (readers := self._readers.get(record.suffixes)):
            return None
        job = PlainJob(self.chain, self.dataset.url(origin.shard), record.key, seed, origin)
        job.spans, job.readers, job.padding, job.open_item = [span], readers, padding, self.open
        return job

    def first_item(self) -> Item:
        """As the first stage would get it."""
        bucket = int(np.flatnonzero(self.items.sizes)[0])
        samples, windows, counts = self.items.locate(bucket, np.zeros(1, np.int64))
        _, record = next(self.dataset.records(samples))
        window = int(windows[0]), int(counts[0])
        return self.open(record, False, int(samples[0]), window, self.chain.shapes[bucket], 0)

    def open(
        self,
        record: Record,
        padding: bool,
        sample: int,
        window: tuple[int, int],
        shape: Shape | None,
        epoch: int,
    ) -> Item:
        item = open_item(record, self.source.layout, self.chain.decoding, self.source.fps)
        item[NOTES].update(sample=sample, window=window, bucket=shape, epoch=epoch)
        item[PADDING] = padding
        if self.name is not None:
            item[SOURCE] = self.name
        return item


class IndexedPlan:
    def __init__(
        self,
        feeds: Sequence[Feed],
        batching: Batching,
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
    ) -> None:
        self._feeds, self._batching, self._mixing = feeds, batching, (weights, epoch_size)
        self.branches = [Branch(feed) for feed in feeds]
        self.chains = [branch.chain for branch in self.branches]
        check_field_names([feed.source.layout for feed in feeds], self.chains)
        self._shapes = list(dict.fromkeys(shape for branch in self.branches for shape in branch.chain.shapes))
        sizes = [sum(branch.items.sizes) for branch in self.branches]
        self.quotas = apportion(epoch_size or sum(sizes), weights or sizes)
        for branch, quota, weight in zip(self.branches, self.quotas, weights or sizes, strict=True):
            if weight and not quota:
                raise UsageError(
                    f"{branch.source!r} would never be drawn; raise its weight or the epoch_size."
                )

    @property
    def storages(self) -> Sequence[Storage]:
        return list(dict.fromkeys(branch.dataset.storage for branch in self.branches))

    @property
    def decodes_pictures(self) -> bool:
        return any(
            (b.chain.decoding and b.dataset.sample_bytes > 4096) or b.chain.after_read for b in self.branches
        )

    @property
    def is_remote(self) -> bool:
        return not all(is_local(branch.dataset.root) for branch in self.branches)

    @property
    def reads_runs(self) -> bool:
        """Whether a request serves the same slot of many steps."""
        return self.is_remote and self._batching.shuffle and any(b.run_length > 1 for b in self.branches)

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        supplies = []
        for branch, quota in zip(self.branches, self.quotas, strict=True):
            sizes = dict(zip(branch.chain.shapes, branch.items.sizes, strict=True))
            supplies.append(
                Supply(tuple(sizes.get(shape, 0) for shape in self._shapes), quota, branch.run_length)
            )
        batching = self._batching
        batch = batching.global_batch(world_size)
        return Epoch(
            Order(tuple(supplies), batch, batching.seed, batching.shuffle, batching.drop_last), epoch
        )

    def in_stored_order(self) -> "IndexedPlan":
        """The same items, one to a step and unshuffled."""
        plan = copy.copy(self)
        plan._batching = Batching(None, None, False, self._batching.seed, False)
        return plan

    def rank_batch(self, world_size: int) -> int:
        return self._batching.global_batch(world_size) // world_size

    def num_steps(self, epoch: int, world_size: int) -> int:
        return self.epoch(epoch, world_size).steps

    def steps(self, share: Share) -> Generator[list[Job]]:
        if not self.is_remote:
            return (request(jobs, together=False) for jobs in self._planned(share))
        world_size = share.topology.world_size
        batch = self._batching.global_batch(world_size)
        slots = len(share.slots or range(batch // world_size))
        lanes, parts = lane_count(batch) // batch * slots, -(-batch // world_size // slots)
        horizon = lanes * max(branch.run_length for branch in self.branches) // share.every
        return read_ahead(self._planned(share), lanes=lanes, horizon=horizon, processes=share.every * parts)

    def _planned(self, share: Share) -> Iterator[list[Job]]:
        rank, world_size = share.topology
        epoch = self.epoch(share.epoch, world_size)
        per_step = len(share.slots or range(self.rank_batch(world_size)))
        most = min(_CHUNK_ITEMS, _CHUNK_BYTES / max(branch.dataset.sample_bytes for branch in self.branches))
        has_windows = any(branch.items.has_windows for branch in self.branches)
        remaining, items = range(share.first, epoch.steps, share.every), most / 16
        while remaining:
            count, items = max(int(items // per_step), 1), min(items * 2, most)
            steps, remaining = np.array(remaining[:count]), remaining[count:]
            picks = epoch.picks(steps, rank, world_size, share.slots)
            jobs = self.jobs(*picks[1:])
            for size in picks.step_sizes.tolist():
                step = list(islice(jobs, size))
                yield share_decodes(step) if has_windows else step

    def jobs(
        self,
        sources: np.ndarray,
        buckets: np.ndarray,
        items: np.ndarray,
        cycles: np.ndarray,
        padding: np.ndarray,
    ) -> Iterator[Job]:
        """The index is consulted for all of them at once, and each is then planned as it is taken."""
        located = np.empty((3, len(items)), np.int64)
        records = {}
        for source in np.unique(sources).tolist():
            branch, own = self.branches[source], sources == source
            for bucket in np.unique(buckets[own]).tolist():
                here = own & (buckets == bucket)
                located[:, here] = branch.items.locate(self._own_bucket(branch, bucket), items[here])
            records[source] = branch.dataset.records(located[0, own])
        columns = (column.tolist() for column in (sources, buckets, cycles, padding, *located))
        for source, bucket, cycle, padded, sample, window, windows in zip(*columns, strict=True):
            branch = self.branches[source]
            shard, record = next(records[source])
            seed = derive(self._batching.seed, cycle, source, sample, window)
            origin = Origin(branch.dataset, shard, record, source, bucket, sample, cycle)
            if not branch.has_stages and (plain := branch.plain_job(seed, origin, padded)):
                yield plain
                continue
            job = Job(branch.chain, branch.dataset.url(shard), record.key, seed, origin)
            job.plan(branch.open, record, padded, sample, (window, windows), self._shapes[bucket], cycle)
            yield job

    def _own_bucket(self, branch: Branch, bucket: int) -> int:
        return branch.chain.shapes.index(self._shapes[bucket])  # type: ignore[arg-type]

    def substitute(self, job: Job, attempt: int) -> Job:
        origin: Origin = job.origin
        branch = self.branches[origin.source]
        item = derive(job.seed, attempt) % branch.items.sizes[self._own_bucket(branch, origin.bucket)]
        pick = (np.array([value]) for value in (origin.source, origin.bucket, item, origin.cycle, True))
        return request(list(self.jobs(*pick)), together=False)[0]

    def forget(self, job: Job) -> None:
        dataset, shard = job.origin.dataset, job.origin.shard
        for span in job.spans:
            dataset.storage.evict(job.url, *span, version=dataset.shards[shard].id)

    def identity(self) -> dict[str, Any]:
        selecting = [[repr(stage) for stage in b.chain.stages if stage.selects] for b in self.branches]
        return {
            "dataset": " ".join(f"{len(b.dataset.shards)}:{b.dataset.id}" for b in self.branches),
            "stages": " | ".join(", ".join(stages) for stages in selecting),
            "selected_items": " ".join(f"{sum(b.items.sizes)}:{b.items.digest}" for b in self.branches),
            "items_per_epoch": " ".join(map(str, self.quotas)),
        }

    def matching(self, state: Mapping[str, Any]) -> "IndexedPlan":
        versions = str(state.get("dataset")).split()
        if len(versions) != len(self._feeds):
            return self
        feeds = list(self._feeds)
        for at, (feed, version) in enumerate(zip(self._feeds, versions, strict=True)):
            shards, _, dataset_id = version.partition(":")
            if shards.isdigit() and int(shards) < len(feed.source.dataset.shards):
                earlier = feed.source.as_of(int(shards))
                feeds[at] = feed._replace(source=earlier) if earlier.dataset.id == dataset_id else feed
        unchanged = all(new is old for new, old in zip(feeds, self._feeds, strict=True))
        return self if unchanged else IndexedPlan(feeds, self._batching, *self._mixing)
