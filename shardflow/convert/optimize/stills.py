"""Pictures become baseline JPEG; id maps and depth become compressed arrays."""

import numpy as np
import pyarrow as pa
import simplejpeg
from PIL import Image

from shardflow.codecs import arrays, jpeg, picture
from shardflow.convert.optimize.pixels import MAX_GROWTH, MIN_PSNR, nearest, psnr
from shardflow.sample import Size
from shardflow.shards.writer import Encoded

_QUALITIES = (80, 85, 90, 95)
_ZSTD = pa.Codec("zstd", 9)  # higher levels find longer matches, which also decode faster


def recode_picture(data: bytes, old: Size, new: Size) -> Encoded | None:
    """None if the picture is best left as it is."""
    header = jpeg.plain_header(data)
    if old == new and header and not header.progressive:
        return None
    # Reducing all the way in the JPEG decoder would blur.
    reduction = next((r for r in jpeg.REDUCTIONS if old[0] >= 2 * r * new[0]), 1)
    pixels, reduction = picture.decode_rgb(data, reduction=reduction)
    image = Image.fromarray(pixels[..., :3])
    box = 0, 0, old[1] / reduction, old[0] / reduction
    pixels = np.asarray(image.resize(new[::-1], Image.Resampling.BILINEAR, box))
    for quality in _QUALITIES:
        encoded = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420")
        if faithful := psnr([(pixels, simplejpeg.decode_jpeg(encoded))]) >= MIN_PSNR:
            break
    worthwhile = faithful and len(encoded) <= MAX_GROWTH * len(data)
    return Encoded("jpg", encoded) if worthwhile or old != new else None


def scale_array(array: np.ndarray, size: Size, *, per_frame: bool, smooth: bool) -> np.ndarray:
    """Scale [H, W], [H, W, 3] or [C, H, W], after a dimension of frames if `per_frame`."""
    row_axis = array.ndim - (3 if array.ndim - per_frame == 3 and array.shape[-1] == 3 else 2)
    if not smooth:
        return nearest(array, size, row_axis)
    planes = np.moveaxis(array, (row_axis, row_axis + 1), (-2, -1))
    scaled = np.empty((*planes.shape[:-2], *size), array.dtype)
    for at in np.ndindex(planes.shape[:-2]):
        scaled[at] = np.asarray(Image.fromarray(planes[at]).resize(size[::-1], Image.Resampling.BILINEAR))
    return np.moveaxis(scaled, (-2, -1), (row_axis, row_axis + 1))


def compressed(array: np.ndarray) -> Encoded:
    return Encoded("npy.zst", _ZSTD.compress(arrays.encode(np.ascontiguousarray(array)), asbytes=True))
