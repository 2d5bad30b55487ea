from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any

import numpy as np

from shardflow.sample import Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Rows, require_counts


@dataclass
class CapFrames(Edit):
    """Keep at most the first `limit` frames, and of those the first plus whole groups of `group`.

    Video autoencoders take such counts. With `group=4`: 81 -> 81, 80 -> 77, 4 -> 1.
    """

    limit: int | None = None
    _: KW_ONLY
    group: int = 1
    draws = False
    selects = True

    def __post_init__(self) -> None:
        require_counts("CapFrames", limit=self.limit, group=self.group)

    def kept(self, frames: Any) -> Any:
        frames = frames if self.limit is None else np.minimum(frames, self.limit)
        return frames - (frames - 1) % self.group

    def columns(self, available: Any) -> list[str]:
        return ["num_frames"]

    def plan(self, rows: Rows) -> None:
        rows.frames = np.maximum(
            self.kept(rows.numbers("num_frames") if rows.frames is None else rows.frames), 0
        )

    def apply(self, item: Item, rng: Random) -> Item:
        total = edits.frame_count(item)
        if (kept := self.kept(total)) < total:
            edits.take(item, "time", np.arange(kept))
        return item
