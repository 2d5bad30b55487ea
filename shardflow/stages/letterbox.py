from dataclasses import KW_ONLY, dataclass
from random import Random

from shardflow.sample import Item, Size
from shardflow.stages.fields import edits
from shardflow.stages.fields.warp import Fill, Warp
from shardflow.stages.stage import Edit, require, require_counts


@dataclass
class Letterbox(Edit):
    """Scale to fit inside `height` x `width`, and centre on `fill`. Id maps and depth are padded with 0."""

    height: int
    width: int
    _: KW_ONLY
    fill: Fill = 0
    antialias: bool = True
    fields: edits.Only = None
    draws = False

    def __post_init__(self) -> None:
        require_counts("Letterbox", height=self.height, width=self.width)
        levels = (self.fill,) * 3 if isinstance(self.fill, int) else self.fill
        valid = len(levels) == 3 and all(0 <= level <= 255 for level in levels)
        require(valid, f"fill={self.fill}; give one level from 0 to 255, or three.")

    def apply(self, item: Item, rng: Random) -> Item:
        edits.move(item, self._warp, self.fields)
        return item

    def _warp(self, source: Size) -> Warp:
        height, width = source
        # Whole numbers, since a rounded scale can leave the long side a pixel short.
        size = min(self.height, height * self.width // width), min(self.width, width * self.height // height)
        resize = Warp.resize(source, (max(size[0], 1), max(size[1], 1)), self.antialias)
        return resize.centred_on((self.height, self.width), self.fill)
