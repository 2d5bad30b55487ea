"""Crops and flips, which are fused with the decode."""

import math
from dataclasses import dataclass
from random import Random

from shardflow.codecs import jpeg
from shardflow.sample import Box, Item, Size
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits
from shardflow.stages.fields.warp import Warp
from shardflow.stages.stage import as_size, require

_ATTEMPTS = 10


@dataclass
class HorizontalFlip(Op):
    p: float = 0.5

    def edit(self, item: Item, rng: Random) -> None:
        edits.move(item, Warp.mirror, self.fields)


@dataclass
class RandomResizedCrop(Op):
    """A crop of `scale` times the area, with a width over height within `ratio`, resized to `size`."""

    size: int | Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._size = as_size("RandomResizedCrop", self.size)
        for name, (low, high) in {"scale": self.scale, "ratio": self.ratio}.items():
            require(0 < low <= high, f"{name}={(low, high)}; give two numbers above 0, the lower first.")

    def edit(self, item: Item, rng: Random) -> None:
        if (main := edits.picture_size(item, self.fields)) is not None:
            box = self._draw(main, rng)
            edits.move(
                item, lambda size: Warp.crop(size, _rescaled(box, main, size), self._size), self.fields
            )

    def _draw(self, source: Size, rng: Random) -> Box:
        rows, columns = source
        for _ in range(_ATTEMPTS):
            area = rows * columns * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = int(rng.random() * (rows - height + 1)), int(rng.random() * (columns - width + 1))
                break
        else:
            height = max(min(rows, round(columns / self.ratio[0])), 1)
            width = max(min(columns, round(rows * self.ratio[1])), 1)
            top, left = (rows - height) // 2, (columns - width) // 2
        # Moving the corner by less than one output pixel lets a JPEG be decoded at a reduced scale.
        shrink = min(height / self._size[0], width / self._size[1])
        grid = next((reduction for reduction in jpeg.REDUCTIONS if reduction <= shrink), 1)
        return Box(top - top % grid, left - left % grid, height, width)


@dataclass
class RandomCrop(Op):
    """A crop of `size` at a random place. A picture smaller than that is padded with 0."""

    size: int | Size

    def __post_init__(self) -> None:
        super().__post_init__()
        self._size = as_size("RandomCrop", self.size)

    def edit(self, item: Item, rng: Random) -> None:
        place = rng.random(), rng.random()
        edits.move(item, lambda size: Warp.cut(size, self._size, place), self.fields)


def _rescaled(box: Box, main: Size, size: Size) -> Box:
    """The same part of a picture of another size."""
    if size == main:
        return box
    top, left = box.top * size[0] // main[0], box.left * size[1] // main[1]
    bottom = round((box.top + box.height) * size[0] / main[0])
    right = round((box.left + box.width) * size[1] / main[1])
    return Box(top, left, max(bottom - top, 1), max(right - left, 1))
