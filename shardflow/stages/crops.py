from dataclasses import dataclass
from functools import partial
from random import Random

from shardflow.sample import Item, Size
from shardflow.stages.fields import edits
from shardflow.stages.fields.warp import Warp
from shardflow.stages.stage import Edit, as_size, require
from shardflow.stages.views import Repeat, join_views, split_views

_CORNERS_AND_CENTRE = ((0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5))


@dataclass
class Crops(Edit):
    """Fixed crops of `size` for evaluation, stacked along a new first dimension.

    Three go along the longer side; five are the corners and the centre. One is the centre, and adds no
    dimension. A picture smaller than the crop is padded with 0.
    """

    count: int
    size: int | Size
    draws = False

    def __post_init__(self) -> None:
        require(self.count in (1, 3, 5), f"Crops got count={self.count}; use 1, 3 or 5, as in Crops(3, 224).")
        self._size = as_size("Crops", self.size)

    def apply(self, item: Item, rng: Random) -> Item:
        if self.count == 1:
            edits.move(item, partial(self._warp, 0))
            return item
        item = Repeat(self.count).apply(item, rng)
        views = split_views(item, self.count)
        for number, view in enumerate(views):
            edits.move(view, partial(self._warp, number))
        return join_views(item, views)

    def _warp(self, number: int, source: Size) -> Warp:
        spare = source[0] - self._size[0], source[1] - self._size[1]
        place: tuple[float, float] = (0.5, 0.5)
        if self.count == 5:
            place = _CORNERS_AND_CENTRE[number]
        elif self.count == 3:
            place = (number / 2, 0.5) if spare[0] > spare[1] else (0.5, number / 2)
        return Warp.cut(source, self._size, place)
