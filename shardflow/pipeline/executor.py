"""Runs a plan: one thread plans and requests, a pool decodes, and batches come out in order."""

import atexit
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController

from shardflow.codecs import png
from shardflow.codecs.pool import keep_scratch_memory
from shardflow.errors import BadDataError, ShardflowError
from shardflow.pipeline.batch import Buffers, pixel_bytes
from shardflow.pipeline.device_jpeg import leave_encoded
from shardflow.pipeline.job import BadSample, Job, Room
from shardflow.pipeline.memory import Empty
from shardflow.pipeline.plan import Plan, Share
from shardflow.pipeline.stats import Stats

_SUBSTITUTES = 32  # tried for one slot
_AHEAD_BYTES = 2 << 30  # of decoded batches
_ROOMY_BYTES = 16 << 20  # of those for each thread, up to which a longer queue evens out slow items
_POLL_SECONDS = 0.25
_ADVICE = "repair or exclude it, or pass on_error='replace'"


@dataclass(frozen=True)
class Work:
    """A plan, and how to make batches of its items."""

    plan: Plan
    batched: bool
    collate: Callable[[list[Any]], Any] | None
    replace_bad: bool
    timeout: float
    decode_on_device: bool = False
    in_parts: bool = False  # a step is some slots of a batch, and gives a `Part`

    def item(self, job: Job, room: Room | None, seconds: dict[str, float], bad: list[BadSample]) -> Any:
        """Finish a job or, under `on_error="replace"`, the first good substitute for it."""
        current, attempt = job, 0
        while True:
            try:
                if self.decode_on_device:
                    leave_encoded(current.item)
                item = current.finish(room, seconds)
                job.pictures = current.pictures
                return item
            except BadDataError as error:
                bad.append(current.blame(error))
                self.plan.forget(current)
                if not self.replace_bad or (attempt := attempt + 1) > _SUBSTITUTES:
                    advice = "so are all that were tried in its place" if attempt else _ADVICE
                    raise BadDataError(f"bad {bad[0]}; {advice}.") from error.__cause__
            current = self.plan.substitute(job, attempt)


class Result(NamedTuple):
    batch: Any
    pictures: Collection[str]  # the fields that hold pictures
    bad: list[BadSample]
    stats: Stats


class _Step:
    """One batch in the making. Whichever thread finishes its last item collates it."""

    def __init__(self, work: Work, jobs: list[Job], empty: Empty, ragged: set[str]) -> None:
        self.work, self.jobs = work, jobs
        self.buffers = Buffers(len(jobs), empty, ragged) if work.batched and work.collate is None else None
        self.items: list[Any] = [None] * len(jobs)
        self.errors: dict[int, BaseException] = {}
        self.bad: dict[int, list[BadSample]] = {}
        self.running: dict[int, float] = {}  # when each slot under way was begun
        self.stats = Stats(items=len(jobs), batches=1)
        self.batch: Any = None
        self.done = threading.Event()
        self._slots, self._unfinished, self._lock = iter(range(len(jobs))), len(jobs), threading.Lock()
        if not jobs:
            self._collate(0)

    def help(self, stopped: threading.Event) -> None:
        """Take slots until none is left. Several threads may do so at once."""
        seconds: dict[str, float] = defaultdict(float)
        finished, slot = 0, 0
        bad: list[BadSample] = []
        for slot in self._slots:
            if stopped.is_set():
                return
            self.running[slot] = monotonic()
            try:
                room = partial(self.buffers.room, slot) if self.buffers else None
                self.items[slot] = self.work.item(self.jobs[slot], room, seconds, bad)
                if self.buffers:
                    self.buffers.keep(slot, self.items[slot])
            except BaseException as error:
                self.errors[slot] = error
            if bad:
                self.bad[slot], bad = bad, []
            del self.running[slot]
            finished += 1
        with self._lock:
            self.stats.add_seconds(seconds)
            self._unfinished -= finished
            if self._unfinished or not finished:
                return
        self._collate(slot)

    def _collate(self, slot: int) -> None:
        began, self.running[slot] = perf_counter(), monotonic()
        try:
            if not self.errors:
                collate = self.work.collate
                if self.buffers:
                    collate = self.buffers.part if self.work.in_parts else self.buffers.collate
                self.batch = collate(self.items) if collate else self.items[0]
        except BaseException as error:
            self.errors[slot] = error
        self.items, self.buffers = [], None
        self.stats.seconds["collate"] += perf_counter() - began
        self.done.set()

    def result(self) -> Result:
        while not self.done.wait(_POLL_SECONDS):
            for slot, began in self.running.copy().items():
                if monotonic() - began > self.work.timeout:
                    stuck = self.jobs[slot].blame(f"has not loaded after {self.work.timeout:g} s")
                    raise ShardflowError(
                        f"{stuck}; exclude it, or raise Pipeline's timeout if it is just slow."
                    )
        if self.errors:
            raise self.errors[min(self.errors)]
        batch, self.batch = self.batch, None
        bad = [sample for _, samples in sorted(self.bad.items()) for sample in samples]
        return Result(batch, {name for job in self.jobs for name in job.pictures}, bad, self.stats)


