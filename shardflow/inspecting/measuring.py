"""Runs a loader with nothing consuming it, and works out from its counters what limits it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, process_time

from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.pipeline.loader import Loader
from shardflow.pipeline.stats import Stats
from shardflow.stages.stage import require

STORAGE, DECODING, PLANNING = "storage", "decoding", "planning"


@dataclass
class Measurement:
    stats: Stats
    elapsed: float
    cpu_seconds: float  # of this process and its workers
    first_batch_seconds: float
    whole_epochs: int
    threads: int
    workers: int
    plans_read: bool  # whether planning itself waits for storage: for a remote index, or a Stream's tars

    @property
    def items_per_second(self) -> float:
        return self.stats.items / self.elapsed

    @property
    def busy_cores(self) -> float:
        return self.cpu_seconds / self.elapsed

    def cores_for(self, rate: float) -> float:
        """To give so many items a second, if storage keeps up."""
        return rate * self.cpu_seconds / self.stats.items

    @property
    def limit(self) -> str:
        """`STORAGE`, `DECODING`, `PLANNING`, or the name of another part of the work."""
        seconds = dict(self.stats.seconds)
        planning = seconds.pop("plan", 0)
        # One thread plans for the whole pool, so it is the limit when it is busier than each of them.
        if planning > sum(seconds.values()) / self.threads:
            waits = self.plans_read and self.cpu_seconds < planning / 2
            return STORAGE if waits else PLANNING
        slowest = max(seconds, key=seconds.__getitem__)
        return {"read": STORAGE, "decode": DECODING}.get(slowest, slowest)


def measure(loader: Loader, seconds: float, progress: Callable[[str, int, int], None]) -> Measurement:
    """One batch warms up. Then whole epochs run, their starts included, until the time is over."""
    began = perf_counter()
    batches = iter(loader)
    next(batches, None)
    first_batch = perf_counter() - began
    require(loader.stats.items, "the pipeline gives no batch; lower its batch size, or turn drop_last off.")
    batches.close()
    loader.stats, epochs = Stats(), 0
    began, cpu = perf_counter(), _cpu_seconds()
    while (elapsed := perf_counter() - began) < seconds or not loader.stats.items:
        for _ in loader:
            progress("Measuring", int(elapsed := perf_counter() - began), round(seconds))
            if elapsed >= seconds:
                break
        else:
            epochs += 1
    plan = loader.pipeline.work.plan
    plans_read = not isinstance(plan, IndexedPlan) or plan.is_remote
    cpu = _cpu_seconds() - cpu
    return Measurement(
        loader.stats, elapsed, cpu, first_batch, epochs, loader.threads, loader.workers, plans_read
    )


def _cpu_seconds() -> float:
    """A worker's time counts once it has ended, which it does with its epoch."""
    times = os.times()
    return process_time() + times.children_user + times.children_system
