"""How many processes a Loader uses unless it is told."""

import multiprocessing
import shutil
import sys

import numpy as np

from shardflow.pipeline.executor import Work
from shardflow.pipeline.indexed_plan import Branch, IndexedPlan
from shardflow.stages.augment.foreign import Foreign
from shardflow.stages.each_frame import EachFrame
from shardflow.stages.grounding.to_datapoint import ToDatapoint
from shardflow.stages.map import Map
from shardflow.stages.stage import Stage, is_built_in
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.views import unwrapped
from shardflow.storage.urls import protocol

# A picture holds the GIL for about 0.2 ms, and decodes without it for about that long for each 12 kB.
_PICTURE_BYTES_PER_THREAD = 24 << 10
_THREADS_PER_PROCESS = 4
_ITEMS_PER_FORK = 1000  # small ones, which take ten times as long as starting a worker does
_LEAST_BATCH_BYTES = 256 << 10  # as stored; a smaller batch loads about as quickly as it changes process
_PROTOCOLS = ("file", "s3", "s3a", "http", "https")  # whose clients are tested after a fork
_SHARED_MEMORY_BYTES = 2 << 30  # a container may have 64 MB, and a worker that exceeds it is killed


def default_workers(work: Work, cores: int, world_size: int) -> int:
    """Processes where a thread on each core would queue for the GIL, provided that nobody could tell."""
    plan = work.plan
    if cores == 1 or work.collate or not isinstance(plan, IndexedPlan):
        return 0
    if not all(map(_survives_a_fork, plan.branches)):
        return 0
    sample_bytes = np.average([branch.dataset.sample_bytes for branch in plan.branches], weights=plan.quotas)
    batch_bytes, items = sample_bytes * plan.rank_batch(world_size), sum(plan.quotas) / world_size / cores
    threads = _THREADS_PER_PROCESS
    if items >= _ITEMS_PER_FORK * (10 if plan.is_remote else 1):  # there each worker makes a client, too
        picture_bytes = np.average(list(map(_picture_bytes, plan.branches)), weights=plan.quotas)
        threads = min(max(int(picture_bytes // _PICTURE_BYTES_PER_THREAD), 1), threads)
    workers = -(-cores // threads)
    if plan.reads_runs:  # each worker sends its part of every batch; a mix's runs do not keep to a slot
        workers = min(workers, int(batch_bytes // _LEAST_BATCH_BYTES)) if len(plan.branches) == 1 else 0
    if workers < 2 or batch_bytes < _LEAST_BATCH_BYTES or (plan.is_remote and items < _ITEMS_PER_FORK):
        return 0
    return workers if _can_fork() else 0


def _picture_bytes(branch: Branch) -> float:
    """Of a still, a frame or a whole video, going by how many the first sample has."""
    _, record = next(branch.dataset.records(np.zeros(1, np.int64)))
    return branch.dataset.sample_bytes / (int(np.count_nonzero(record.members["height"])) or 1)


def start_method() -> str:
    """The program's own, or a fork: Python 3.14's default would import torch anew for each epoch."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or ("fork" if sys.platform == "linux" else "spawn")


def _survives_a_fork(branch: Branch) -> bool:
    return protocol(branch.dataset.root) in _PROTOCOLS and all(map(_is_movable, branch.chain.stages))


def _is_movable(stage: Stage) -> bool:
    """A user's function may not survive a fork, and PIL images would be copied through a pipe."""
    stage = unwrapped(stage)
    return is_built_in(stage) and not isinstance(stage, Map | Foreign | EachFrame | ToPIL | ToDatapoint)


def _can_fork() -> bool:
    may_fork = start_method() == "fork" and not multiprocessing.current_process().daemon
    return may_fork and shutil.disk_usage("/dev/shm").free > _SHARED_MEMORY_BYTES