def execute(work: Work, share: Share, threads: int, empty: Empty) -> Generator[Result]:
    """The threads start with the first batch asked for, and end when the generator does."""
    executor = _Executor(work, threads, empty)
    atexit.register(executor.stop)
    try:
        yield from executor.results(work.plan.steps(share))
    finally:
        atexit.unregister(executor.stop)
        executor.stop()


class _Executor:
    def __init__(self, work: Work, threads: int, empty: Empty) -> None:
        self._work, self._empty, self._size = work, empty, threads
        self._to_help: queue.SimpleQueue[_Step | None] = queue.SimpleQueue()
        self._in_order: queue.SimpleQueue[_Step | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._steps_ahead = self._items_ahead = 0
        self._batch_bytes = 0  # of the largest so far
        self._ragged: set[str] = set()
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()

    def results(self, steps: Generator[list[Job]]) -> Iterator[Result]:
        keep_scratch_memory()
        for target in [partial(self._feed, steps), *[partial(self._decode, openmp())] * self._size]:
            # Daemons, so that a decode that never returns cannot keep the process from exiting.
            self._threads.append(threading.Thread(target=target, name="shardflow", daemon=True))
        counted = self._counters()
        for thread in self._threads:
            thread.start()
        for number, step in enumerate(iter(self._next_step, None)):
            result = step.result()
            # Two large batches are enough anyway. Measuring one of many objects takes a while.
            if 2 * len(step.jobs) < 3 * self._size and (number < 4 or not number % 4):
                self._batch_bytes = max(self._batch_bytes, pixel_bytes(result.batch), 1)
            with self._room:
                self._steps_ahead -= 1
                self._items_ahead -= len(step.jobs)
                self._room.notify()
            before, counted = counted, self._counters()
            result.stats.requests, result.stats.bytes = counted[0] - before[0], counted[1] - before[1]
            yield result
            del result

    def _next_step(self) -> _Step | None:
        try:
            step = self._in_order.get(timeout=self._work.timeout)
        except queue.Empty:
            raise ShardflowError(
                f"the source gave nothing for {self._work.timeout:g} s; "
                "check its storage, or raise Pipeline's timeout."
            ) from None
        if isinstance(step, BaseException):
            raise step
        return step

    def _counters(self) -> tuple[int, int]:
        counters = [storage.counters for storage in self._work.plan.storages]
        return sum(each.requests for each in counters), sum(each.bytes for each in counters)

    def _feed(self, steps: Generator[list[Job]]) -> None:
        try:
            with closing(steps):
                began = perf_counter()
                for jobs in steps:
                    step = _Step(self._work, jobs, self._empty, self._ragged)
                    step.stats.seconds["plan"] = perf_counter() - began
                    with self._room:
                        self._room.wait_for(self._may_continue)
                        self._steps_ahead += 1
                        self._items_ahead += len(jobs)
                    if self._stopped.is_set():
                        return
                    self._in_order.put(step)
                    for _ in range(min(self._size, len(jobs))):
                        self._to_help.put(step)
                    began = perf_counter()
            self._in_order.put(None)
        except BaseException as error:
            self._in_order.put(error)

    def _may_continue(self) -> bool:
        """Two batches ahead, or more if those are too few items for the threads, and memory allows."""
        held = self._steps_ahead * (self._batch_bytes or _AHEAD_BYTES)
        per_thread = 3 if held < _ROOMY_BYTES * self._size else 1.5
        wanted = held < _AHEAD_BYTES and self._items_ahead < per_thread * self._size
        return self._steps_ahead < 2 or wanted or self._stopped.is_set()

    def _decode(self, controller: ThreadpoolController) -> None:
        # OpenMP's limit is per thread, so this keeps torch from starting a team for each decoder without
        # touching the trainer's. Torch sets a thread's limit on first use, so that must come first.
        torch.get_num_threads()
        controller.limit(limits=1)
        png.this_thread.has_company = self._size > 1
        while (step := self._to_help.get()) is not None:
            step.help(self._stopped)
            del step

    def stop(self) -> None:
        if self._process != os.getpid():
            return  # a forked child has none of the threads, and may have inherited a held lock
        self._stopped.set()
        with self._room:
            self._room.notify()
        for _ in range(self._size):
            self._to_help.put(None)
        # A thread that is inside a library when the interpreter exits can abort the process.
        deadline = monotonic() + 2
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))


@cache
def openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
