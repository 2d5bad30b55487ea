from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardflow.codecs.rgb_image import rgb_image
from shardflow.errors import UsageError
from shardflow.sample import FIELDS, NOTES, PIL_FIELDS, RASTERS, Field, Item, Kind
from shardflow.stages.fields.edits import fields_of
from shardflow.stages.fields.framewise import map_frames
from shardflow.stages.fields.pending import Moved, Pending
from shardflow.stages.stage import Edit


@dataclass
class ToPIL(Edit):
    """Turn pictures into RGB PIL images, and footage or views into lists of them. It comes after resizing.

    Id maps and depth keep their numbers: as `L` or `RGB` where they are 8-bit, as `I;16` where they fit in
    16 bits, and otherwise as `I` or `F`. `fields` names the fields to turn; by default, all of these kinds.
    """

    fields: Collection[str] | str | None = None
    draws = False

    def apply(self, item: Item, rng: Random) -> Item:
        only = [self.fields] if isinstance(self.fields, str) else self.fields
        turned = {}
        for name, field in fields_of(item, only).items():
            if field.kind in RASTERS:
                item[name] = _planned(name, item[name], field)
                turned[name] = Field(Kind.VALUE, field.axis, field.free, field.stacked)
        notes, kinds = item.get(NOTES, {}), {name: item[FIELDS][name].kind for name in turned}
        item[NOTES] = notes | {PIL_FIELDS: notes.get(PIL_FIELDS, {}) | kinds}
        item[FIELDS] = item[FIELDS] | turned
        return item


def _planned(name: str, value: Any, field: Field) -> Any:
    """Each frame becomes an image as it leaves the decoder, with no tensor in between."""
    if type(value) is not Pending or value.size is None or _is_plain_map(value):
        return _images(name, value, field.kind)
    images = map_frames(lambda _, frame: _image(name, frame, field.kind), [value], value.field, packed=True)
    return images._replace(size=None)


def _is_plain_map(value: Pending) -> bool:
    still = value.field.kind != Kind.PICTURE and value.field.axis is None
    return still and all(type(step) is Moved for step in value.steps)


def _images(name: str, value: Any, kind: Kind) -> Any:
    if type(value) is Pending:
        value = value._replace(as_stored=_is_plain_map(value))
        return value.then(partial(_images, name, kind=kind))._replace(size=None, fuses=False)
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray) and value.ndim == 3:
        return _image(name, value, kind)
    if isinstance(value, np.ndarray | list):
        return [_images(name, entry, kind) for entry in value]
    return value


def _image(name: str, planes: np.ndarray, kind: Kind) -> Image.Image:
    channels = len(planes)
    if planes.dtype == np.bool_:
        planes = planes.astype(np.uint8)
    if planes.dtype == np.uint8 and channels in (1, 3):
        if channels == 1 and kind != Kind.PICTURE:
            return Image.fromarray(planes[0].copy())
        return rgb_image(planes)
    if channels == 1 and kind != Kind.PICTURE:
        for dtype in (np.float32,) if planes.dtype.kind == "f" else (np.uint16, np.int32):
            values = planes[0].astype(dtype, "C", copy=False)
            if dtype in (np.float32, planes.dtype) or np.array_equal(values, planes[0]):
                return Image.fromarray(values)
    raise UsageError(
        f"PIL has no mode for the {planes.dtype} {kind} {name!r} of {channels} channels; "
        "leave it out with ToPIL(fields=...)."
    )
