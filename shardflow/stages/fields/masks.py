"""Geometry for run-length masks. It gives the pixels that an id map would get, but decodes nothing."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from shardflow.codecs.rle import each_mask
from shardflow.sample import Box, Kind
from shardflow.stages.fields.warp import Transform, Warp


def move_masks(masks: Any, transform: Transform) -> Any:
    if isinstance(transform, Warp):
        rows, columns = _origins(transform._replace(fill=0))
        return each_mask(masks, lambda mask: mask.resampled(rows, columns))
    return each_mask(masks, lambda mask: mask.then(partial(_as_id_map, transform), transform.canvas))


def gather_masks(masks: Any, numbers: np.ndarray) -> Any:
    """`numbers` has, for each resulting pixel, 1 plus the number of the pixel that it came from, or 0."""
    return each_mask(masks, lambda mask: mask.then(partial(_gathered, numbers), numbers.shape))


@lru_cache(maxsize=64)
def _origins(warp: Warp) -> tuple[np.ndarray, np.ndarray]:
    """A warp treats rows and columns apart, so one numbered line along each shows where they come from."""

    def along(axis: int) -> np.ndarray:
        box, offset = Box(0, warp.box[axis], 1, warp.box[2 + axis]), (0, warp.offset[axis])
        source, size, canvas = ((1, extent[axis]) for extent in (warp.source, warp.size, warp.canvas))
        line = Warp(source, box, size, canvas, offset, flip=warp.flip and axis == 1)
        return _as_id_map(line, np.arange(1, source[1] + 1)[None])[0] - 1

    return along(0), along(1)


def _as_id_map(transform: Transform, pixels: np.ndarray) -> np.ndarray:
    return transform.raster(torch.from_numpy(pixels), Kind.ID_MAP).numpy()


def _gathered(numbers: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return np.pad(pixels.ravel(), (1, 0))[numbers]
