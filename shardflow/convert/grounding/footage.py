"""A sample's frames, as files or inside a video, and the way from annotated pixels to upright ones."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardflow.codecs import picture, video
from shardflow.codecs.rle import Mask
from shardflow.errors import BadDataError
from shardflow.sample import Size
from shardflow.shards.writer import Content, Encoded, bytes_of, unreadable

Frame = tuple[str, int | None]  # a file, and the frame's number if that is a video

_IN_VIDEO = re.compile(r"(.+\.(\w+))@([0-9]+)")
_PNG_BYTES = 1 << 20


class Turn(NamedTuple):
    """From the pixels that annotations are given in, to those of the upright picture."""

    size: Size  # before the turn
    orientation: int = 1  # as EXIF numbers them

    @property
    def upright_size(self) -> Size:
        return self.size[::-1] if self._steps[0] else self.size

    @property
    def _steps(self) -> tuple[bool, bool, bool]:
        """Whether to transpose, and then to mirror x and y."""
        turn = self.orientation
        return turn in (5, 6, 7, 8), turn in (2, 3, 6, 7), turn in (3, 4, 7, 8)

    def points(self, points: np.ndarray) -> np.ndarray:
        """[..., 2], which are also clamped to the picture."""
        transpose, *mirror = self._steps
        extent = np.array(self.upright_size[::-1], points.dtype)
        points = (points[..., ::-1] if transpose else points).clip(0, extent)
        return np.where(mirror, extent - points, points)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """From x, y, width and height, to corners."""
        first, second = self.points(boxes[..., :2]), self.points(boxes[..., :2] + boxes[..., 2:])
        return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)

    def mask(self, mask: Mask) -> Mask:
        transpose, mirror_x, mirror_y = self._steps
        if not (transpose or mirror_x or mirror_y):
            return mask
        pixels = mask.decode().T if transpose else mask.decode()
        return Mask.from_pixels(pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


class Footage(NamedTuple):
    content: Path | list[Content]  # a video, or a picture for each frame
    size: Size  # upright
    orientation: int
    frames: int
    listed: list[int]  # which of those frames the annotation file names, in its order

    def turn(self, declared: Size | None, annotated: str | None) -> Turn:
        """Annotations are on the pixels as stored, as SAM 3 takes them, unless their size says otherwise."""
        stored = Turn(self.size, self.orientation).upright_size
        upright = annotated == "upright" if annotated else declared == self.size != stored
        turn = Turn(self.size) if upright else Turn(stored, self.orientation)
        if declared and declared != turn.size:
            raise BadDataError(
                f"it is annotated at {_shown(declared)}, but its picture is {_shown(turn.size)}"
            )
        return turn


def split_frame(name: str) -> Frame:
    """`clip.mp4@12` is ("clip.mp4", 12)."""
    match = _IN_VIDEO.fullmatch(name) if "@" in name else None
    return (match[1], int(match[3])) if match and match[2].lower() in video.EXTENSIONS else (name, None)


def open_footage(root: Path, frames: Sequence[Frame], *, still: bool) -> Footage:
    """A video that holds all the frames is kept as it is. Other frames inside videos become PNG."""
    numbers: dict[str, list[int]] = {}
    for name, number in frames:
        if number is not None:
            numbers.setdefault(name, []).append(number)
    tables = {name: _table(root / name, max(wanted)) for name, wanted in numbers.items()}
    first = frames[0][0]
    if _keeps_video(frames, still):
        return Footage(root / first, tables[first].size, 1, tables[first].num_frames, numbers[first])
    extracted = {name: _extract(root / name, tables[name], wanted) for name, wanted in numbers.items()}
    contents: list[Content] = [root / name if at is None else extracted[name][at] for name, at in frames]
    shapes = [_describe(content) for content in contents]
    for (name, _), shape in zip(frames, shapes, strict=True):
        if shape != shapes[0]:
            both = (
                f"{_shown(size)} with orientation {orientation}" for size, orientation in (shape, shapes[0])
            )
            raise BadDataError("{} is {}, but the first frame is {}".format(name, *both))
    return Footage(contents, *shapes[0], len(frames), list(range(len(frames))))


def stored_bytes(root: Path, frames: Sequence[Frame], *, still: bool) -> int:
    """Roughly what `open_footage` will give, without opening anything."""
    files = [frames[0][0]] if _keeps_video(frames, still) else [name for name, at in frames if at is None]
    extracted = 0 if _keeps_video(frames, still) else len(frames) - len(files)
    with suppress(OSError):  # the driver reports a missing file
        return extracted * _PNG_BYTES + sum(os.path.getsize(root / name) for name in files)
    return 0


def _keeps_video(frames: Sequence[Frame], still: bool) -> bool:
    return not still and len({at for name, at in frames if name == frames[0][0]} - {None}) == len(frames)


def _shown(size: Size) -> str:
    return f"{size[1]}x{size[0]}"


def _describe(content: Content) -> tuple[Size, int]:
    try:
        return picture.describe(bytes(bytes_of(content)))
    except BadDataError as error:
        raise unreadable(content, "video", error) from None


def _table(path: Path, last: int) -> video.VideoTable:
    table = _probe(path, path.stat().st_mtime_ns)
    if last >= table.num_frames:
        raise BadDataError(f"{path} has {table.num_frames} frames, numbered from 0, and so no frame {last}")
    return table


@lru_cache(maxsize=1)  # stills from one video usually follow each other
def _probe(path: Path, changed: int) -> video.VideoTable:
    try:
        return video.probe(bytes_of(path))
    except BadDataError as error:
        raise unreadable(path, "video", error) from None


def _extract(path: Path, table: video.VideoTable, wanted: list[int]) -> dict[int, Encoded]:
    data, numbers, pictures = memoryview(bytes_of(path)), np.unique(wanted), {}
    chunks = [data[start:stop] for start, stop in table.ranges(numbers) or [(0, len(data))]]
    for number, pixels in video.decode(table, numbers, chunks, None):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG", compress_level=3)
        pictures[number] = Encoded("png", file.getvalue())
    return pictures
