"""Runs independent, repeatable tasks in local processes or on a Ray cluster."""

import importlib.util
import logging
import multiprocessing
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import loky

from shardflow.errors import ShardflowError, UsageError

Task = TypeVar("Task")
Result = TypeVar("Result")

# The tasks are the parallelism; threads inside them would only compete.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_THREADS = "/proc/self/task"


class _Pool(NamedTuple):
    submit: Callable[..., Future]
    capacity: Callable[[], int]  # how many tasks to keep in flight


def check_pool(workers: int | None, ray: str | None) -> None:
    """`run_tasks` does this too. Call it to fail before a long preparation."""
    if workers is not None and workers < 1:
        raise UsageError(f"{workers} workers cannot do anything; ask for 1 or more.")
    if ray == "local":  # which would make Ray start a cluster
        raise UsageError("--ray takes the address of a running cluster; leave it out to use this machine.")
    if ray and not importlib.util.find_spec("ray"):
        raise UsageError("--ray needs Ray; install it with `pip install 'shardflow[ray]'`.")
    if ray and (match := re.fullmatch(r"\[?([^/\]]+)\]?:(\d{1,5})", ray)):
        try:  # Ray itself would keep trying for many minutes
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        except OSError as error:
            raise UsageError(f"no Ray cluster answers at {ray} ({error}); check the address.") from None


def run_tasks(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    on_result: Callable[[Result], object],
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> None:
    """Pass each `function(task)` to `on_result`, in the order in which they finish.

    Tasks are drawn only as workers need them. An error, or Ctrl-C, stops every worker before it is raised.
    """
    check_pool(workers, ray)
    tasks = iter(tasks)
    # A spare process keeps the cores busy while another waits for the disk.
    first = list(islice(tasks, 1 if ray else workers or loky.cpu_count() + 1))
    tasks = chain(first, tasks)
    if not first or (len(first) == 1 and not ray):
        for task in tasks:
            on_result(function(task))
        return
    with _ray_pool(ray, workers) if ray else _local_pool(len(first)) as pool:
        running: set[Future] = set()
        while True:
            room = max(pool.capacity() - len(running), 0)
            running |= {pool.submit(_outcome, function, task) for task in islice(tasks, room)}
            if not running:
                return
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                if isinstance(result := future.result(), ShardflowError):
                    raise result
                on_result(result)


def _outcome(function: Callable[[Task], Result], task: Task) -> Result | ShardflowError:
    """Our own errors travel as results, so that they arrive as they were raised and are not retried."""
    try:
        return function(task)
    except ShardflowError as error:
        return error


@contextmanager
def _local_pool(workers: int) -> Iterator[_Pool]:
    # Forking saves each worker its imports, and is safe only in a process with no other thread. Otherwise
    # loky starts fresh ones, which, unlike those of multiprocessing, do not run the caller's script again.
    alone = os.path.isdir(_THREADS) and len(os.listdir(_THREADS)) == 1
    scratch = tempfile.mkdtemp(prefix="shardflow-")  # a killed worker cannot remove its temporary files
    executor = loky.ProcessPoolExecutor(
        workers,
        context=multiprocessing.get_context("fork") if alone else None,
        initializer=_serve,
        initargs=(os.getpid(), scratch),
        env=_ONE_THREAD,
    )
    try:
        yield _Pool(executor.submit, lambda: 2 * workers)
    except BrokenExecutor:
        raise ShardflowError(
            "a worker process died, perhaps for lack of memory; run the command again, with fewer --workers."
        ) from None
    finally:
        executor.shutdown(kill_workers=True)
        shutil.rmtree(scratch, ignore_errors=True)


def _serve(parent: int, scratch: str) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    tempfile.tempdir = scratch
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    bytes(30 << 20)  # once glibc has freed a large block, it keeps memory instead of faulting it in again


@contextmanager
def _ray_pool(address: str, workers: int | None) -> Iterator[_Pool]:
    import ray

    if not (connected_already := ray.is_initialized()):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UsageError(
                f"cannot join a Ray cluster at {address} ({reason}); check the address."
            ) from None
    running: dict[Future, Any] = {}

    def submit(function: Callable[..., Any], *arguments: Any) -> Future:
        reference = call.remote(function, *arguments)
        running[future := reference.future()] = reference
        future.add_done_callback(running.pop)
        return future

    try:
        call = ray.remote(num_cpus=1, max_retries=5)(lambda function, *arguments: function(*arguments))
        yield _Pool(submit, lambda: workers or 2 * max(int(ray.cluster_resources().get("CPU", 0)), 1))
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise ShardflowError(f"Ray lost a task ({type(error).__name__}); run the command again.") from None
    finally:
        for reference in list(running.values()):
            ray.cancel(reference, force=True)
        if not connected_already:
            ray.shutdown()
