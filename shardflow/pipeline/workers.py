"""Runs a plan in worker processes, each with an executor of its own on its share of the steps."""

import signal
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice, pairwise
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shardflow.errors import ShardflowError
from shardflow.pipeline.batch import Part, join
from shardflow.pipeline.executor import Result, Work, execute, openmp
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.pipeline.memory import Empty, pinned_memory, plain_memory, shared_memory
from shardflow.pipeline.plan import Share
from shardflow.pipeline.sizing import start_method
from shardflow.pipeline.stats import Stats

_COPIED_BYTES = 32 << 10


class _Shares(IterableDataset):
    def __init__(self, work: Work, shares: list[Share], threads: int) -> None:
        self._work, self._shares, self._threads = work, shares, threads

    def __iter__(self) -> Iterator[Result | ShardflowError]:
        worker = get_worker_info()
        assert worker is not None
        sys.excepthook = _unless_trainer_left
        try:
            for result in execute(self._work, self._shares[worker.id], self._threads, shared_memory()):
                yield result._replace(batch=_with_small_copied(result.batch))
                del result
        except ShardflowError as error:
            yield error  # DataLoader would bury its message in a traceback


class _Copied:
    """Unpickles as a tensor. Torch would give it a file and a connection, at half a millisecond each."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _with_small_copied(batch: Any) -> Any:
    def copied(value: Any) -> Any:
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # it has no form in NumPy
                return _Copied(value) if value.nbytes <= _COPIED_BYTES else value
        return value

    if type(batch) is Part:
        return batch._replace(items=list(map(_with_small_copied, batch.items)))
    return {name: copied(value) for name, value in batch.items()} if type(batch) is dict else batch


def _unless_trainer_left(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    """The thread that hands over shared memory reports here when the trainer is interrupted mid-way."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, traceback)


def _unchanged(result: Any) -> Any:
    return result


def execute_in_workers(work: Work, share: Share, threads: int, workers: int, pin: bool) -> Generator[Result]:
    """Workers take the steps in turn or, where that would split up requests, some slots of every step."""
    plan = work.plan
    slots = (
        plan.rank_batch(share.topology.world_size) if isinstance(plan, IndexedPlan) and plan.reads_runs else 0
    )
    if work.collate or not 1 < workers <= slots:
        shares = [share._replace(first=share.first + worker, every=workers) for worker in range(workers)]
        return _results(work, shares, threads, pin)
    bounds = pairwise(slots * worker // workers for worker in range(workers + 1))
    shares = [share._replace(slots=range(*own)) for own in bounds]
    parts = _results(replace(work, in_parts=True), shares, threads, pin=False)
    return _joined(parts, workers, pinned_memory if pin else plain_memory)


def _joined(parts: Generator[Result], workers: int, empty: Empty) -> Generator[Result]:
    with closing(parts):
        while step := list(islice(parts, workers)):
            began, stats = perf_counter(), Stats()
            batch = join([part.batch for part in step], empty)
            for part in step:
                stats.add(part.stats)
            stats.batches = 1
            stats.seconds["collate"] += perf_counter() - began
            pictures = {name for part in step for name in part.pictures}
            bad = [sample for part in step for sample in part.bad]
            del step, part  # so that the workers can reuse their memory
            yield Result(batch, pictures, bad, stats)


def _results(work: Work, shares: list[Share], threads: int, pin: bool) -> Generator[Result]:
    openmp()  # found once here, and not in each worker of each epoch
    loader = DataLoader(
        _Shares(work, shares, threads),
        batch_size=None,
        num_workers=len(shares),
        multiprocessing_context=start_method(),
        collate_fn=_unchanged,
        pin_memory=pin,
        prefetch_factor=1,  # each worker's executor runs ahead as well
        generator=torch.Generator(),  # or it would draw the workers' seeds from the trainer's
    )
    results = None
    try:
        with _interrupt_deferred():
            results = iter(loader)
        for result in results:
            if isinstance(result, ShardflowError):
                raise result
            yield result
            del result
    finally:
        with _interrupt_deferred():
            del results  # which stops the workers


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Python drops a Ctrl-C that arrives in a fork's hooks or in a `__del__`, so hold it until afterwards."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: received.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received.is_set():
            signal.raise_signal(signal.SIGINT)
