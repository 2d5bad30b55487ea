"""Moves batches to the trainer's device as uint8, and converts them there."""

import copy
from collections import UserDict
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from shardflow.pipeline.device_jpeg import decode_batch
from shardflow.pipeline.executor import Result
from shardflow.stages.stage import require

# The mean and the deviation, on a scale of 0 to 1.
Normalization = tuple[Sequence[float] | float, Sequence[float] | float]


class Transfer:
    def __init__(
        self, device: torch.device, dtype: torch.dtype | None, normalize: Normalization | None, decode: bool
    ) -> None:
        self.device, self.decode = device, decode
        self._dtype = dtype or (torch.float32 if normalize else None)
        self._normalize, self._normalizes = normalize or (0.0, 1.0), bool(normalize)
        require(
            isinstance(self._normalize, Sequence)
            and len(self._normalize) == 2
            and all(np.size(part) in (1, 3) and np.max(part) <= 1 for part in self._normalize),
            f"normalize={normalize}; give (mean, deviation) on a scale of 0 to 1, each one number or three.",
        )

    def __call__(self, results: Iterator[Result]) -> Generator[Result]:
        mean, deviation = (torch.tensor(v, dtype=torch.float32).reshape(-1, 1, 1) for v in self._normalize)
        scale, shift = (1 / (255 * deviation)).to(self.device), (-mean / deviation).to(self.device)

        def convert(pictures: torch.Tensor) -> torch.Tensor:
            if pictures.dtype != torch.uint8:
                require(
                    not self._normalizes,
                    f"normalize takes uint8 pictures, and a stage has made them {pictures.dtype}; "
                    "leave them uint8, or normalize in that stage.",
                )
                return pictures  # a Map has converted them already
            return pictures.float().mul_(scale).add_(shift).to(self._dtype)

        for result in self._overlapped(results) if self.device.type == "cuda" else results:
            batch = result.batch
            if self.device.type not in ("cuda", "cpu"):
                batch = _each_tensor(lambda tensor: tensor.to(self.device), batch)
            if self.decode:
                batch = decode_batch(batch, self.device)
            if self._dtype:
                named = isinstance(batch, dict | UserDict)
                pictures = [name for name in result.pictures if named and name in batch]
                require(
                    pictures or (named and not result.pictures),
                    "dtype and normalize find no picture in the batch; have Map and collate return a dict "
                    'that keeps its name, or declare a new one with Map(..., kinds={"name": "picture"}).',
                )
                batch = batch | {name: _each_tensor(convert, batch[name]) for name in pictures}
            yield result._replace(batch=batch)

    def _overlapped(self, results: Iterator[Result]) -> Iterator[Result]:
        """Copy each batch on a side stream while the trainer computes on the one before."""
        side = torch.cuda.Stream(self.device)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.pin_memory().to(self.device, non_blocking=True) if tensor.is_cpu else tensor

        def start_copy() -> tuple[Result, torch.cuda.Event] | Exception | None:
            try:
                result = next(results, None)
            except Exception as error:
                return error  # raised in its turn, after the batch before it
            if result is None:
                return None
            with torch.cuda.stream(side):
                return result._replace(batch=_each_tensor(upload, result.batch)), side.record_event()

        def hand_over(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(self.device)  # a Map may have left it on another GPU
            # Its memory belongs to the side stream, and must not be reused while the trainer's reads it.
            tensor.record_stream(torch.cuda.current_stream(self.device))
            return tensor

        ahead = start_copy()
        while ahead is not None:
            if isinstance(ahead, Exception):
                raise ahead
            (result, copied), ahead = ahead, start_copy()
            torch.cuda.current_stream(self.device).wait_event(copied)
            yield result._replace(batch=_each_tensor(hand_over, result.batch))


def _each_tensor(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    def each(value: torch.Tensor | UserDict) -> Any:
        if isinstance(value, torch.Tensor):
            return function(value)
        value = copy.copy(value)  # such as a tokenizer's result, which torch takes for a leaf
        value.data = _each_tensor(function, value.data)
        return value

    return tree_map_only((torch.Tensor, UserDict), each, batch)
