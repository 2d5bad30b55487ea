from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from shardflow.sample import Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, require


@dataclass
class PickFrames(Edit):
    """Keep the frames at the positions that `choose` gives for a number of frames. No others are read."""

    choose: Callable[[int], Sequence[int]]
    draws = False
    selects = True

    def apply(self, item: Item, rng: Random) -> Item:
        count = edits.frame_count(item)
        positions = np.array(self.choose(count))
        whole = positions.ndim == 1 and positions.size and positions.dtype.kind in "iu"
        require(
            whole and -count <= positions.min() and positions.max() < count,
            f"{self!r} chose {positions}; it must return positions among the {count} frames.",
        )
        edits.take(item, "time", positions.astype(np.int64) % count)
        return item

    def __repr__(self) -> str:
        return f"PickFrames({getattr(self.choose, '__name__', type(self.choose).__name__)})"
