"""A field that has not been read yet, and the request that stages have built up for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from shardflow.errors import BadDataError
from shardflow.sample import Field, Kind, Size, Span
from shardflow.stages.fields.warp import Transform, Warp

Read = Callable[[int, int], bytes | memoryview]  # bytes [start, stop) of the item's shard
Allocate = Callable[[tuple[int, ...]], np.ndarray]  # uint8 memory for a finished picture field
Step = Callable[[Any], Any]


class Stored(Protocol):
    """One or more members of a shard."""

    def spans(self, requests: Sequence["Pending"]) -> list[Span]: ...

    def load(self, requests: Sequence["Pending"], read: Read, allocate: Allocate | None) -> list[Any]:
        """For each request its `indices`, after its `warp` and before its `steps`."""


class Derived(ABC):
    """A `Stored` whose values are worked out from other pending ones."""

    @abstractmethod
    def inputs(self, requests: Sequence["Pending"]) -> list["Pending"]:
        """What is loaded to meet these requests."""


@dataclass
class Moved:
    """The step for geometry, which takes a raster of any type and layout."""

    transform: Transform
    kind: Kind

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.transform.raster(values, self.kind)


class Pending(NamedTuple):
    stored: Stored
    field: Field
    frames: int | None = None  # as the stages so far have left it
    size: Size | None = None  # likewise
    fuses: bool = False  # whether `stored` can apply a warp while it decodes
    indices: np.ndarray | None = None  # the stored frames wanted; None for all
    warp: Warp | None = None
    steps: tuple[Step, ...] = ()
    per_frame: bool = True  # every step treats frames alike and apart, so selection may go first
    as_stored: bool = False  # the steps take a map in the decoder's own type and layout, which saves a copy

    def take(self, positions: np.ndarray) -> "Pending":
        if not self.per_frame:
            return self.then(lambda value: take_entries(value, positions))._replace(frames=len(positions))
        indices = positions if self.indices is None else self.indices[positions]
        return self._replace(indices=indices, frames=len(positions))

    def transformed(self, transform: Transform, kind: Kind) -> "Pending":
        if isinstance(transform, Warp) and transform.changes_nothing:
            return self
        if self.fuses and kind == Kind.PICTURE and not self.steps and isinstance(transform, Warp):
            fused = transform if self.warp is None else self.warp.then(transform)
            if fused is not None:
                return self._replace(warp=fused, size=transform.canvas)
        return self.then(Moved(transform, kind))._replace(size=transform.canvas)

    def then(self, step: Step, *, per_frame: bool = True) -> "Pending":
        return self._replace(steps=(*self.steps, step), per_frame=self.per_frame and per_frame)


def take_entries(value: Any, positions: np.ndarray) -> Any:
    if isinstance(value, Pending):
        return value.take(positions)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value[positions]
    return stack([value[position] for position in positions.tolist()])


def stack(values: list[Any]) -> Any:
    """One array if they are arrays of one shape and type, else the list."""
    first = values[0] if values else None
    if not isinstance(first, np.ndarray | torch.Tensor) or any(
        type(value) is not type(first) or value.shape != first.shape or value.dtype != first.dtype
        for value in values
    ):
        return values
    return torch.stack(values) if isinstance(first, torch.Tensor) else np.stack(values)


def leaves(value: Any) -> Iterator[Any]:
    """A field is a list where its views or frames cannot be one array, and None where one is missing."""
    if type(value) is list:
        for entry in value:
            yield from leaves(entry)
    elif value is not None:
        yield value


def each_leaf(value: Any, edit: Callable[[Any], Any]) -> Any:
    """The field with its `leaves` edited, and stacked where they now can be."""
    if type(value) is list:
        return stack([each_leaf(entry, edit) for entry in value])
    return None if value is None else edit(value)


def requests_in(value: Any) -> Iterator[Pending]:
    if type(value) is Pending:
        yield value
    elif type(value) is list:
        for entry in value:
            yield from requests_in(entry)


def by_member(value: list[Any]) -> list[list[Pending]]:
    """Views of the same footage are read and decoded together."""
    groups: dict[int, list[Pending]] = {}
    for request in requests_in(value):
        groups.setdefault(id(request.stored), []).append(request)
    return list(groups.values())


def spans_of(item: dict[str, Any]) -> list[Span]:
    """The bytes that the item's pending fields need."""
    spans = []
    for value in item.values():
        if type(value) is Pending:
            spans += value.stored.spans((value,))
        elif type(value) is list:
            spans += [span for group in by_member(value) for span in group[0].stored.spans(group)]
    return spans


def resolve(name: str, value: Any, read: Read, allocate: Allocate | None = None) -> Any:
    """The value of a `Pending`, or of lists of them."""
    try:
        if type(value) is Pending:
            return after_steps(value, value.stored.load((value,), read, None if value.steps else allocate)[0])
        loaded = {
            id(request): after_steps(request, result)
            for group in by_member(value)
            for request, result in zip(group, group[0].stored.load(group, read, None), strict=True)
        }
    except BadDataError as error:
        raise BadDataError(f"field {name!r}: {error}") from error.__cause__
    return each_leaf(value, lambda leaf: loaded.get(id(leaf), leaf)) if loaded else value


def after_steps(request: Pending, value: Any) -> Any:
    for step in request.steps:
        value = step(value)
    return value
