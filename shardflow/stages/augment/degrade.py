"""Imperfections for control signals and masks. Each leaves the fields that it is not given alone."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from random import Random
from statistics import NormalDist

import numpy as np

from shardflow.sample import RASTERS, Item, Kind
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits
from shardflow.stages.fields.framewise import map_frames
from shardflow.stages.stage import require

_MAX_PIXELS = 1024


@dataclass
class _Degrade(Op):
    """Draws depend on the item's seed and the frame's position, so the chosen fields get the same ones."""

    def frame(self, seed: int, name: str, position: int, frame: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def kinds(self) -> Collection[Kind]:
        return RASTERS

    def edit(self, item: Item, rng: Random) -> None:
        require(self.fields is not None, f"say which fields to change: Augment({self!r}, fields=[...]).")
        seed = rng.getrandbits(64)
        for name, field in edits.fields_of(item, self.fields).items():
            require(
                field.kind in self.kinds,
                f"{self.label} cannot change the {field.kind} {name!r}; leave it out of fields.",
            )
            item[name] = map_frames(partial(self.frame, seed, name), [item[name]], field)

    def _require_pixels(self, **values: int) -> None:
        for name, value in values.items():
            valid = isinstance(value, int) and 0 <= value <= _MAX_PIXELS
            require(valid, f"{self.label} got {name}={value!r}; give whole pixels, from 0 to {_MAX_PIXELS}.")


@dataclass
class ErodeDilate(_Degrade):
    """Shrink bright regions by up to `erode` pixels, or grow them by up to `dilate`, alike in all frames."""

    erode: int = 0
    dilate: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_pixels(erode=self.erode, dilate=self.dilate)

    def frame(self, seed: int, name: str, position: int, frame: np.ndarray) -> np.ndarray:
        radius = Random(seed).randint(-self.erode, self.dilate)
        extreme = np.maximum if radius > 0 else np.minimum
        for axis in (1, 2):
            frame = _sliding(extreme, frame.swapaxes(0, axis), abs(radius)).swapaxes(0, axis)
        return frame


def _sliding(extreme: Callable[..., np.ndarray], values: np.ndarray, radius: int) -> np.ndarray:
    """Over `radius` entries to each side along the first axis. Each pass doubles the reach."""
    reach = 0
    while reach < radius:
        step = min(reach + 1, radius - reach)
        wider = values.copy(order="K")
        extreme(wider[step:], values[:-step], out=wider[step:])
        extreme(wider[:-step], values[step:], out=wider[:-step])
        values, reach = wider, reach + step
    return values


@dataclass
class Jitter(_Degrade):
    """Shift each frame by its own draw of up to `pixels` down and across. The edge fills the gap."""

    pixels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_pixels(pixels=self.pixels)

    def frame(self, seed: int, name: str, position: int, frame: np.ndarray) -> np.ndarray:
        down, across = np.random.default_rng([seed, position]).integers(-self.pixels, self.pixels + 1, 2)
        _, height, width = frame.shape
        margins = [(0, 0), *((max(shift, 0), max(-shift, 0)) for shift in (down, across))]
        top, left = margins[1][1], margins[2][1]
        return np.pad(frame, margins, "edge")[:, top : top + height, left : left + width]


@dataclass
class FrameDropout(_Degrade):
    """Blank each frame with chance `share`. `fill` is one level, or levels by field with 0 for the rest."""

    share: float
    fill: int | Mapping[str, int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.share <= 1, f"FrameDropout got share={self.share}; give a chance from 0 to 1.")

    def frame(self, seed: int, name: str, position: int, frame: np.ndarray) -> np.ndarray:
        if np.random.default_rng([seed, position]).random() >= self.share:
            return frame
        return np.full_like(frame, self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill)


@dataclass
class GaussianNoise(_Degrade):
    """Add noise of deviation `sigma`, in levels of 255, to each value of each frame of pictures."""

    sigma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.sigma <= 255, f"GaussianNoise got sigma={self.sigma}; give 0 to 255 levels.")

    @property
    def kinds(self) -> Collection[Kind]:
        return (Kind.PICTURE,)

    def frame(self, seed: int, name: str, position: int, frame: np.ndarray) -> np.ndarray:
        # Looking random bytes up in a table of quantiles is many times faster than drawing normal numbers.
        bits = np.random.SFC64([seed, position, *name.encode()]).random_raw(-(-frame.size // 8))
        noise = _quantile_pairs(self.sigma).take(bits.view(np.uint16), mode="wrap").view(np.int16)
        levels = noise[: frame.size].reshape(frame.shape)
        levels += frame
        return levels.clip(0, 255, out=levels).astype(np.uint8)


@cache
def _quantile_pairs(sigma: float) -> np.ndarray:
    """For every two bytes, two of 256 equally likely levels, as one number."""
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / 256) for rank in range(256)])
    levels = np.rint(sigma * quantiles / quantiles.std()).astype(np.int16)
    return np.stack(np.meshgrid(levels, levels), axis=-1).view(np.int32).ravel()
