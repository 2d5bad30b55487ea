"""Turns the bytes that jobs need into few requests, made well before the jobs are due."""

from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

from shardflow.pipeline.job import Job
from shardflow.shards.dataset import Dataset
from shardflow.shards.record import Record
from shardflow.storage import is_local, merge_ranges

_GAP_BYTES = 4096  # enough to bridge tar headers and padding, and little else
_REQUEST_BYTES = 4 << 20
_AHEAD_BYTES = 64 << 20  # requested for steps that the decoders have not reached
_AHEAD_ITEMS = 2048
_RUN_BYTES = 512 << 20  # held for the later items of all the runs under way


class Origin(NamedTuple):
    dataset: Dataset
    shard: int
    record: Record
    source: int
    bucket: int
    sample: int
    cycle: int


def request(jobs: list[Job], *, together: bool) -> list[Job]:
    """Start reading for these jobs. `together`, those in one remote shard share requests where they can."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        if together and job.spans and not is_local(job.url):
            groups.setdefault(job.url, []).append(job)
        else:
            _request_alone(job)
    for group in groups.values():
        _request_together(group)
    return jobs


def _request_alone(job: Job) -> None:
    dataset, shard, record = job.origin[:3]
    storage, version, spans = dataset.storage, dataset.shards[shard].id, job.spans
    whole = record.span if storage.cache else None
    for start, stop in merge_ranges(spans, gap=_GAP_BYTES, limit=_REQUEST_BYTES) if spans[1:] else spans:
        job.requests.append((start, storage.fetch(job.url, start, stop, version=version, whole=whole)))


def _request_together(jobs: list[Job]) -> None:
    if len(jobs) == 1:
        return _request_alone(jobs[0])
    first: Origin = jobs[0].origin
    storage, url, version = first.dataset.storage, jobs[0].url, first.dataset.shards[first.shard].id
    ranges = merge_ranges([span for job in jobs for span in job.spans], gap=_GAP_BYTES, limit=_REQUEST_BYTES)
    starts = [start for start, _ in ranges]
    needs = [sorted({bisect_right(starts, start) - 1 for start, _ in job.spans}) for job in jobs]
    wholes = list(ranges)  # what a cache keeps, so that other frames of these samples need no request
    for job, own in zip(jobs, needs, strict=True):
        start, stop = job.origin.record.span
        wholes[own[0]] = min(wholes[own[0]][0], start), max(wholes[own[0]][1], stop)
    reads = [
        storage.fetch(url, *span, version=version, whole=w) for span, w in zip(ranges, wholes, strict=True)
    ]
    for job, own in zip(jobs, needs, strict=True):
        job.requests = [(starts[at], reads[at]) for at in own]


def read_ahead(
    steps: Iterator[list[Job]], *, lanes: int, horizon: int, processes: int
) -> Generator[list[Job]]:
    """Yields the same steps, with their requests made."""
    planned = _Planned(steps, horizon, _RUN_BYTES // processes // lanes)
    requested: deque[list[Job]] = deque()
    items = size = 0
    try:
        while True:
            # Grow gradually, so that the first batch does not wait for a whole budget to be planned.
            for _ in range(4):
                full = size >= _AHEAD_BYTES // processes or items >= _AHEAD_ITEMS
                if (full and len(requested) > 1) or (jobs := planned.request_next()) is None:
                    break
                requested.append(jobs)
                items, size = items + len(jobs), size + sum(map(_size, jobs))
            if not requested:
                return
            jobs = requested.popleft()
            items, size = items - len(jobs), size - sum(map(_size, jobs))
            yield jobs
    finally:
        for job in (job for jobs in (*requested, *planned.steps) for job in jobs):
            for _, read in job.requests:
                read.cancel()


def _size(job: Job) -> int:
    return sum(stop - start for start, stop in job.spans)


class _Planned:
    """Steps planned `horizon` items ahead, among which a job's neighbours in its shard can be found."""

    def __init__(self, steps: Iterator[list[Job]], horizon: int, run_bytes: int) -> None:
        self._more, self._horizon, self._run_bytes = steps, horizon, min(run_bytes, _REQUEST_BYTES)
        self.steps: deque[list[Job]] = deque()
        self._items = 0
        self._waiting: dict[tuple[int, int], Job] = {}

    def request_next(self) -> list[Job] | None:
        while (not self.steps or self._items < self._horizon) and (
            jobs := next(self._more, None)
        ) is not None:
            self.steps.append(jobs)
            self._items += len(jobs)
            for job in jobs:
                self._waiting.setdefault((job.origin.source, job.origin.sample), job)
        if not self.steps:
            return None
        jobs = self.steps.popleft()
        self._items -= len(jobs)
        due = [job for job in jobs if not job.requests]
        for job in jobs:
            if self._waiting.get(place := (job.origin.source, job.origin.sample)) is job:
                del self._waiting[place]
        request(due + [neighbour for job in due for neighbour in self._neighbours(job)], together=True)
        return jobs

    def _neighbours(self, job: Job) -> Iterator[Job]:
        source, sample, size = job.origin.source, job.origin.sample, _size(job)
        while (neighbour := self._waiting.get((source, sample := sample + 1))) is not None:
            if (size := size + _size(neighbour)) > self._run_bytes:
                return
            yield self._waiting.pop((source, sample))
