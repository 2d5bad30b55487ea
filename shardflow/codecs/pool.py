"""Memory for large results that are made and dropped at a high rate.

Fresh pages cost more to fault in than to fill. malloc gives large blocks back to the system, and both it and
Arrow's allocator keep a set for each thread, so neither reuses a batch that another thread has dropped.
There is no lock here: a block can come back in the middle of any call, through the garbage collector.
"""

import math
import os
from collections import defaultdict, deque
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 128 << 10  # malloc reuses anything smaller
_SPARE_BYTES = 16 << 20
_MOST_IDLE_BYTES = 2 << 30
_ALIGNMENT = 64


class _Block(NamedTuple):
    memory: np.ndarray
    address: int
    size: int


class Pool:
    """Holds at most a quarter more than was ever in use at once, and `_SPARE_BYTES`."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, deque[_Block]] = defaultdict(deque)
        self._last_asked: dict[int, float] = {}
        self.idle_bytes = self._lent_bytes = self._most_lent_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Like `np.empty`. The memory comes back when the last array or tensor on it is dropped."""
        dtype = np.dtype(dtype)
        size = int(math.prod(shape)) * dtype.itemsize
        if size < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        step = 1 << size.bit_length() - 4  # sizes within an eighth of each other share blocks
        size += -size % step
        self._lent_bytes += size
        self._last_asked[size] = monotonic()
        block = self._take(size) or self._fresh(size)
        interface = {"data": (block.address, False), "shape": shape, "typestr": dtype.str, "version": 3}
        return np.asarray(_Loan(self, block, interface))

    def release(self, keep: int = 0) -> None:
        """Give idle memory back to the system, but for `keep` bytes of the sizes last asked for."""
        for size in sorted(self._last_asked, key=self._last_asked.__getitem__):
            while self.idle_bytes > keep and self._take(size):
                pass

    def _take(self, size: int) -> _Block | None:
        try:
            block = self._idle[size].pop()  # the latest, which may still be in the processor's cache
        except IndexError:
            return None
        self.idle_bytes -= size
        return block

    def _fresh(self, size: int) -> _Block:
        self._most_lent_bytes = max(self._most_lent_bytes, self._lent_bytes)
        self.release(self._most_lent_bytes * 5 // 4 + _SPARE_BYTES - self._lent_bytes)
        memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
        return _Block(memory, memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, size)

    def take_back(self, block: _Block) -> None:
        self._lent_bytes -= block.size
        if self.idle_bytes + block.size <= _MOST_IDLE_BYTES:
            self.idle_bytes += block.size
            self._idle[block.size].append(block)


class _Loan:
    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: Pool, block: _Block, interface: dict[str, Any]) -> None:
        self._pool, self._block, self.__array_interface__ = pool, block, interface

    def __del__(self) -> None:
        self._pool.take_back(self._block)


def keep_scratch_memory() -> None:
    """Have malloc keep the libraries' temporary buffers between frames.

    glibc hands a freed block to the system unless it has seen a larger one freed, up to 32 MB (mallopt(3)).
    """
    np.empty(16 << 20, np.uint8)


POOL = Pool()
pooled = POOL.empty
os.register_at_fork(after_in_child=POOL.release)  # writing to them would copy the parent's pages
