"""A batch's memory, which the decoders write into, and the default collation."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

Empty = Callable[[tuple[int, ...]], torch.Tensor]


def plain_memory(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, which fault far less


def shared_memory(shape: tuple[int, ...]) -> torch.Tensor:
    """For a worker process, whose batches then reach the trainer without a copy."""
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)))  # as torch's own collation does
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)


def pinned_memory(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, pin_memory=True)


class Buffers:
    """One tensor for each picture field, shaped by the first item that asks."""

    def __init__(self, size: int, empty: Empty) -> None:
        self._size, self._empty = size, empty
        self._buffers: dict[str, tuple[torch.Tensor, np.ndarray]] = {}
        self._lock = threading.Lock()

    def room(self, slot: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        with self._lock:
            if name not in self._buffers:
                tensor = self._empty((self._size, *shape))
                self._buffers[name] = tensor, tensor.numpy()
        array = self._buffers[name][1]
        return array[slot] if array.shape[1:] == shape else np.empty(shape, np.uint8)

    def collate(self, items: Sequence[Any]) -> Any:
        filled = {name: tensor for name, (tensor, _) in self._buffers.items() if _holds(tensor, name, items)}
        return _collate_fields(items, filled) if filled else collate(items)


def _holds(buffer: torch.Tensor, name: str, items: Sequence[Any]) -> bool:
    start, step = buffer.data_ptr(), buffer.stride(0)
    return all(
        isinstance(value := item.get(name), torch.Tensor) and value.data_ptr() == start + slot * step
        for slot, item in enumerate(items)
    )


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
    if all(isinstance(item, Mapping) for item in items):
        return _collate_fields(items, {})
    if all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        return tuple(_stack(list(values)) for values in zip(*items, strict=True))
    return _stack(list(items))


def _collate_fields(items: Sequence[Mapping[str, Any]], ready: Mapping[str, Any]) -> dict[str, Any]:
    names = dict.fromkeys(name for item in items for name in item)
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
