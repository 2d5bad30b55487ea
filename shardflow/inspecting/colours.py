"""Turns pictures of any number type, id maps and depth into 8-bit colours."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardflow.wording import number

_HUES = (0.5, 0.92, 0.14, 0.33, 0.75, 0.06, 0.6, 0.22, 0.99, 0.42, 0.83, 0.68)
PALETTE = np.array(
    [np.multiply(colorsys.hsv_to_rgb(hue, depth, 1), 255) for depth in (0.85, 0.5) for hue in _HUES], np.uint8
)
_NEAR_TO_FAR = np.array([(255, 240, 170), (250, 160, 70), (215, 70, 105), (115, 50, 160), (35, 40, 105)])
_GREY_NOISE = 8  # how far apart a lossy codec moves the channels of a grey pixel
_EDGE_SHARE = 0.05  # of a lossy mask's pixels, which are neither black nor white

Entries = Sequence[np.ndarray | None]  # each is [C, H, W]


class Coloured(NamedTuple):
    frames: list[np.ndarray | None]  # uint8 [H, W, 3]
    scale: str = ""  # how numbers became colours, unless that is obvious


def picture_colours(entries: Entries) -> Coloured:
    """The scale is 0 to 255, 0 to 1 or -1 to 1 if one fits. Otherwise all frames are stretched alike."""
    low, high, scale = 0.0, 255.0, ""
    if any(entry is not None and entry.dtype != np.uint8 for entry in entries):
        least, most = _extent([entry[np.isfinite(entry)] for entry in entries if entry is not None])
        scale = f"{number(least)} to {number(most)}"
        if -1 <= least < 0 and most <= 1:
            low, high = -1, 1
        elif least < 0 or most > 255:
            low, high, scale = least, most, f"{scale}, stretched"
        elif most <= 1:
            high = 1

    def levels(entry: np.ndarray) -> np.ndarray:
        if scale:
            entry = np.nan_to_num((entry - low) * (255 / ((high - low) or 1))).clip(0, 255).round()
        return np.broadcast_to(entry.astype(np.uint8), (3, *entry.shape[1:])).transpose(1, 2, 0)

    return Coloured([None if entry is None else levels(entry) for entry in entries], scale)


def depth_colours(entries: Entries) -> Coloured:
    """Light is near and dark is far, alike in every frame. Where there is no depth is black."""
    low, high = _extent([entry[_has_depth(entry)] for entry in entries if entry is not None])
    places = np.linspace(0, 255, len(_NEAR_TO_FAR))
    table = np.stack([np.interp(range(256), places, levels) for levels in _NEAR_TO_FAR.T], 1).astype(np.uint8)

    def colours(depth: np.ndarray) -> np.ndarray:
        known = _has_depth(depth)
        levels = (np.where(known, depth, low) - low) * (255 / ((high - low) or 1))
        return table[levels.round().astype(np.uint8)] * known[..., None]

    frames = [None if entry is None else colours(entry[0]) for entry in entries]
    return Coloured(frames, f"{number(low)} (light) to {number(high)} (dark)")


def _has_depth(depth: np.ndarray) -> np.ndarray:
    return np.isfinite(depth) & (depth != 0)


def _extent(values: list[np.ndarray]) -> tuple[float, float]:
    values = [each for each in values if each.size]
    low, high = min((v.min() for v in values), default=0), max((v.max() for v in values), default=0)
    return float(low), float(high)


def holds_colours(entries: Entries) -> bool:
    """Whether an id map of three channels is in colours or greys, and so is not a mask or three."""
    return any(entry is not None and len(entry) == 3 and _is_shaded(entry) for entry in entries)


def _is_shaded(entry: np.ndarray) -> bool:
    levels = entry.astype(np.float32)
    return bool(
        np.ptp(levels, axis=0).max() > _GREY_NOISE or (abs(levels[0] - 128) < 96).mean() > _EDGE_SHARE
    )


def ids_of(entry: np.ndarray) -> np.ndarray:
    """[H, W] with 0 for nothing: from a mask for each object, or from one map of ids."""
    if not len(entry):
        return np.zeros(entry.shape[1:], np.int64)
    if len(entry) not in (1, 3) or entry.max() <= 1:
        inside = entry > 0.5
        return (inside.argmax(0) + 1) * inside.any(0)
    plane = entry[0]
    if len(entry) == 3 and plane.max() >= 255 - _GREY_NOISE:
        return (plane > 127).astype(np.int64)  # a black and white mask, perhaps from a lossy video
    return np.nan_to_num(plane).astype(np.int64)


def id_colours(ids: np.ndarray, shift: int = 0) -> np.ndarray:
    return PALETTE[(ids - 1 + shift) % len(PALETTE)] * (ids != 0)[..., None]
