"""Where a batch's bytes lie: in this process, pinned for a GPU, or shared with the trainer's process."""

import fcntl
import mmap
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shardflow.codecs.pool import pooled

_MOST_BLOCKS = 32  # beyond these, the trainer is keeping its batches


class Memory(NamedTuple):
    """The same bytes twice. The array keeps them reserved, as the tensor does."""

    tensor: torch.Tensor  # for the trainer
    array: np.ndarray  # for the decoders


Empty = Callable[[int], Memory]


def plain_memory(size: int) -> Memory:
    array = pooled((size,), np.uint8)
    return Memory(torch.from_numpy(array), array)


def pinned_memory(size: int) -> Memory:
    tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return Memory(tensor, tensor.numpy())


def shared_memory() -> Empty:
    """For a worker process, whose batches then reach the trainer without a copy."""
    return _SharedBlocks().empty if sys.platform == "linux" else _fresh_shared


def _fresh_shared(size: int) -> Memory:
    tensor = _tensor_on(torch.UntypedStorage._new_shared(size))  # as torch's own collation does
    return Memory(tensor, tensor.numpy())


def _tensor_on(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _SharedBlocks:
    """Reuses a batch's pages once every process has dropped it. Fresh ones add a fifth to a small picture."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = threading.Lock()

    def empty(self, size: int) -> Memory:
        with self._lock:
            free = sorted((block for block in self._blocks if block.is_free()), key=lambda block: block.size)
            block = next((block for block in free if block.size >= size), None)
            if free:
                self._blocks.remove(block or free[0])  # one that is too small makes way
            block = block or _Block(size)
            memory = block.lend(size)
            if not block.is_free():  # or this system's locks cannot tell when it is
                self._blocks = [*self._blocks[1 - _MOST_BLOCKS :], block]
            return memory


class _Block:
    """A file in memory. Each loan opens it anew and locks it.

    Such a lock lasts until the last copy of its descriptor is closed, in whichever process, and torch
    passes a copy on with the tensor.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._file = open(os.memfd_create("shardflow"), "r+b", buffering=0)  # noqa: SIM115
        self._file.truncate(size)
        self._pages = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)

    def __del__(self) -> None:
        self._file.close()

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def lend(self, size: int) -> Memory:
        with open(f"/proc/self/fd/{self._file.fileno()}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]
        tensor = _tensor_on(storage)
        # The tensor has a mapping of its own, whose pages would each fault again.
        return Memory(tensor, np.asarray(_Reserved(self._pages[:size], tensor)))


class _Reserved:
    def __init__(self, array: np.ndarray, reservation: Any) -> None:
        self.__array_interface__, self._kept = array.__array_interface__, (array, reservation)
