"""How many processes a Loader uses unless it is told."""

import multiprocessing
import shutil
import sys

import numpy as np

from shardflow.pipeline.executor import Work
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.stages.each_frame import EachFrame
from shardflow.stages.stage import Stage
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.views import EachView

# An item holds the GIL for about 0.2 ms, and decodes without it for about that long for each 12 kB.
_SAMPLE_BYTES_PER_THREAD = 24 << 10
_THREADS_PER_PROCESS = 4
_ITEMS_PER_FORK = 1000  # small ones, which take ten times as long as starting a worker does
_LEAST_BATCH_BYTES = 256 << 10  # as stored; a smaller batch loads about as quickly as it changes process
_SHARED_MEMORY_BYTES = 2 << 30  # a container may have 64 MB, and a worker that exceeds it is killed


def default_workers(work: Work, cores: int, world_size: int) -> int:
    """Processes where a thread on each core would queue for the GIL, provided that nobody could tell.

    A user's function may not survive a fork, PIL images would be copied through a pipe, and workers cannot
    share the requests for remote neighbours.
    """
    plan = work.plan
    if work.collate or not isinstance(plan, IndexedPlan) or plan.is_remote:
        return 0
    items = sum(plan.quotas)
    sizes = [branch.dataset.sample_bytes for branch in plan.branches]
    sample_bytes, threads = np.average(sizes, weights=plan.quotas), _THREADS_PER_PROCESS
    if items >= _ITEMS_PER_FORK * cores * world_size:
        threads = min(max(int(sample_bytes // _SAMPLE_BYTES_PER_THREAD), 1), threads)
    if cores <= threads or sample_bytes * plan.rank_batch(world_size) < _LEAST_BATCH_BYTES:
        return 0
    movable = all(_is_movable(stage) for chain in plan.chains for stage in chain.stages)
    return -(-cores // threads) if movable and _can_fork() else 0


def start_method() -> str:
    """The program's own, or a fork: Python 3.14's default would import torch anew for each epoch."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or ("fork" if sys.platform == "linux" else "spawn")


def _is_movable(stage: Stage) -> bool:
    if isinstance(stage, EachView):
        return _is_movable(stage.stage)
    is_ours = type(stage).__module__.startswith("shardflow.")
    return is_ours and not stage.needs_values and not isinstance(stage, EachFrame | ToPIL)


def _can_fork() -> bool:
    may_fork = start_method() == "fork" and not multiprocessing.current_process().daemon
    return may_fork and shutil.disk_usage("/dev/shm").free > _SHARED_MEMORY_BYTES
