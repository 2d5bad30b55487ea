"""Sends each member of a sample to the encoder for its kind, and keeps annotations in step with pictures."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardflow.codecs import arrays, colmap, picture, rle, video
from shardflow.codecs.registry import CODECS, format_of, guarded, inflate
from shardflow.convert.optimize import stills, videos
from shardflow.convert.optimize.pixels import nearest, scaled_size
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import COORDINATES, RASTERS, Field, Kind, Kinds, Size, main_raster, parse_kinds
from shardflow.shards.columns import array_size
from shardflow.shards.writer import Content, Encoded, Sample, bytes_of, extension_of, unreadable

Place = int | str | None  # of a member in its field: a frame's number, a view's id, or neither
Recoded = Encoded | list[Encoded] | None  # None keeps the member as it is


class Recoder:
    def __init__(self, kinds: Kinds, *, optimize: bool, short_side: int | None) -> None:
        self._kinds, self._optimize, self._short_side = parse_kinds(kinds), optimize, short_side

    def __call__(self, sample: Sample) -> Sample:
        declared = {name: self._kinds[name] for name in sample.fields if name in self._kinds}
        if (main := main_raster(declared)) is None:
            return sample
        fields = dict(sample.fields)
        sizes: dict[Place, Size] = {}  # of the main picture; for a view that lacks it, of another
        for name in sorted(declared, key=lambda name: (name != main, declared[name].kind not in RASTERS)):
            field, recoded = declared[name], {}
            for place, content in _members(fields[name]).items():
                if field.kind in RASTERS:
                    size, recoded[place] = self._raster(content, field, place, is_main=name == main)
                    if size and (name == main or isinstance(place, str)):
                        sizes.setdefault(place, size)
                    elif size and sizes and not field.free:
                        _check_size(name, size, _size_at(sizes, place))
                elif field.kind in COORDINATES and sizes:
                    recoded[place] = self._coordinates(content, field, sizes, place)
                elif field.kind == Kind.MASKS and self._short_side:
                    recoded[place] = self._masks(content)
                elif field.kind == Kind.COLMAP and self._scales(sizes):
                    recoded[place] = self._colmap(content)
            fields[name] = _with_members(fields[name], recoded)
        return replace(sample, fields=fields)

    def _raster(
        self, content: Content, field: Field, place: Place, *, is_main: bool
    ) -> tuple[Size | None, Recoded]:
        """The member's size before scaling, and what replaces it."""
        smooth = field.kind == Kind.PICTURE
        with _inflated(content) as (extension, data):
            if extension in video.EXTENSIONS and field.kind != Kind.DEPTH:
                table = video.probe(data)
                if not (new := self._new_size(table.size)):
                    return table.size, None
                if smooth:
                    return table.size, videos.recode_footage(data, table, new)
                return table.size, videos.recode_maps(data, table, new, as_video=is_main or place is not None)
            if extension in picture.EXTENSIONS:
                size = picture.probe(whole := bytes(data))
                if smooth:
                    new = self._new_size(size)
                    return size, new and stills.recode_picture(whole, size, new)
                array, per_frame = picture.decode_values(whole, rgb=field.rgb), False
            elif extension == "npy":
                array, per_frame = guarded(arrays.decode, bytes(data)), field.axis == "time" and place is None
            else:
                return None, None
        # Even maps that keep their size become arrays, since all frames of a field must have one format.
        size = array_size(array.shape[per_frame:])
        new = scaled_size(size, self._short_side)
        return size, stills.compressed(stills.scale_array(array, new, per_frame=per_frame, smooth=smooth))

    def _new_size(self, size: Size) -> Size | None:
        """None if there is nothing to do."""
        new = scaled_size(size, self._short_side)
        return new if self._optimize or new != size else None

    def _masks(self, content: Content) -> Recoded:
        def scaled(mask: rle.Mask) -> rle.Mask:
            new = scaled_size(mask.size, self._short_side)
            sides = zip(mask.size, new, strict=True)
            origins = (nearest(np.arange(old)[:, None], (side, 1))[:, 0] for old, side in sides)
            return mask if new == mask.size else mask.resampled(*origins)

        with _inflated(content) as (_, data):
            masks = guarded(rle.decode, bytes(data))
            return Encoded(rle.EXTENSION, rle.encode(rle.each_mask(masks, scaled)))

    def _scales(self, sizes: Mapping[Place, Size]) -> bool:
        return any(scaled_size(size, self._short_side) != size for size in sizes.values())

    def _colmap(self, content: Content) -> Recoded:
        def scale(old: Size) -> tuple[np.ndarray, Size]:
            new = scaled_size(old, self._short_side)
            return np.diag([new[1] / old[1], new[0] / old[0], 1]), new

        with _inflated(content) as (extension, data):
            return Encoded(extension, colmap.moved(bytes(data), scale, deflate=True))

    def _coordinates(
        self, content: Content, field: Field, sizes: Mapping[Place, Size], place: Place
    ) -> Recoded:
        each_frame = field.axis == "time" and place is None and len(set(sizes.values())) > 1
        old = list(sizes.values()) if each_frame else [_size_at(sizes, place)]
        factors = np.divide([scaled_size(size, self._short_side) for size in old], old)[:, ::-1]  # x, y
        if (factors == 1).all():
            return None
        with _inflated(content) as (extension, data):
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


def _size_at(sizes: Mapping[Place, Size], place: Place) -> Size:
    return sizes.get(place) or next(iter(sizes.values()))


def _check_size(name: str, size: Size, main: Size) -> None:
    """Scaling could round two sizes to one, and so hide the fault."""
    if size != main:
        raise BadDataError(
            f"field {name!r} is {size[1]}x{size[0]}, but the main picture is {main[1]}x{main[0]}"
        )


@contextmanager
def _inflated(content: Content) -> Iterator[tuple[str, memoryview]]:
    """The member's extension and bytes. An error in the block names the member."""
    extension, compression = format_of(extension_of(content))
    try:
        yield extension, memoryview(inflate(bytes_of(content), compression))
    except (OSError, BadDataError) as error:
        raise unreadable(content, f"*.{extension}", error) from None


def _members(value: Any) -> dict[Place, Content]:
    if isinstance(value, Path | Encoded):
        return {None: value}
    return dict(value if isinstance(value, Mapping) else enumerate(value))


def _with_members(value: Any, recoded: Mapping[Place, Recoded]) -> Any:
    members = {place: recoded.get(place) or content for place, content in _members(value).items()}
    if None in members:
        return members[None]
    return members if isinstance(value, Mapping) else list(members.values())
