"""Scales what is given in a picture's pixels, and refuses what looks so but cannot be scaled."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardflow.codecs import arrays, colmap, rle
from shardflow.codecs.nearest import nearest
from shardflow.codecs.registry import CODECS, guarded
from shardflow.convert.optimize.members import Place, Recoded, inflated, size_at
from shardflow.convert.optimize.pixels import scaled_size
from shardflow.errors import UsageError
from shardflow.sample import COORDINATES, Field, Kind, Size
from shardflow.shards.writer import Content, Encoded, Sample

_USUAL_NAMES = {
    *("bbox", "bboxes", "box", "boxes", "keypoints", "landmarks", "points", "polygon", "polygons"),
    *("mask", "masks", "segmentation", "segmentations", "depth", "K", "intrinsics", "camera_matrix"),
}


def refuse_undeclared(sample: Sample, declared: Mapping[str, Field]) -> None:
    plain = (name for name in sample.fields if declared.get(name, Field()).kind in (Kind.OPAQUE, Kind.VALUE))
    for name in (*plain, *_names_of_collections(sample.metadata)):
        if name in _USUAL_NAMES:
            raise UsageError(
                f"--short-side would scale the pictures of {sample.key!r} but not its {name!r}; make that a "
                "field of a kind such as boxes, rename it if it is not in pixels, or leave the option out."
            )


def _names_of_collections(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, entry in value.items():
            if entry and isinstance(entry, list | tuple | Mapping):
                yield name
                yield from _names_of_collections(entry)
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _names_of_collections(entry)


def scale(
    content: Content, field: Field, sizes: Mapping[Place, Size], place: Place, short_side: int
) -> Recoded:
    """`sizes` are those of the sample's pictures before scaling."""
    if field.kind in COORDINATES:
        return _coordinates(content, field, sizes, place, short_side)
    if field.kind == Kind.MASKS:
        return _masks(content, short_side)
    return _colmap(content, short_side) if field.kind == Kind.COLMAP else None


def _masks(content: Content, short_side: int) -> Recoded:
    def scaled(mask: rle.Mask) -> rle.Mask:
        new = scaled_size(mask.size, short_side)
        sides = zip(mask.size, new, strict=True)
        origins = (nearest(np.arange(old)[:, None], (side, 1))[:, 0] for old, side in sides)
        return mask if new == mask.size else mask.resampled(*origins)

    with inflated(content) as (_, data):
        masks = guarded(rle.decode, bytes(data))
        return Encoded(rle.EXTENSION, rle.encode(rle.each_mask(masks, scaled)))


def _colmap(content: Content, short_side: int) -> Recoded:
    def move(old: Size) -> tuple[np.ndarray, Size]:
        new = scaled_size(old, short_side)
        return np.diag([new[1] / old[1], new[0] / old[0], 1]), new

    with inflated(content) as (extension, data):
        return Encoded(extension, colmap.moved(bytes(data), move, deflate=True))


def _coordinates(
    content: Content, field: Field, sizes: Mapping[Place, Size], place: Place, short_side: int
) -> Recoded:
    each_frame = field.axis == "time" and place is None and len(set(sizes.values())) > 1
    old = list(sizes.values()) if each_frame else [size_at(sizes, place)]
    factors = np.divide([scaled_size(size, short_side) for size in old], old)[:, ::-1]  # x, y
    if (factors == 1).all():
        return None
    with inflated(content) as (extension, data):
        if extension not in ("npy", "json"):
            raise UsageError(
                f"--short-side cannot scale {field.kind} stored as {extension}; store them as npy."
            )
        values = guarded(CODECS[extension].decode, bytes(data))
        is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        values = guarded(np.array, values, values.dtype if is_float else np.float32)
        for entry, factor in zip(values if each_frame else [values], factors, strict=False):
            guarded(_scale_in_place, entry, field.kind, factor)
    return Encoded("npy", arrays.encode(values))


def _scale_in_place(values: np.ndarray, kind: Kind, factor: np.ndarray) -> None:
    if kind == Kind.INTRINSICS:
        values[..., :2, :] *= factor[:, None]
    elif values.size:
        columns = np.tile(factor, 2) if kind == Kind.BOXES else factor
        values[..., : len(columns)] *= columns
