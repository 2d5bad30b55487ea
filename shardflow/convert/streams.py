"""Footage and the maps that go with it, frame for frame: read from any of their forms, and checked."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from shardflow.codecs import arrays, picture, video
from shardflow.codecs.registry import format_of, guarded, inflate
from shardflow.codecs.rgb_image import rgb_image
from shardflow.convert.optimize.stills import compressed
from shardflow.errors import BadDataError
from shardflow.sample import Size
from shardflow.shards.columns import array_size
from shardflow.shards.record import probe
from shardflow.shards.writer import Content, Encoded, bytes_of, extension_of, unreadable

EXTENSIONS = video.EXTENSIONS | picture.EXTENSIONS | {"npy", "npz"}

Members = Content | list[Content]  # one for the whole stream, or one for each frame

_HALF = 127


class Source(NamedTuple):
    """A video, an array or a picture; or one file for each frame."""

    files: list[Path]
    array: str = ""  # its name, in an npz


class Stream(NamedTuple):
    members: Members
    frames: int
    size: Size


def open_stream(source: Source) -> Stream:
    """Files are kept as they are. Only archives and animations are split into frames, without loss."""
    path = source.files[0]
    try:
        extension = format_of(path.name).extension
        if extension not in EXTENSIONS:
            raise BadDataError("it is not a video, a picture, an npy or an npz")
        members: Members = list(source.files)
        if extension == "npz":
            members = [compressed(frame) for frame in _archived(path, source.array)]
        elif len(source.files) == 1:
            members = _animation(path) if extension in picture.EXTENSIONS else path
        return _measured(members)
    except (OSError, BadDataError) as error:
        raise unreadable(path if len(source.files) == 1 else path.parent, "", error) from None


def open_still(source: Source) -> Content:
    """A picture, an array, or the first frame of a video."""
    path = source.files[0]
    extension = format_of(path.name).extension
    try:
        if extension in picture.EXTENSIONS or extension == "npy":
            _measured([path])
            return path
        if extension == "npz":
            return compressed(_archived(path, source.array))
        data = memoryview(bytes_of(path))
        return _png(rgb_image(next(video.all_frames(data, video.probe(data)))))
    except (OSError, BadDataError) as error:
        raise unreadable(path, "", error) from None


def check_aligned(streams: Mapping[str, Stream]) -> None:
    """All must have the first one's length and size."""
    (main, first), *others = streams.items()
    for name, stream in others:
        if stream[1:] != first[1:]:
            own, wanted = (f"{s.frames} frames of {s.size[1]}x{s.size[0]}" for s in (stream, first))
            raise BadDataError(f"{name} has {own}, but {main} has {wanted}")


def as_mask(members: Members, *, binary: bool) -> Members:
    """A mask whose foreground is above 127. A `binary` one is arrays of 0 and 255, which decode fastest.

    In a mask of ids, of 0 and 1, or of booleans, the foreground is whatever is not 0.
    """
    indexed = isinstance(members, list) and _has_palette(members[0])
    levels = not indexed and any(
        (frame.dtype == np.uint8 or frame.dtype.kind == "f") and frame.max() > _HALF
        for frame in _values(members)
    )
    if levels and not binary:
        return members
    masks = (frame > (_HALF if levels else 0.5) for frame in _values(members))
    return [compressed(np.where(mask.any(axis=0), np.uint8(255), np.uint8(0))) for mask in masks]


def _measured(members: Members) -> Stream:
    shapes = []
    for content in members if isinstance(members, list) else [members]:
        found = probe(extension_of(content), bytes_of(content), strict=True)
        if format_of(found.suffix).extension in video.EXTENSIONS:
            shapes.append((video.VideoTable.unpack(found.details).num_frames, found.height, found.width))
        elif found.details is None:
            shapes.append((1, found.height, found.width))
        elif isinstance(members, list):
            shapes.append((1, *array_size(found.details)))
        else:
            size = array_size(found.details[1:])
            shapes.append((found.details[0], *size))
    if not shapes or not all(shapes[0]):
        raise BadDataError("it has no frames")
    for number, shape in enumerate(shapes if isinstance(members, list) else ()):
        if shape != (1, *shapes[0][1:]):
            raise BadDataError(f"file {number + 1} is not one frame of {shapes[0][2]}x{shapes[0][1]}")
    return Stream(members, len(shapes) * shapes[0][0], shapes[0][1:])


def _archived(path: Path, name: str) -> np.ndarray:
    with guarded(np.load, path) as archive:
        names = [name] if name else archive.files
        if len(names) != 1 or names[0] not in archive.files:
            raise BadDataError(f"name one of its arrays ({', '.join(archive.files)}), as in {path.name}:NAME")
        array = guarded(archive.__getitem__, names[0])
    array_size(array.shape)
    return array


def _animation(path: Path) -> list[Content]:
    picture.probe(path.read_bytes())
    with Image.open(path) as image:
        if image.format not in ("GIF", "WEBP", "PNG") or not getattr(image, "is_animated", False):
            return [path]
        return guarded(list, map(_png, ImageSequence.Iterator(image)))


def _has_palette(content: Content) -> bool:
    is_picture = extension_of(content).lower() in picture.EXTENSIONS
    return is_picture and Image.open(io.BytesIO(bytes_of(content))).mode == "P"


def _png(image: Image.Image) -> Encoded:
    file = io.BytesIO()
    image.convert("RGBA").convert("RGB").save(file, "PNG")
    return Encoded("png", file.getvalue())


def _values(members: Members) -> Iterator[np.ndarray]:
    """Each frame as [C, H, W]."""
    for content in members if isinstance(members, list) else [members]:
        extension, compression = format_of(extension_of(content))
        data = memoryview(inflate(bytes_of(content), compression))
        if extension in video.EXTENSIONS:
            yield from video.all_frames(data, video.probe(data))
            continue
        array = arrays.decode(data) if extension == "npy" else picture.decode_values(data)
        for frame in [array] if isinstance(members, list) else array:
            channels_last = frame.ndim == 2 or array_size(frame.shape) != frame.shape[1:]
            yield np.atleast_3d(frame).transpose(2, 0, 1) if channels_last else frame
