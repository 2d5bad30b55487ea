"""From the samples of streamed tars to items: planned a few at a time, shuffled, and cut into batches."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from random import Random
from typing import NamedTuple

import numpy as np

from shardflow.shards.columns import Row, to_table
from shardflow.shards.layout import Layout
from shardflow.shards.record import Record
from shardflow.stages.filter import Filter, Unindexed
from shardflow.stages.stage import Rows, Stage
from shardflow.storage import Read

_PLANNED_SAMPLES = 256
_PLANNED_BYTES = 8 << 20


class Held(NamedTuple):
    """A sample in memory."""

    url: str  # fit to show
    record: Record
    layout: Layout
    requests: list[tuple[int, Read]]
    size: int
    seed: int
    padding: bool


class Pick(NamedTuple):
    """One item of a sample."""

    sample: Held
    window: tuple[int, int] = (0, 1)
    bucket: int = 0


def planned(
    samples: Iterable[tuple[Held, Row]], stages: Sequence[Stage], check_columns: bool
) -> Iterator[Pick]:
    """Runs filters, windows and buckets as they run on an index, on the rows of a few samples at a time."""
    steps = [Unindexed(stage) if isinstance(stage, Filter) else stage for stage in stages]
    for chunk in _chunks(samples):
        rows = Rows(to_table([row for _, row in chunk]), np.ones(len(chunk), np.int64))
        for step in steps:
            step.plan(rows)
        buckets = [0] * len(chunk) if rows.bucket is None else rows.bucket.tolist()
        for (sample, _), windows, bucket in zip(chunk, rows.items.tolist(), buckets, strict=True):
            yield from (Pick(sample, (window, windows), bucket) for window in range(windows))
    for step in steps:
        if check_columns and isinstance(step, Unindexed):
            step.check()


def _chunks(samples: Iterable[tuple[Held, Row]]) -> Iterator[list[tuple[Held, Row]]]:
    chunk, size = [], 0
    for sample in samples:
        chunk.append(sample)
        if (size := size + sample[0].size) >= _PLANNED_BYTES or len(chunk) == _PLANNED_SAMPLES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def shuffled(picks: Iterable[Pick], rng: Random, max_items: int, max_bytes: int) -> Iterator[Pick]:
    buffer: list[Pick] = []
    holders: Counter[int] = Counter()  # a sample's bytes count for as long as any of its windows waits
    size = 0
    for pick in picks:
        buffer.append(pick)
        holders[id(pick.sample)] += 1
        size += pick.sample.size * (holders[id(pick.sample)] == 1)
        while len(buffer) >= max_items or (size > max_bytes and len(holders) > 1):
            at = rng.randrange(len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            sample = buffer[-1].sample
            holders[id(sample)] -= 1
            if not holders[id(sample)]:
                del holders[id(sample)]
                size -= sample.size
            yield buffer.pop()
    rng.shuffle(buffer)
    while buffer:
        yield buffer.pop()


def batched(
    picks: Iterable[Pick], size: int, drop_last: bool, waiting: dict[int, list[Pick]]
) -> Iterator[list[Pick]]:
    """Each batch is of one bucket. `waiting` holds those that are not full yet."""
    for pick in picks:
        waiting.setdefault(pick.bucket, []).append(pick)
        if len(waiting[pick.bucket]) == size:
            yield waiting.pop(pick.bucket)
    yield from () if drop_last else waiting.values()


def with_neighbours(batches: Iterable[list[Pick]], reach: int) -> Iterator[tuple[list[Pick], list[Pick]]]:
    """Each batch, and the items of all within `reach` of it: those that can take a bad one's place."""
    near: deque[list[Pick]] = deque([[]] * 2 * reach, maxlen=2 * reach + 1)
    for batch in chain(batches, [[]] * reach):
        near.append(batch)
        if near[reach]:
            yield near[reach], [*chain.from_iterable(near)]
