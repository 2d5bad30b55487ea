from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from shardflow.sample import FRAME_INDICES, NOTES, Item, Size
from shardflow.stages.fields import edits
from shardflow.stages.resize import Resize
from shardflow.stages.stage import Edit, Rows, as_size, require, require_counts


class Shape(NamedTuple):
    size: Size | None
    frames: int | None  # 0 for a still


@dataclass
class Bucket(Edit):
    """Batch items of like shape together, so that every rank has the same shape at each step.

    An item is scaled and centre-cropped to the one of `sizes` (height, width) nearest its source's aspect
    ratio. It keeps its first frames, as many as the largest of `frames` that it can fill; a video shorter
    than all of them repeats its last frame. Stills get buckets of their own.
    """

    sizes: Sequence[Size] | None = None
    _: KW_ONLY
    frames: Sequence[int] | None = None
    draws = False
    selects = shapes_epoch = True

    def __post_init__(self) -> None:
        require(self.sizes or self.frames, "Bucket needs sizes, frames or both.")
        for count in self.frames or ():
            require_counts("Bucket", frames=count)
        self._sizes = [as_size("Bucket", size) for size in self.sizes or ()]
        self._lengths = [0, *sorted(set(self.frames))] if self.frames else []
        sizes: Sequence[Size | None] = self._sizes or (None,)
        lengths: Sequence[int | None] = self._lengths or (None,)
        self.shapes = [Shape(size, length) for size in sizes for length in lengths]

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        return ["height", "width", "num_frames"]

    def plan(self, rows: Rows) -> None:
        frames = rows.numbers("num_frames")
        frames = frames if rows.frames is None else np.where(frames > 0, rows.frames, 0)
        rows.bucket = self._assign(rows.numbers("height"), rows.numbers("width"), frames)

    def apply(self, item: Item, rng: Random) -> Item:
        total = edits.frame_count(item) if FRAME_INDICES in item else 0
        if (shape := item[NOTES].get("bucket")) is None:
            height, width = edits.picture_size(item) or (1, 1)
            shape = self.shapes[self._assign(np.array([height]), np.array([width]), np.array([total]))[0]]
        if shape.frames:
            edits.take(item, "time", np.minimum(np.arange(shape.frames), total - 1))
        return Resize(*shape.size, crop=True).apply(item, rng) if shape.size else item

    def _assign(self, heights: np.ndarray, widths: np.ndarray, frames: np.ndarray) -> np.ndarray:
        size: np.ndarray = np.zeros(len(frames), np.int64)
        if self._sizes:
            aspects = np.log([width / height for height, width in self._sizes])
            order = np.argsort(aspects, kind="stable")
            borders = np.exp((aspects[order][1:] + aspects[order][:-1]) / 2)
            size = order[np.searchsorted(borders, widths / np.maximum(heights, 1))]
        if not self._lengths:
            return size
        length = np.maximum(np.searchsorted(self._lengths, frames, side="right") - 1, frames > 0)
        return size * len(self._lengths) + length
