from dataclasses import KW_ONLY, dataclass
from random import Random

from shardflow.sample import Item, Size
from shardflow.stages.fields import edits
from shardflow.stages.fields.warp import Warp
from shardflow.stages.stage import Edit, require, require_counts


@dataclass
class Resize(Edit):
    """`Resize(256)` scales the short side to 256. `Resize(480, 832)` stretches to that height and width.

    With `crop`, the picture keeps its shape, covers the size and loses what overhangs on both sides.
    """

    height: int | None = None
    width: int | None = None
    _: KW_ONLY
    crop: bool = False
    antialias: bool = True
    fields: edits.Only = None
    draws = False

    def __post_init__(self) -> None:
        require(self.height is not None, "Resize needs a short side, or a height and a width.")
        require_counts("Resize", height=self.height, width=self.width)

    def apply(self, item: Item, rng: Random) -> Item:
        edits.move(item, self._warp, self.fields)
        return item

    def _warp(self, source: Size) -> Warp:
        assert self.height is not None
        target = self.height, self.width or self.height
        if self.width and not self.crop:
            return Warp.resize(source, target, self.antialias)
        resize = Warp.resize(source, covering(source, target), self.antialias)
        if not self.crop:
            return resize
        cut = Warp.cut(resize.size, target, (0.5, 0.5)).box  # rounds as torchvision's CenterCrop does
        return resize._replace(canvas=target, offset=(-cut.top, -cut.left))


def covering(source: Size, target: Size) -> Size:
    """The smallest size of the source's shape that covers the target."""
    scale = max(target[0] / source[0], target[1] / source[1])
    return round(source[0] * scale), round(source[1] * scale)
