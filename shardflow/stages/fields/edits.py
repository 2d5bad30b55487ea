"""What stages are made of: select frames or views, move pixels, change colours.

Each edit is drawn once and reaches every field by its kind. On a tensor it acts at once, and on a
`Pending` value it is recorded, so a stage is written once and serves the eager and the planned path.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from shardflow.codecs import colmap
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import (
    COORDINATES,
    FIELDS,
    FRAME_INDICES,
    RASTERS,
    Axis,
    Field,
    Item,
    Kind,
    Size,
    main_raster,
)
from shardflow.stages.fields.masks import move_masks
from shardflow.stages.fields.pending import Pending, Step, each_leaf, leaves, stack, take_entries
from shardflow.stages.fields.stored import check_matches
from shardflow.stages.fields.warp import Geometry, move_coordinates

Only = Collection[str] | None  # names of the fields to edit; None for all


def fields_of(item: Item, only: Only = None) -> dict[str, Field]:
    if FIELDS not in item:
        raise UsageError("this item has not been decoded; put Decode() before the stages that change it.")
    only = (only,) if isinstance(only, str) else only
    return {
        name: field
        for name, field in item[FIELDS].items()
        if item.get(name) is not None and (only is None or name in only)
    }


def frame_count(item: Item) -> int:
    if FRAME_INDICES not in item:
        names = ", ".join(list(fields_of(item))[:8])
        raise UsageError(
            f"there are no frames to select among the fields {names}; "
            'to gather numbered pictures into footage, pass fields={"video": "*.jpg"} to the source.'
        )
    return np.shape(item[FRAME_INDICES])[-1]


def picture_size(item: Item, only: Only = None) -> Size | None:
    """Of the item's main picture, or of its first view or frame if they differ."""
    main = main_raster(fields_of(item, only))
    return None if main is None else next(_sizes(item[main]), None)


def main_pictures(item: Item, main: str) -> Any:
    """The main raster's value. For a view that lacks it, another raster of that view stands in."""
    pictures, fields = item[main], fields_of(item)
    if fields[main].axis != "view" or type(pictures) is not list:
        return pictures
    others = [item[name] for name, field in fields.items() if field.kind in RASTERS and field.axis == "view"]
    return [
        next((one for one in view if one is not None), None) for view in zip(pictures, *others, strict=True)
    ]


def take(item: Item, axis: Axis, positions: np.ndarray) -> None:
    """Keep these frames, or these views, of every field that has an entry for each."""
    count = frame_count(item) if axis == "time" else None

    def pick(value: Any) -> Any:
        if type(value) is Pending and value.field.axis is None:
            return value  # a video left as bytes
        check_matches("frame count", value.frames if type(value) is Pending else len(value), count)
        return take_entries(value, positions)

    for name, field in fields_of(item).items():
        if field.axis == axis:
            try:
                item[name] = _each_stacked(item[name], field.stacked, pick)
            except BadDataError as error:
                raise BadDataError(f"field {name!r}: {error}") from None


def move(item: Item, geometry: Geometry, only: Only = None) -> None:
    """Apply one geometry to the rasters. Masks, boxes, points and intrinsics go with the main one."""
    fields = fields_of(item)
    main = main_raster(fields)
    if main is None:
        return
    only = (only,) if isinstance(only, str) else only
    if only is None or main in only:
        for name, field in fields.items():
            if field.kind in COORDINATES or field.kind == Kind.MASKS:
                item[name] = _move_coordinates(item[name], main_pictures(item, main), field.kind, geometry)
            elif field.kind == Kind.COLMAP:
                item[name] = _each_stacked(item[name], field.stacked, partial(_move_colmap, geometry))
    for name, field in fields.items():
        if field.kind in RASTERS and (only is None or name in only):
            item[name] = each_leaf(item[name], partial(_move_raster, geometry, field.kind))


def change(
    item: Item,
    step: Step,
    only: Only = None,
    *,
    kinds: Collection[Kind] = (Kind.PICTURE,),
    per_frame: bool = True,
) -> None:
    """Pass rasters through `step`, which takes a tensor [..., C, H, W] and keeps its size.

    Unless `per_frame`, the step may mix frames, and later selection does not move ahead of it.
    """

    def apply(value: Any) -> Any:
        return value.then(step, per_frame=per_frame) if type(value) is Pending else step(value)

    for name, field in fields_of(item, only).items():
        if field.kind in kinds:
            item[name] = _each_stacked(item[name], field.stacked, lambda view: each_leaf(view, apply))


def _each_stacked(value: Any, depth: int, edit: Callable[[Any], Any]) -> Any:
    return stack([_each_stacked(view, depth - 1, edit) for view in value]) if depth else edit(value)


def _sizes(value: Any) -> Iterator[Size]:
    return map(_size, leaves(value))


def _size(value: Any) -> Size:
    if isinstance(value, torch.Tensor):
        return value.shape[-2], value.shape[-1]
    if type(value) is Pending and value.size is not None:
        return value.size
    raise UsageError(
        "a picture that is not a decoded tensor has no size to work on; "
        "put Decode() first, and have Map return pictures as tensors or come last."
    )


def _move_raster(geometry: Geometry, kind: Kind, value: Any) -> Any:
    transform = geometry(_size(value))
    return value.transformed(transform, kind) if type(value) is Pending else transform.raster(value, kind)


def _move_colmap(geometry: Geometry, archive: Any) -> Any:
    """Each camera states the size of its pictures."""
    if type(archive) is Pending:
        return archive.then(partial(_move_colmap, geometry))
    return colmap.moved(archive, lambda size: ((transform := geometry(size)).matrix, transform.canvas))


def _move_coordinates(value: Any, pictures: Any, kind: Kind, geometry: Geometry) -> Any:
    sizes = set(_sizes(pictures))
    if value is None or not sizes:
        return value
    if type(value) is Pending:
        return value.then(lambda v: _move_coordinates(v, pictures, kind, geometry), per_frame=len(sizes) == 1)
    if len(sizes) > 1:  # each entry goes with its own view or frame
        pairs = zip(value, pictures, strict=True)
        return stack([_move_coordinates(entry, picture, kind, geometry) for entry, picture in pairs])
    if kind == Kind.MASKS:
        return move_masks(value, geometry(sizes.pop()))
    if type(value) is list and not all(isinstance(entry, int | float) for entry in value):
        return stack([_move_coordinates(entry, pictures, kind, geometry) for entry in value])
    transform = geometry(sizes.pop())
    return move_coordinates(torch.as_tensor(value), kind, transform.matrix, transform.canvas)
