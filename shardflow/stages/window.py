from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from random import Random
from typing import Literal

import numpy as np

from shardflow.errors import BadDataError, UsageError
from shardflow.sample import FRAME_TIMES, NOTES, Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Rows, require, require_counts

# Times this close are the same time. It is far below any time base, and far above a float's error,
# so that 25 * 0.28 is frame 7.
SLACK = 1e-8


def exact(number: float | Fraction) -> Fraction:
    """The fraction that a float stands for: 0.28 is 7/25, and 29.97002997 is 30000/1001."""
    return number if isinstance(number, Fraction) else Fraction(float(number)).limit_denominator(1_000_000)


def duration_of(item: Item) -> float:
    edits.frame_count(item)  # a still is told that it has no frames
    if "duration" not in item[NOTES]:
        raise UsageError(
            "these frames have no rate, so no seconds; convert with --fps or pass fps= to the source."
        )
    return item[NOTES]["duration"]


@dataclass
class Window(Edit):
    """One item for each window of a video, `frames` or `seconds` long.

    Windows start every `step` (by default, their length) for as long as they fit. With `count` there are
    that many, spread from start to end; a single one is centred. A video shorter than the window is
    padded with its last frame, kept as it is, or dropped, as `short` says.
    """

    frames: int | None = None
    _: KW_ONLY
    seconds: float | None = None
    step: float | None = None
    count: int | None = None
    short: Literal["pad", "keep", "drop"] = "pad"
    draws = False
    selects = shapes_epoch = multiplies = True

    def __post_init__(self) -> None:
        require((self.frames is None) != (self.seconds is None), "Window needs either frames or seconds.")
        require(self.step is None or self.count is None, "Window takes a step or a count, not both.")
        require(self.short in ("pad", "keep", "drop"), f"short={self.short!r}; use 'pad', 'keep' or 'drop'.")
        require_counts("Window", frames=self.frames, count=self.count)
        self.length = float(self.frames or self.seconds or 0)
        self.stride = self.length if self.step is None else float(self.step)
        require(self.length > 0 and self.stride > 0, f"{self.label} needs a length and a step above 0.")
        require(self.seconds or self.stride.is_integer(), f"step={self.step} is not a number of frames.")
        self._length = exact(self.frames or self.seconds or 0)
        self._stride = self._length if self.step is None else exact(self.step)

    def windows_in(self, extent: np.ndarray) -> np.ndarray:
        """For videos of these lengths, in the window's unit."""
        spare = extent - self.length + SLACK
        counts = np.full(len(extent), self.count) if self.count else np.maximum(spare, 0) // self.stride + 1
        return counts.astype(np.int64) * (spare >= 0 if self.short == "drop" else 1)

    def bounds(self, number: int, extent: Fraction, rng: Random) -> tuple[Fraction, Fraction]:
        """Where a window starts and ends, in its unit."""
        spare = max(extent - self._length, Fraction(0))
        if self.count is None:
            start = number * self._stride
        else:
            start = spare * number / (self.count - 1) if self.count > 1 else spare / 2
        return start, start + self._length

    @staticmethod
    def frames_between(times: np.ndarray, start: Fraction, end: Fraction) -> tuple[int, int]:
        """From the frame that is shown at `start` to the last that appears before `end`."""
        first = max(int(np.searchsorted(times, float(start) + SLACK)) - 1, 0)
        return first, max(int(np.searchsorted(times, float(end) - SLACK)), first + 1)

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        return ["num_frames"] if self.frames else ["num_frames", "duration", "fps"]

    def plan(self, rows: Rows) -> None:
        frames = rows.numbers("num_frames")
        extent = frames if self.frames else rows.numbers("duration")
        # A sample without a length keeps one item, which raises when it is reached and so is not lost unseen.
        rows.items = rows.items * np.where(extent > 0, self.windows_in(extent), 1)
        length = self.frames or np.ceil(self.length * rows.numbers("fps") - SLACK).astype(np.int64)
        rows.frames = length if self.short == "pad" else np.minimum(frames, length)

    def expand(self, item: Item) -> Iterable[Item]:
        windows = int(self.windows_in(np.array([self._extent(item)]))[0])
        return (item | {NOTES: item[NOTES] | {"window": (number, windows)}} for number in range(windows))

    def apply(self, item: Item, rng: Random) -> Item:
        total, extent = edits.frame_count(item), self._extent(item)
        number, planned = item[NOTES]["window"]
        if planned != self.windows_in(np.array([extent]))[0]:
            raise BadDataError(
                f"its {total} frames are not those that the index counted, which are of the sample's "
                "first video or else its longest series of numbered pictures"
            )
        return self.cut(item, number, rng)

    def cut(self, item: Item, number: int, rng: Random) -> Item:
        """Keep the frames of this window."""
        total, extent = edits.frame_count(item), self._extent(item)
        start, end = self.bounds(number, exact(extent), rng)
        if self.frames:
            first, stop = int(start), int(start) + self.frames
        else:
            first, stop = self.frames_between(item[FRAME_TIMES] - item[FRAME_TIMES][0], start, end)
            if end > extent + SLACK:
                stop = max(stop, first + int(np.ceil((end - start) * total / extent - SLACK)))
        positions = np.arange(first, stop if self.short == "pad" else min(stop, total))
        edits.take(item, "time", np.minimum(positions, total - 1))
        return item

    def _extent(self, item: Item) -> float:
        return edits.frame_count(item) if self.frames else duration_of(item)
