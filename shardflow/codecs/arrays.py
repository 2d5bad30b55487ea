"""NumPy's npy and npz. Arrays of objects are refused, since reading one would unpickle it."""

import io
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy


def decode(data: bytes | memoryview) -> np.ndarray:
    start = 10 + int.from_bytes(data[8:10], "little") if data[6] == 1 else 0
    if not start:
        return np.load(io.BytesIO(data), allow_pickle=False)
    shape, fortran_order, dtype = _header(bytes(data[:start]))
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled")
    array = np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C")
    return array if array.flags.writeable else array.copy()


@lru_cache(maxsize=1024)
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing a header costs far more than a small array does, and a dataset has few distinct ones."""
    file = io.BytesIO(header)
    npy.read_magic(file)
    return npy.read_array_header_1_0(file)


def decode_archive(data: bytes | memoryview) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)


def encode(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
