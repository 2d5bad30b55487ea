"""Work done on one frame at a time, as each leaves its decoder, so that no whole clip is held in between."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardflow.sample import Field, Size, Span
from shardflow.stages.fields.pending import (
    Allocate,
    Derived,
    Pending,
    Read,
    after_steps,
    leaves,
    requests_in,
    spans_of,
    stack,
    take_entries,
)
from shardflow.stages.fields.stored import Blob, Frames

# Takes a frame's position and, from each source, that frame as an array [C, H, W], which it must not change.
Function = Callable[..., Any]

_NO_READ: Any = None


def map_frames(
    function: Function, sources: Sequence[Any], field: Field, *, packed: bool | None = False
) -> Any:
    """The results of `function`, which keeps a frame's size, on rasters laid out as `field`.

    They are pending if a source is. `packed` asks the decoders for interleaved channels; None, for a function
    that passes frames on as they are, leaves that to whatever takes its results.
    """
    if field.stacked:
        view = replace(field, stacked=field.stacked - 1)
        return stack([map_frames(function, each, view, packed=packed) for each in zip(*sources, strict=True)])
    mapped = _Mapped(function, sources, field.axis is not None, packed)
    if next(requests_in(list(sources)), None) is None:
        return mapped.gather(_NO_READ)
    first = sources[0]
    frames = None if field.axis is None else first.frames if type(first) is Pending else len(first)
    return Pending(mapped, field, frames, _size(first))


@dataclass
class _Mapped(Derived):
    function: Function
    sources: Sequence[Any]
    several: bool  # footage or views, as opposed to a still
    packed: bool | None

    def inputs(self, requests: Sequence[Pending]) -> list[Pending]:
        return list(requests_in(list(self.sources)))

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return spans_of({str(number): source for number, source in enumerate(self.sources)})

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        value = self.gather(read)
        return [value if each.indices is None else take_entries(value, each.indices) for each in requests]

    def results(self, read: Read, packed: bool = False) -> Iterator[Any]:
        packed = packed if self.packed is None else self.packed
        streams = (_frames(source, read, self.several, packed) for source in self.sources)
        for position, frames in enumerate(zip(*streams, strict=True)):
            yield None if any(frame is None for frame in frames) else self.function(position, *frames)

    def gather(self, read: Read) -> Any:
        results = list(self.results(read))
        return _as_tensors(stack(results) if self.several else results[0])


def _frames(value: Any, read: Read, several: bool, packed: bool) -> Iterator[Any]:
    if type(value) is list:
        return chain.from_iterable(_frames(entry, read, False, packed) for entry in value)
    if type(value) is not Pending:
        array = value.numpy() if isinstance(value, torch.Tensor) else value
        return iter(array if several else [array])
    stored, indices = value.stored, value.indices
    if value.per_frame and isinstance(stored, _Mapped) and indices is None:
        frames = stored.results(read, packed and not value.steps)
    elif (
        value.per_frame and isinstance(stored, Frames) and (indices is None or (np.diff(indices) >= 0).all())
    ):
        frames = stored.stream(value, read, packed and not value.steps)
    else:
        value = value._replace(as_stored=packed and isinstance(stored, Blob) and not value.steps)
        return _frames(after_steps(value, stored.load((value,), read, None)[0]), read, several, packed)
    if not value.steps:
        return frames
    return (after_steps(value, _as_tensors(frame)).numpy() for frame in frames)


def _as_tensors(value: Any) -> Any:
    if type(value) is list:
        return [_as_tensors(entry) for entry in value]
    return (
        torch.from_numpy(np.require(value, requirements=["C", "W"]))
        if isinstance(value, np.ndarray)
        else value
    )


def _size(value: Any) -> Size | None:
    """None where frames differ in size."""
    sizes = {leaf.size if type(leaf) is Pending else tuple(leaf.shape[-2:]) for leaf in leaves(value)}
    return sizes.pop() if len(sizes) == 1 else None
