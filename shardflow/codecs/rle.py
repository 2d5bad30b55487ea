"""Objects' masks as COCO run lengths. They stay that way until one is asked for its pixels.

A member is a JSON list with an RLE or null for each object. For footage it is a list of those, and each
frame has a line of its own, so that a clip's frames are parsed without the rest.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pycocotools import mask as coco

from shardflow.codecs.pool import pooled
from shardflow.errors import BadDataError
from shardflow.sample import Size

EXTENSION = "rle"
_CHARACTERS = bytes(range(48, 112))
_MOST_CHARACTERS = 7  # of one run length, at five bits each


@dataclass(frozen=True, slots=True, eq=False)
class Mask:
    """One object's mask in one picture. Crops, flips and resizes are noted, and `decode` does them all."""

    counts: str
    stored_size: Size
    size: Size  # as the stages have left it
    origins: tuple[np.ndarray, np.ndarray] | None = None  # each row's and column's stored one; -1 for none
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()  # further changes, which need the pixels

    @classmethod
    def of(cls, rle: dict[str, Any]) -> Self:
        counts, (height, width) = rle["counts"], rle["size"]
        return cls(counts if isinstance(counts, str) else counts.decode(), (height, width), (height, width))

    def __repr__(self) -> str:
        return f"Mask({self.size[1]}x{self.size[0]})"

    @property
    def stored_area(self) -> int:
        return int(coco.area({"size": self.stored_size, "counts": self.counts}))

    def resampled(self, rows: np.ndarray, columns: np.ndarray) -> Self:
        """The mask made of these rows and columns of this one. -1 gives an empty row or column."""
        size = len(rows), len(columns)
        if self.steps:
            return self.then(_Gather(rows, columns), size)
        if self.origins:
            rows, columns = np.append(self.origins[0], -1)[rows], np.append(self.origins[1], -1)[columns]
        return replace(self, size=size, origins=(rows, columns))

    def then(self, step: Callable[[np.ndarray], np.ndarray], size: Size) -> Self:
        return replace(self, size=size, steps=(*self.steps, step))

    def decode(self) -> np.ndarray:
        """uint8 [H, W], holding 0 and 1. Only the pixels within the object's box are computed."""
        rows, columns = self.origins or map(np.arange, self.stored_size)
        pixels = pooled((len(rows), len(columns)), np.uint8)
        pixels.fill(0)
        patch, top, left = _patch(self.counts, self.stored_size)
        (y,) = ((rows >= top) & (rows < top + patch.shape[1])).nonzero()
        (x,) = ((columns >= left) & (columns < left + len(patch))).nonzero()
        if y.size and x.size:  # both are unbroken ranges, since rows and columns keep or reverse their order
            wide = np.ascontiguousarray(patch[columns[x] - left].T)
            pixels[y[0] : y[-1] + 1, x[0] : x[-1] + 1] = wide.take(rows[y] - top, 0)
        for step in self.steps:
            pixels = step(pixels)
        return pixels

    def rle(self) -> dict[str, Any]:
        """Compressed RLE, as pycocotools takes it."""
        moved = self.origins or self.steps
        return (
            self.from_pixels(self.decode()).rle() if moved else {"size": [*self.size], "counts": self.counts}
        )

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        return cls.of(coco.encode(np.asfortranarray(pixels, np.uint8)))

    def box(self) -> list[float]:
        """x, y, width and height. All are 0 if the mask is empty."""
        return coco.toBbox(self.rle()).tolist()


@dataclass
class _Gather:
    rows: np.ndarray
    columns: np.ndarray

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.pad(pixels, (0, 1))[self.rows].take(self.columns, axis=1)


