"""Memory for large results that are made and dropped at a high rate."""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


def pooled(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`. Arrow reuses freed pages, and fresh ones cost more to fault in than to fill."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))
