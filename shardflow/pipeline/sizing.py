"""How many processes a Loader uses unless it is told."""

import multiprocessing
import shutil
import sys

from shardflow.pipeline.executor import Work
from shardflow.pipeline.indexed_plan import IndexedPlan
from shardflow.stages.each_frame import EachFrame
from shardflow.stages.stage import Stage
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.views import EachView

# Planning a small picture holds the GIL for up to a fifth of the time that it takes to load.
_THREADS_PER_PROCESS = 4
_SHARED_MEMORY_BYTES = 2 << 30  # a container may have 64 MB, and a worker that exceeds it is killed


def default_workers(work: Work, threads: int) -> int:
    """Processes where so many threads would queue for the GIL, provided that nobody could tell.

    A user's function may not survive a fork, PIL images would be copied through a pipe, and workers cannot
    share the requests for remote neighbours.
    """
    plan = work.plan
    if threads <= _THREADS_PER_PROCESS or work.collate or not isinstance(plan, IndexedPlan) or plan.is_remote:
        return 0
    movable = all(_is_movable(stage) for chain in plan.chains for stage in chain.stages)
    return -(-threads // _THREADS_PER_PROCESS) if movable and _can_fork() else 0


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
