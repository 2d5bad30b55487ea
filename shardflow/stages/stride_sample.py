from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Literal

import numpy as np

from shardflow.sample import FRAME_TIMES, Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Rows, require, require_counts
from shardflow.stages.window import SLACK


@dataclass
class StrideSample(Edit):
    """Keep `frames` frames, `stride` apart: a number, an inclusive range to draw from, "spread" or "random".

    A stride too long for the video is lowered, and a video that is still too short repeats its last frame:

        5 frames, StrideSample(3, stride=4) -> 0, 2, 4        2 frames -> 0, 1, 1

    "spread" goes evenly from the first frame to the last, and "random" takes any frames, in order. With
    `fps`, the frames are those shown at that rate. `reverse` is the chance of playing the clip backwards.
    """

    frames: int
    stride: int | tuple[int, int] | Literal["spread", "random"] = 1
    _: KW_ONLY
    fps: float | None = None
    start: Literal["random", "first", "center"] = "random"
    reverse: float = 0.0
    selects = True

    def __post_init__(self) -> None:
        stride = 1 if self.stride in ("spread", "random") else self.stride
        self._lowest, self._highest = stride if isinstance(stride, tuple | list) else (stride, stride)
        require_counts("StrideSample", frames=self.frames, stride=self._lowest)
        require(self._lowest <= self._highest, f"stride={self.stride}; give the lower end first.")
        require(
            self.fps is None or (self.fps > 0 and self.stride == 1), "give either a stride or fps above 0."
        )
        require(
            self.start in ("random", "first", "center"), f"start={self.start!r}; use random, first or center."
        )
        require(0 <= self.reverse <= 1, f"reverse={self.reverse} is a chance; give a number from 0 to 1.")

    def plan(self, rows: Rows) -> None:
        rows.frames = self.frames

    def apply(self, item: Item, rng: Random) -> Item:
        last, steps, gaps = edits.frame_count(item) - 1, np.arange(self.frames), max(self.frames - 1, 1)
        if self.stride == "spread":
            positions = steps * last // gaps
        elif self.stride == "random":
            rounds, rest = divmod(self.frames, last + 1)  # no frame repeats until all are taken
            positions = np.sort([*range(last + 1)] * rounds + rng.sample(range(last + 1), rest))
        elif self.fps:
            require(
                FRAME_TIMES in item,
                "these frames have no rate; convert with --fps or pass fps= to the source.",
            )
            times = np.abs(item[FRAME_TIMES] - item[FRAME_TIMES][..., :1]).reshape(-1, last + 1)[0]
            latest = np.searchsorted(times, times[-1] - steps[-1] / self.fps + SLACK) - 1
            positions = np.searchsorted(times, times[self._start(latest, rng)] + steps / self.fps + SLACK) - 1
        else:
            stride = max(min(rng.randint(self._lowest, self._highest), last // gaps), 1)
            positions = np.minimum(self._start(last - steps[-1] * stride, rng) + steps * stride, last)
        edits.take(item, "time", positions[::-1].copy() if rng.random() < self.reverse else positions)
        return item

    def _start(self, latest: int | np.integer, rng: Random) -> int:
        latest = max(int(latest), 0)
        return rng.randint(0, latest) if self.start == "random" else latest // 2 * (self.start == "center")
