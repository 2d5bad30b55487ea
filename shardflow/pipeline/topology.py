"""Which rank this process is, and how many cores are its own."""

import os
from typing import NamedTuple

import torch.distributed as distributed

# SLURM_NTASKS is also set for a batch script that runs a single process; the step's count is not.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


class Topology(NamedTuple):
    rank: int = 0
    world_size: int = 1


def detect_topology() -> Topology:
    if distributed.is_available() and distributed.is_initialized():
        return Topology(distributed.get_rank(), distributed.get_world_size())
    for rank, world_size in _LAUNCHERS:
        if rank in os.environ and world_size in os.environ:
            return Topology(int(os.environ[rank]), int(os.environ[world_size]))
    return Topology()


def own_cores() -> int:
    """The cores that this process may use, shared evenly among the ranks on its node."""
    on_node = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_node
    # torchrun's ranks inherit one set of cores, whereas mpirun may have given each rank its own.
    shared = allowed // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(min(shared, on_node // int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)), 1)
