"""RGB PIL images whose pixels lie in pooled memory."""

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from shardflow.codecs.pool import pooled

_PIXEL = np.dtype("<u4")  # as Pillow keeps it: red, green, blue and an unused byte
_UNUSED = np.uint32(0xFF000000)
_GREY = np.uint32(0x010101)


def rgb_image(planes: np.ndarray) -> Image.Image:
    """A copy of uint8 [3, H, W] or grey [1, H, W], however that lies in memory.

    Pillow's own images are fresh pages each time, and faulting those in costs more than decoding a frame of
    video. It uses an Arrow array's memory in place.
    """
    channels, height, width = planes.shape
    pixels = pooled((height, width), _PIXEL)
    if channels == 1 or not planes.strides[0]:
        np.multiply(planes[0], _GREY, out=pixels)
    elif planes.strides in ((1, 3 * width, 3), (1, 4 * width, 4)):
        _copy_interleaved(planes.transpose(1, 2, 0).reshape(-1, 3), pixels.ravel())
    else:
        _interleave(planes, pixels)
    array = pa.Array.from_buffers(pa.uint32(), height * width, [None, pa.py_buffer(pixels)])
    return Image.fromarrow(array, "RGB", (width, height))


def _copy_interleaved(colours: np.ndarray, pixels: np.ndarray) -> None:
    """Four bytes at a time. The last pixel has no fourth byte that is safe to read."""
    pixels[:-1] = as_strided(colours, (len(colours) - 1, 4), colours.strides).view(_PIXEL)[:, 0]
    pixels[-1:].view(np.uint8)[:3] = colours[-1]
    pixels |= _UNUSED  # or `getcolors` would tell equal colours apart


def _interleave(planes: np.ndarray, pixels: np.ndarray) -> None:
    red, green, blue = planes
    upper = np.multiply(blue, 256, dtype=np.uint16)
    upper |= green
    np.multiply(upper, 256, out=pixels, dtype=np.uint32)
    pixels |= red
