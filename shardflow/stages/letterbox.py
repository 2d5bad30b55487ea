from dataclasses import KW_ONLY, dataclass
from functools import partial
from random import Random

from shardflow.sample import Item, Size
from shardflow.stages.fields import edits
from shardflow.stages.fields.warp import Fill, Warp
from shardflow.stages.stage import Edit, require, require_counts


@dataclass
class Letterbox(Edit):
    """Scale to fit inside `height` x `width`, and centre on `fill`. Id maps and depth are padded with 0.

    Without a size, `fields` are fitted to the item's main picture.
    """

    height: int | None = None
    width: int | None = None
    _: KW_ONLY
    fill: Fill = 0
    antialias: bool = True
    fields: edits.Only = None
    draws = False

    def __post_init__(self) -> None:
        require_counts("Letterbox", height=self.height, width=self.width)
        sized = self.height and self.width
        fitted = self.fields is not None and self.height is self.width is None
        require(
            sized or fitted, "Letterbox needs a height and a width, or fields to fit to the main picture."
        )
        levels = (self.fill,) * 3 if isinstance(self.fill, int) else self.fill
        valid = len(levels) == 3 and all(0 <= level <= 255 for level in levels)
        require(valid, f"fill={self.fill}; give one level from 0 to 255, or three.")

    def apply(self, item: Item, rng: Random) -> Item:
        canvas = (self.height, self.width) if self.height and self.width else edits.picture_size(item)
        if canvas is not None:
            edits.move(item, partial(self._warp, canvas), self.fields)
        return item

    def _warp(self, canvas: Size, source: Size) -> Warp:
        (height, width), (rows, columns) = source, canvas
        # Whole numbers, since a rounded scale can leave the long side a pixel short.
        size = min(rows, height * columns // width), min(columns, width * rows // height)
        resize = Warp.resize(source, (max(size[0], 1), max(size[1], 1)), self.antialias)
        return resize.centred_on(canvas, self.fill)
