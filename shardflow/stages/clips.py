"""Clips by seconds, as the samplers of PyTorchVideo and eztorch place them. All times are fractions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from random import Random
from typing import Literal, get_args

import numpy as np

from shardflow.errors import BadDataError
from shardflow.sample import FRAME_TIMES, Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Rows, Stage, require
from shardflow.stages.views import Views, join_views, split_views
from shardflow.stages.window import SLACK, Window, duration_of, exact

Sampler = Literal["random", "constant", "coverage", "half_overlap", "uniform"]

_FITS = 1e-6  # seconds by which a uniform clip may overhang


class Clips(Window):
    """One item for each clip of `seconds`, with its `clip_index` and the video's `num_frames`.

    random        `count` clips that start anywhere; one of `speeds`, and 1 ± `jitter`, scale their length
    constant      `count` clips, from the start to the end
    coverage      likewise, as few as cover the video
    half_overlap  a clip every half length, within the whole lengths that fit
    uniform       a clip every `step` while it fits; `backpad` adds one that ends with the video

    A clip ends with the video at the latest, and is not padded.
    """

    def __init__(
        self,
        seconds: float,
        sampler: Sampler = "random",
        *,
        count: int | None = None,
        step: float | None = None,
        backpad: bool = False,
        speeds: Sequence[float] = (1,),
        jitter: float = 0,
    ) -> None:
        require(sampler in get_args(Sampler), f"sampler={sampler!r}; use {', '.join(get_args(Sampler))}.")
        counted = sampler in ("random", "constant")
        require(counted or count is None, f"the {sampler} sampler sets the number of clips itself.")
        require(
            sampler == "uniform" or not (step or backpad), "step and backpad are for the uniform sampler."
        )
        require(
            sampler == "random" or (not jitter and list(speeds) == [1]),
            "speeds and jitter are for the random sampler.",
        )
        require(
            speeds and min(speeds) > 0 and 0 <= jitter < 1,
            "give speeds above 0, and a jitter from 0 to below 1.",
        )
        count = 1 if counted and count is None else count
        super().__init__(seconds=seconds, step=step, count=count, short="keep")
        self.sampler, self.backpad, self.jitter = sampler, backpad, jitter
        self.speeds, self.draws = [exact(speed) for speed in speeds], sampler == "random"

    def __repr__(self) -> str:
        options = {"count": self.count, "step": self.step, "backpad": self.backpad, "jitter": self.jitter}
        given = [f"{name}={value}" for name, value in options.items() if value]
        given += [f"speeds=({', '.join(map(str, self.speeds))})"] * (self.speeds != [1])
        return f"Clips({', '.join([f'{self.seconds}', repr(self.sampler), *given])})"

    def windows_in(self, extent: np.ndarray) -> np.ndarray:
        if self.sampler == "coverage":
            counts = np.ceil((extent - SLACK) / self.length)
        elif self.sampler == "half_overlap":
            counts = 2 * ((extent + SLACK) // self.length) - 1
        elif self.backpad:
            counts = np.ceil((extent - self.length - _FITS) / self.stride) + 1
        else:
            counts = super().windows_in(extent + _FITS)
        return np.maximum(counts, 1).astype(np.int64)

    def bounds(self, number: int, extent: Fraction, rng: Random) -> tuple[Fraction, Fraction]:
        length = self._length
        if self.sampler == "random":
            length *= rng.choice(self.speeds) * Fraction(rng.uniform(1 - self.jitter, 1 + self.jitter))
        spare = max(extent - length, Fraction(0))
        if self.sampler == "random":
            start = spare * Fraction(rng.random())
        elif self.sampler == "half_overlap":
            start = number * length / 2
        elif self.sampler == "uniform":
            start, _ = super().bounds(number, extent, rng)
            start = min(start, spare) if self.backpad else start
        else:
            start = spare * number / max((self.count or math.ceil(extent / length)) - 1, 1)
        return start, start + length

    def cut(self, item: Item, number: int, rng: Random) -> Item:
        item["clip_index"], item["num_frames"] = number, edits.frame_count(item)
        return _keep(item, *self.bounds(number, exact(duration_of(item)), rng))


class ClipViews(Views):
    """All of a video's clips as the views of one item, each with its own draws of the stages."""

    def __init__(self, clips: Clips, *stages: Stage) -> None:
        require(
            clips.count,
            f"views need a fixed number of clips, which {clips!r} does not give; use random or constant.",
        )
        super().__init__(clips.count or 0, *stages)
        self.clips = clips

    def parts(self) -> Sequence[Stage]:
        repeat, *rest = super().parts()
        return [repeat, CutViews(self.clips, self.count), *rest]

    def __repr__(self) -> str:
        return f"ClipViews({', '.join(map(repr, [self.clips, *self.stages]))})"


@dataclass
class CutViews(Edit):
    clips: Clips
    count: int
    selects = True

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        return self.clips.columns(available)

    def plan(self, rows: Rows) -> None:
        self.clips.plan(apart := replace(rows))  # as views, the clips add no items
        rows.frames = apart.frames

    def apply(self, item: Item, rng: Random) -> Item:
        views = split_views(item, self.count)
        return join_views(item, [self.clips.cut(view, number, rng) for number, view in enumerate(views)])


@dataclass
class Between(Edit):
    """Keep the frames from `start` up to `end`, in seconds. The end may lie past that of the video."""

    start: float
    end: float
    draws = False
    selects = True

    def __post_init__(self) -> None:
        require(0 <= self.start < self.end, f"a clip cannot run from {self.start} to {self.end} seconds.")

    def apply(self, item: Item, rng: Random) -> Item:
        return _keep(item, exact(self.start), exact(min(self.end, duration_of(item))))


def _keep(item: Item, start: Fraction, end: Fraction) -> Item:
    """Frames ceil(fps * start) up to ceil(fps * end). With uneven times, those shown in between."""
    duration, total = exact(duration_of(item)), edits.frame_count(item)
    times, end = item[FRAME_TIMES] - item[FRAME_TIMES][0], min(end, duration)
    if start >= duration or np.abs(times - np.arange(total) * float(duration / total)).max() < SLACK:
        first, stop = math.ceil(start * total / duration), math.ceil(end * total / duration)
    else:
        first, stop = Window.frames_between(times, start, end)
    if first >= stop:
        raise BadDataError(
            f"the clip from {float(start):g} seconds holds no frame; "
            f"the video has {total} in {float(duration):g} seconds"
        )
    edits.take(item, "time", np.arange(first, stop))
    return item
