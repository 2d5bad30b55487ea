"""Sizes, scaling and quality, shared by stills and video."""

import math
from collections.abc import Iterable

import numpy as np

from shardflow.sample import Size

MIN_PSNR = 38.0  # dB, in RGB, against the source at the same size
MAX_GROWTH = 2.0  # times the source's bytes


def scaled_size(size: Size, short_side: int | None) -> Size:
    """Never larger than `size`. A scaled long side is even, as 4:2:0 video and so its masks need."""
    short, long = sorted(size)
    if short_side is None or short <= short_side:
        return size
    long = short_side if long == short else max(2 * round(long * short_side / short / 2), short_side)
    return (short_side, long) if size[0] == short else (long, short_side)


def psnr(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Over all pairs of uint8 pictures. Sums are whole numbers, so that every machine decides alike."""
    error = values = 0
    for first, second in pairs:
        difference = (np.maximum(first, second) - np.minimum(first, second)).astype(np.uint16)
        error += int((difference * difference).sum(dtype=np.uint64))
        values += first.size
    return 10 * math.log10(255**2 * values / error) if error else math.inf
