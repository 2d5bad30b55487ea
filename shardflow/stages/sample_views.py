from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Literal

import numpy as np

from shardflow.sample import VIEW_IDS, Item
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, require, require_counts


@dataclass
class SampleViews(Edit):
    """Keep `count` views of an assembled scene, in the order of their ids. The others are never read.

    `count` is a number, or an inclusive range to draw from. "spread" goes evenly from the first view to the
    last. A scene with too few views keeps them all or, with `repeat`, goes through them again.
    """

    count: int | tuple[int, int]
    _: KW_ONLY
    pick: Literal["random", "first", "spread"] = "random"
    repeat: bool = False
    selects = True

    def __post_init__(self) -> None:
        count = self.count
        self._fewest, self._most = count if isinstance(count, tuple | list) else (count, count)
        require(self._fewest and self._most, f"SampleViews got count={count!r}; give 1 or more.")
        require_counts("SampleViews", count=self._fewest)
        require_counts("SampleViews", count=self._most)
        require(self._fewest <= self._most, f"count={count}; give the lower end first.")
        require(
            self.pick in ("random", "first", "spread"), f"pick={self.pick!r}; use random, first or spread."
        )

    def apply(self, item: Item, rng: Random) -> Item:
        require(
            VIEW_IDS in item, "there are no views to choose from; put AssembleScene() before SampleViews."
        )
        present, wanted = np.shape(item[VIEW_IDS])[-1], rng.randint(self._fewest, self._most)
        positions = np.arange(min(wanted, present))
        if self.pick == "random":
            positions = np.array(sorted(rng.sample(range(present), len(positions))), int)
        elif self.pick == "spread":
            positions = positions * (present - 1) // max(len(positions) - 1, 1)
        edits.take(item, "view", np.resize(positions, wanted) if self.repeat else positions)
        return item
