"""RGB PIL images whose pixels lie in pooled memory."""

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from shardflow.codecs.pool import pooled

_PIXEL = np.dtype("<u4")  # as Pillow keeps it: red, green, blue and an unused byte
_ARROW_PIXEL = pa.uint32()
_UNUSED = np.uint32(0xFF000000)
_GREY = np.uint32(0x010101)


class _Opaque(np.ndarray):
    """Memory from `image_memory`, or a view of it."""


def image_memory(height: int, width: int) -> np.ndarray:
    """uint8 [H, W, 4], which a decoder fills with RGB and a constant, and nothing changes later.

    `rgb_image` makes an image of it without a copy.
    """
    return pooled((height, width, 4), np.uint8).view(_Opaque)


def rgb_image(planes: np.ndarray) -> Image.Image:
    """From uint8 [3, H, W] or grey [1, H, W], however that lies in memory.

    Pillow's own images are fresh pages each time, and faulting those in costs more than decoding a frame of
    video. It uses an Arrow array's memory in place, and copies it before any change.
    """
    channels, height, width = planes.shape
    ready = type(planes) is _Opaque and channels == 3 and planes.strides == (1, 4 * width, 4)
    pixels = planes if ready else _packed(planes)
    memory = pa.foreign_buffer(pixels.__array_interface__["data"][0], 4 * height * width, pixels)
    array = pa.Array.from_buffers(_ARROW_PIXEL, height * width, [None, memory])
    return Image.fromarrow(array, "RGB", (width, height))


def _packed(planes: np.ndarray) -> np.ndarray:
    channels, height, width = planes.shape
    is_grey = channels == 1 or not planes.strides[0]
    if not is_grey and planes.strides not in ((1, 3 * width, 3), (1, 4 * width, 4)):
        return interleaved(*planes)
    pixels = pooled((height, width), _PIXEL)
    if is_grey:
        pixels[...] = planes[0]
        pixels *= _GREY
    else:
        _copy_interleaved(planes.transpose(1, 2, 0).reshape(-1, 3), pixels.ravel())
    return pixels


def _copy_interleaved(colours: np.ndarray, pixels: np.ndarray) -> None:
    """Four bytes at a time. The last pixel has no fourth byte that is safe to read."""
    pixels[:-1] = as_strided(colours, (len(colours) - 1, 4), colours.strides).view(_PIXEL)[:, 0]
    pixels[-1:].view(np.uint8)[:3] = colours[-1]
    pixels |= _UNUSED  # or `getcolors` would tell equal colours apart


def interleaved(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """[3, H, W], in `image_memory`."""
    memory = image_memory(*red.shape)
    pixels = np.asarray(memory).view(_PIXEL)[..., 0]
    # Widening blue into words that start two bytes late shifts it for nothing. The last would end outside.
    pixels[0, 0] = 0
    np.ndarray(blue[:-1].shape, _PIXEL, memory, 2)[...] = blue[:-1]
    np.left_shift(blue[-1], 16, out=pixels[-1], dtype=_PIXEL)
    lower = np.multiply(green, 256, dtype=np.uint16)
    lower |= red
    pixels |= lower
    return memory.transpose(2, 0, 1)[:3]
