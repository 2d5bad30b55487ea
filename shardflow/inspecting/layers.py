"""A copy of the parts of an item that can be drawn, taken while its fields' kinds are known."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardflow.codecs.rle import Mask
from shardflow.sample import (
    FIELDS,
    FRAME_INDICES,
    NOTES,
    PIL_FIELDS,
    RASTERS,
    VIEW_IDS,
    Field,
    Item,
    Kind,
    main_raster,
)
from shardflow.stages.fields.edits import fields_of
from shardflow.stages.views import split_views

_DRAWN = RASTERS | {Kind.MASKS, Kind.BOXES, Kind.POINTS}


class Layer(NamedTuple):
    name: str
    field: Field
    entries: Sequence[np.ndarray | None]  # for the frames or views that are shown; one for a still
    labels: list[str]  # likewise
    total: int  # frames or views in the item


class View(NamedTuple):
    """An item, or one of those that Views and Crops have stacked in it."""

    name: str
    layers: list[Layer]  # the main picture comes first

    @property
    def has_picture(self) -> bool:
        return self.layers[0].field.kind == Kind.PICTURE


def shown_positions(total: int, most: int) -> list[int]:
    """Spread from the first to the last."""
    return np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()


def as_array(value: Any) -> np.ndarray:
    """A copy, since a later stage may change the value in place."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.array(value)


def as_planes(raster: Any) -> np.ndarray:
    if isinstance(raster, Image.Image):
        return np.atleast_3d(np.array(raster)).transpose(2, 0, 1)
    return as_array(raster)


def views_of(item: Any, most: int) -> list[View]:
    """None at all if a stage has made the item, or one of its rasters, into something else."""
    if not isinstance(item, dict) or FIELDS not in item:
        return []
    kinds = item.get(NOTES, {}).get(PIL_FIELDS, {})
    fields = {name: replace(field, kind=kinds.get(name, field.kind)) for name, field in item[FIELDS].items()}
    try:
        return [View(name, _layers(single, most)) for name, single in _unstacked(item | {FIELDS: fields}, "")]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def _unstacked(item: Item, name: str) -> Iterator[tuple[str, Item]]:
    fields = fields_of(item)
    if (main := main_raster(fields)) is None:
        return
    if not fields[main].stacked:
        yield name, item
        return
    for number, view in enumerate(split_views(item, len(item[main]))):
        yield from _unstacked(view, f"{name}[{number}]")


def _layers(item: Item, most: int) -> list[Layer]:
    fields = {name: field for name, field in fields_of(item).items() if field.kind in _DRAWN}
    main = main_raster(fields)
    return [_layer(item, name, fields[name], most) for name in sorted(fields, key=lambda name: name != main)]


def _layer(item: Item, name: str, field: Field, most: int) -> Layer:
    values = item[name] if field.axis else [item[name]]
    positions, names = shown_positions(len(values), most), None
    if field.axis and not (field.free and field.axis == "time" and name != main_raster(fields_of(item))):
        names = item.get(FRAME_INDICES if field.axis == "time" else VIEW_IDS)
    if names is None or len(names) != len(values):
        labels = [""] * len(positions)
    else:
        labels = [str(as_array(names[at])) for at in positions]
    entries = [_entry(values[at], field.kind) for at in positions]
    drawn_as = replace(field, kind=Kind.ID_MAP) if field.kind == Kind.MASKS else field
    return Layer(name, drawn_as, entries, labels, len(values))


def _entry(value: Any, kind: Kind) -> np.ndarray | None:
    if value is None:
        return None
    if kind == Kind.MASKS:
        return _id_map(value)
    if kind not in RASTERS:
        array = as_array(value).astype(np.float64)
        return array.reshape(-1, array.shape[-1] if array.size else 4)
    if (
        not isinstance(value, torch.Tensor | np.ndarray | Image.Image)
        or (planes := as_planes(value)).ndim != 3
    ):
        raise TypeError("it is not one picture")
    if kind != Kind.ID_MAP and len(planes) not in ((1, 3) if kind == Kind.PICTURE else (1,)):
        raise TypeError("its channels are elsewhere")
    return planes


def _id_map(masks: list[Mask | None]) -> np.ndarray | None:
    ids = None
    for number, mask in reversed([*enumerate(masks, 1)]):  # the first lies on top
        if mask is not None:
            ids = np.zeros((1, *mask.size), np.int32) if ids is None else ids
            ids[0, mask.decode() > 0] = number
    return ids