def run_lengths(counts: str, size: Size) -> np.ndarray:
    """Of 0s and 1s in turn, down each column. pycocotools keeps these to itself, and trusts them."""
    text = counts.encode()
    if text.translate(None, _CHARACTERS) or not text or text[-1] >= _CHARACTERS[32]:
        raise BadDataError("a mask's counts are not compressed COCO RLE")
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - _CHARACTERS[0]
    # A number is five bits to a character, lowest first. 32 says that more follow, and a final 16 is a sign.
    ends = (codes < 32).nonzero()[0] + 1
    starts = np.concatenate([[0], ends[:-1]])
    widths = ends - starts
    places = np.arange(len(codes)) - starts.repeat(widths)
    runs = np.add.reduceat((codes & 31) << 5 * places, starts) - ((codes[ends - 1] >> 4) << 5 * widths)
    for first in (1, 2):  # from the fourth on, a number is the difference from the last run of its colour
        np.add.accumulate(runs[first::2], out=runs[first::2])
    if widths.max() > _MOST_CHARACTERS or runs.min() < 0 or runs.sum() != size[0] * size[1]:
        raise BadDataError(f"a mask's runs do not add up to its size of {size[1]}x{size[0]}")
    return runs


def _patch(counts: str, size: Size) -> tuple[np.ndarray, int, int]:
    """The pixels within the object's box, as [columns, rows], and that box's top and left."""
    runs, height = run_lengths(counts, size), size[0]
    if len(runs) == 1:
        return np.empty((0, 0), np.uint8), 0, 0
    left, runs[0] = divmod(runs.item(0), height)
    if len(runs) % 2:
        runs[-1] %= height
    _, top, _, rows = map(int, coco.toBbox({"size": size, "counts": counts}).tolist())
    columns = (np.arange(len(runs)) & 1).astype(np.uint8).repeat(runs).reshape(-1, height)
    return columns[:, top : top + rows], top, left


def from_segmentation(segmentation: Any, size: Size) -> Mask | None:
    """Check COCO's polygons, or RLE in either form, for a picture of this size. None if there is nothing."""
    if not segmentation:
        return None
    try:
        if isinstance(segmentation, list):
            return _from_polygons(segmentation, size)
        counts, (height, width) = segmentation["counts"], map(int, segmentation.get("size", size))
        if (height, width) != size:
            raise BadDataError(f"a mask is {width}x{height}, but its picture is {size[1]}x{size[0]}")
        if isinstance(counts, list):
            counts = [*map(int, counts)]
            if min(counts, default=0) < 0 or sum(counts) != height * width:
                raise BadDataError(f"a mask's runs do not add up to its size of {width}x{height}")
            return Mask.of(coco.frPyObjects({"counts": counts, "size": size}, *size))
        run_lengths(counts, size)
        return Mask(counts, size, size)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadDataError("a segmentation is neither a list of polygons nor RLE") from None


def _from_polygons(polygons: list[Any], size: Size) -> Mask | None:
    outlines = [
        np.array(p, float).ravel() for p in (polygons if isinstance(polygons[0], list) else [polygons])
    ]
    # pycocotools allocates by an outline's length, and takes one of two corners for a box.
    if any(len(outline) % 2 or not (np.abs(outline) <= 16 * max(size)).all() for outline in outlines):
        raise BadDataError("a polygon has an odd number of coordinates, or lies far outside its picture")
    areas = [outline.tolist() for outline in outlines if len(outline) >= 6]
    return Mask.of(coco.merge(coco.frPyObjects(areas, *size))) if areas else None


def encode(masks: Sequence[Any]) -> bytes:
    """A mask or None for each object, or a list of those for each frame."""
    compact = json.JSONEncoder(separators=(",", ":"), default=Mask.rle).encode
    if masks and isinstance(masks[0], list):
        return ("[\n" + ",\n".join(map(compact, masks)) + "\n]").encode()
    return compact(masks).encode()


def decode(data: bytes) -> list[Any]:
    return json.loads(data, object_hook=Mask.of)


def pick(data: bytes, frames: Sequence[int]) -> tuple[list[Any], int]:
    """These frames' masks, and how many frames there are."""
    lines = data.split(b"\n")[1:-1]
    return [decode(lines[frame].rstrip(b",")) for frame in frames], len(lines)


def each_mask(masks: Any, change: Callable[[Mask], Any]) -> Any:
    """The same nested lists, with every mask changed."""
    return [each_mask(entry, change) for entry in masks] if type(masks) is list else masks and change(masks)
