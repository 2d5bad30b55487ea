"""A batch's memory, which the decoders write into, and the default collation."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardflow.codecs.pool import pooled
from shardflow.pipeline.memory import Empty

_LEAST_BYTES = 16 << 10  # smaller values are quicker to stack in one call


class _Buffer:
    """One field of a batch, shaped by the first item that has it."""

    def __init__(self, size: int, shape: tuple[int, ...], dtype: torch.dtype, empty: Empty) -> None:
        self.shape, self.dtype = shape, dtype
        tensor, array = empty(size * math.prod(shape) * dtype.itemsize)
        self.batch, self.rows = tensor.view(dtype).view(size, *shape), array.reshape(size, -1)
        self.filled: set[int] = set()
        self._address, self._step = array.ctypes.data, self.rows.shape[1]

    def keep(self, slot: int, value: torch.Tensor) -> torch.Tensor:
        """The value, moved into its slot if it fits and is not there yet."""
        if value.shape != self.shape or value.dtype != self.dtype:
            return value
        self.filled.add(slot)
        if value.data_ptr() == self._address + slot * self._step:
            return value
        return torch.from_numpy(self.rows[slot]).view(self.dtype).view(self.shape).copy_(value)


class Buffers:
    """One tensor for each picture field, and for each other field of large tensors.

    `ragged` is kept from batch to batch: the fields that did not stack last time, and so get no tensor.
    """

    def __init__(self, size: int, empty: Empty, ragged: set[str]) -> None:
        self._size, self._empty, self._ragged = size, empty, ragged
        self._buffers: dict[str, _Buffer] = {}
        self._lock = threading.Lock()

    def room(self, slot: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """For a decoder to paint into."""
        buffer = self._buffers.get(name) or self._buffer(name, shape, torch.uint8)
        if buffer and buffer.shape == shape and buffer.dtype == torch.uint8:
            return buffer.rows[slot].reshape(shape)
        return pooled(shape, np.uint8)

    def keep(self, slot: int, item: Any) -> None:
        """Stack a finished item now, in its own thread and while it is still in the processor's cache."""
        if type(item) is not dict or torch.Tensor not in map(type, item.values()):
            return
        for name, value in item.items():
            if type(value) is not torch.Tensor or not _is_plain(value):
                continue
            buffer = self._buffers.get(name)
            if not buffer and value.nbytes >= _LEAST_BYTES:
                buffer = self._buffer(name, tuple(value.shape), value.dtype)
            if buffer:
                item[name] = buffer.keep(slot, value)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> _Buffer | None:
        with self._lock:
            if name not in self._buffers and name not in self._ragged:
                self._buffers[name] = _Buffer(self._size, shape, dtype, self._empty)
            return self._buffers.get(name)

    def collate(self, items: Sequence[Any]) -> Any:
        batch = _collate_fields(items, filled) if (filled := self._filled()) else collate(items)
        if self._ragged and type(batch) is dict:
            self._ragged -= {name for name, value in batch.items() if type(value) is torch.Tensor}
        return batch

    def part(self, items: Sequence[Any]) -> "Part":
        filled = self._filled()
        return Part([item | dict.fromkeys(filled) for item in items] if filled else list(items), filled)

    def _filled(self) -> dict[str, torch.Tensor]:
        filled = {name: each.batch for name, each in self._buffers.items() if len(each.filled) == self._size}
        self._ragged |= self._buffers.keys() - filled.keys()
        return filled


class Part(NamedTuple):
    """Some slots of a batch. How a field collates depends on all of them, so that waits for `join`."""

    items: list[Any]  # with None for the fields that are stacked
    stacked: dict[str, torch.Tensor]


def join(parts: Sequence[Part], empty: Empty) -> Any:
    """What `collate` makes of all their items."""
    parts, ready = [part for part in parts if part.items], {}
    for name in dict.fromkeys(name for part in parts for name in part.stacked):
        pieces = [part.stacked[name] for part in parts if name in part.stacked]
        if len(pieces) == len(parts) and len({(piece.shape[1:], piece.dtype) for piece in pieces}) == 1:
            buffer = _Buffer(sum(map(len, pieces)), pieces[0].shape[1:], pieces[0].dtype, empty)
            np.concatenate([piece.flatten(1).view(torch.uint8).numpy() for piece in pieces], out=buffer.rows)
            ready[name] = buffer.batch
            continue
        for part in parts:
            for item, value in zip(part.items, part.stacked.get(name, ()), strict=False):
                item[name] = value
    items = [item for part in parts for item in part.items]
    return _collate_fields(items, ready) if ready else collate(items)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout is torch.strided and not special


def pixel_bytes(value: Any) -> int:
    """Of the arrays and images anywhere in a batch."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    value = vars(value) if is_dataclass(value) and hasattr(value, "__dict__") else value
    entries = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(map(pixel_bytes, entries))


def collate(items: Sequence[Any]) -> Any:
    """Field by field, stack tensors and arrays of one shape, make numbers a tensor, and list the rest."""
    if all(issubclass(kind, Mapping) for kind in set(map(type, items))):
        return _collate_fields(items, {})
    if all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        return tuple(_stack(list(values)) for values in zip(*items, strict=True))
    return _stack(list(items))


def _collate_fields(items: Sequence[Mapping[str, Any]], ready: Mapping[str, Any]) -> dict[str, Any]:
    names = dict.fromkeys(chain.from_iterable(items))
    return {
        name: ready[name] if name in ready else _stack([item.get(name) for item in items]) for name in names
    }


def _stack(values: list[Any]) -> Any:
    types = set(map(type, values))
    if all(issubclass(kind, torch.Tensor) for kind in types):
        return torch.stack(values) if len({value.shape for value in values}) == 1 else values
    arrays = types == {np.ndarray} and len({value.shape for value in values}) == 1
    if arrays or all(issubclass(kind, int | float | np.number | np.bool_) for kind in types):
        with suppress(TypeError, ValueError):  # text, and numbers too large for a tensor, stay as they are
            return torch.from_numpy(np.array(values))
    return values
