"""Looks through a finished item of any structure for its text, its arrays and its pictures."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardflow.codecs.rle import Mask
from shardflow.inspecting.layers import Layer, as_planes, shown_positions
from shardflow.sample import KEY, PADDING, Field, Kind
from shardflow.wording import count, number

_MAX_DEPTH = 6
_MAX_LEAVES = 50_000
_SHOWN_VALUES = 12
_MIN_SIDE = 8  # below this, an array with three channels is more likely a stack of matrices

Leaves = dict[str, list[Any]]  # by path; the entries of a list share one, as in `images[].size`


class _RunLengths:
    """Stands for a COCO mask, whose counts are no caption."""

    def __repr__(self) -> str:
        return "RLE"


def leaves_of(item: Any) -> Leaves:
    leaves: Leaves = defaultdict(list)
    for path, leaf in islice(_walk(item, "", _MAX_DEPTH), _MAX_LEAVES):
        if leaf is not None and not path.endswith((KEY, PADDING)):
            leaves[path.removeprefix("[].") or "item"].append(leaf)
    return leaves


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and value.keys() == {"size", "counts"}:
        value = _RunLengths()
    elif is_dataclass(value) and not isinstance(value, Mask):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif isinstance(value, tuple) and (not path or hasattr(value, "_fields")):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if depth and isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _walk(entry, f"{path}.{name}" if path else str(name), depth - 1)
    elif depth and isinstance(value, list):
        for entry in value:
            yield from _walk(entry, f"{path}[]", depth - 1)
    else:
        yield path, value


def is_array(values: list[Any]) -> bool:
    return isinstance(values[0], torch.Tensor | np.ndarray | Image.Image)


def is_text(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def summary_of(values: list[Any]) -> str:
    """Text and numbers as they are; anything large by its type and shape."""
    texts = [*map(_summary, values)]
    if len(values) == 1 and _frames(values[0]) and "float" in texts[0]:
        return f"{texts[0]} from {number(float(values[0].min()))} to {number(float(values[0].max()))}"
    distinct = [*dict.fromkeys(texts)]
    if len(distinct) == 1:
        return distinct[0] if len(values) == 1 or is_text(values) else f"{distinct[0]} (x{len(values):,})"
    shown = distinct if is_text(values) or len(values) > _SHOWN_VALUES else texts
    more = f", ... ({len(values):,} in all)" if len(shown) > _SHOWN_VALUES else ""
    return (" | " if is_text(values) else ", ").join(shown[:_SHOWN_VALUES]) + more


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim == 0:
            return _summary(value.item())
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, Image.Image):
        return f"PIL {value.mode} {value.width}x{value.height}"
    if isinstance(value, bytes | memoryview):
        return count(len(value), "byte")
    if isinstance(value, float):
        return number(value)
    plain = isinstance(value, str | int | np.generic | Mask | _RunLengths) or (
        isinstance(value, tuple) and all(isinstance(entry, int | float) for entry in value)
    )
    return str(value) if plain else type(value).__name__


def pictures_among(leaves: Leaves, most: int, known: Collection[str]) -> Iterator[Layer]:
    """Apart from the `known` fields, whatever looks like colour pictures: PIL images, and arrays of RGB."""
    for path, values in leaves.items():
        clips = [] if path.rstrip("[]") in known else [*filter(None, map(_frames, values))]
        if clips and all(len(clip) == 1 for clip in clips):
            clips = [[clip[0] for clip in clips]]  # a list of frames
        for frames in clips:
            entries = [as_planes(frames[at]) for at in shown_positions(len(frames), most)]
            yield Layer(path.rstrip("[]"), Field(Kind.PICTURE), entries, [""] * len(entries), len(frames))


def _frames(value: Any) -> list[Any]:
    if isinstance(value, Image.Image):
        return [value] if value.mode == "RGB" else []
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim < 3 or "bool" in str(value.dtype):
        return []
    if value.shape[-1] == 3 and min(value.shape[-3:-1]) >= _MIN_SIDE:
        value = value.swapaxes(-1, -2).swapaxes(-2, -3)
    elif value.ndim > 3 and value.shape[-4] == 3 and value.shape[-3] not in (1, 3):
        value = value.swapaxes(-4, -3)  # [C, T, H, W]
    if value.shape[-3] != 3 or min(value.shape[-2:]) < _MIN_SIDE:
        return []
    return [value[at] for at in np.ndindex(*value.shape[:-3])]
