from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from random import Random

import numpy as np

from shardflow.sample import FIELDS, RASTERS, Item, Kind
from shardflow.stages.fields import edits
from shardflow.stages.fields.framewise import map_frames
from shardflow.stages.stage import Edit


@dataclass
class Threshold(Edit):
    """Make these fields masks of one channel: 255 where any channel is true or above `level`, else 0."""

    fields: Sequence[str] | str
    _: KW_ONLY
    level: float = 127
    invert: bool = False
    draws = False

    def apply(self, item: Item, rng: Random) -> Item:
        only = [self.fields] if isinstance(self.fields, str) else self.fields
        for name, field in edits.fields_of(item, only).items():
            if field.kind in RASTERS:
                mask = replace(field, kind=Kind.ID_MAP)
                item[name] = map_frames(self._mask, [item[name]], mask)
                item[FIELDS] = item[FIELDS] | {name: mask}
        return item

    def _mask(self, position: int, frame: np.ndarray) -> np.ndarray:
        level = 0 if frame.dtype == np.bool_ else self.level
        brightest = reduce(np.maximum, frame)
        inside = (brightest <= level if self.invert else brightest > level).view(np.uint8)
        return np.negative(inside, out=inside)[None]  # 1 wraps to 255
