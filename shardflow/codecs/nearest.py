"""Scaling that invents no value, for ids, depth and masks."""

import numpy as np

from shardflow.sample import Size


def nearest(array: np.ndarray, size: Size, row_axis: int = 0) -> np.ndarray:
    """Take the value under each new pixel's centre. Columns are the axis after the rows."""
    steps = list(enumerate(size, row_axis))
    # Picking columns is the slow half, so do it while there are fewer rows.
    for axis, new in reversed(steps) if size[0] > array.shape[row_axis] else steps:
        if new != (old := array.shape[axis]):
            array = array.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return array
