"""One loader in a process of its own, pinned to some cores, which runs whole epochs when asked."""

import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

TURN_SECONDS = 1.5


class Turn(NamedTuple):
    items: int
    wall_seconds: float
    cpu_seconds: float


class Contender:
    def __init__(self, workload: str, name: str, folder: Path, cores: int, imports: Sequence[str] = ()):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, workload, name, folder, cores, imports))
        self._process.start()
        theirs.close()
        self._pipe.recv()
        imported = memory_bytes(self._process.pid)
        with peak_memory(self._process.pid) as peak:
            self.turn()  # also warms it up
        self.memory, self.memory_with_queued = (peak - imported).tolist()

    def turn(self) -> Turn:
        self._pipe.send(True)
        return self._pipe.recv()

    def close(self) -> list[str]:
        """Returns the modules that it imported."""
        self._pipe.send(False)
        modules = self._pipe.recv()
        for process in [*psutil.Process(self._process.pid).children(recursive=True), self._process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()
        return modules


def _serve(pipe: Connection, workload: str, name: str, folder: Path, cores: int, imports: list[str]) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    module = importlib.import_module(f"benchmarks.workloads.{workload}")
    for imported in imports:
        with contextlib.suppress(Exception):  # not everything in sys.modules can be imported by name
            importlib.import_module(imported)
    pipe.send("imported")
    loader, spent = None, 0.0
    while pipe.recv():
        loader = module.CONTENDERS[name](folder, cores) if loader is None else loader
        items, began = 0, time.perf_counter()
        while time.perf_counter() - began < TURN_SECONDS:
            items += sum(module.count(batch) for batch in loader)
        wall = time.perf_counter() - began
        # Counted from the last turn's end, so that work done ahead between turns is included.
        before, spent = spent, cpu_seconds()
        pipe.send(Turn(items, wall, spent - before))
    pipe.send(list(sys.modules))
    threading.Event().wait()


def cpu_seconds() -> float:
    """Of this process and all its children, living or not."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(os.times()[2:4]) + sum(sum(child.cpu_times()[:4]) for child in children)


def memory_bytes(pid: int) -> np.ndarray:
    """PSS of a process and its children, without mapped files, which other contenders share.

    Then the same with all of the machine's shared memory in place of what they have mapped, since a batch
    that waits in a DataLoader's queue is mapped nowhere.
    """
    total = Counter()
    for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
        with contextlib.suppress(OSError):
            total.update(_sizes(f"/proc/{process.pid}/smaps_rollup"))
    return total["Pss_Anon"] + np.array([total["Pss_Shmem"], _sizes("/proc/meminfo")["Shmem"]])


def _sizes(path: str) -> dict[str, int]:
    return {name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+) kB", Path(path).read_text())}


@contextlib.contextmanager
def peak_memory(pid: int) -> Iterator[np.ndarray]:
    peak, done = np.zeros(2, np.int64), threading.Event()

    def watch() -> None:
        while not done.wait(0.03):
            np.maximum(peak, memory_bytes(pid), out=peak)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
