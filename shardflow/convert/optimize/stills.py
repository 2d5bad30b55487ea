"""Pictures become baseline JPEG; id maps and depth become compressed arrays."""

import io
from itertools import product

import numpy as np
import simplejpeg
from PIL import Image

from shardflow.codecs import arrays, jpeg, lz4, picture
from shardflow.codecs.jpeg_header import plain_header
from shardflow.codecs.nearest import nearest
from shardflow.convert.optimize.pixels import MAX_GROWTH, MIN_PSNR, psnr
from shardflow.sample import Size
from shardflow.shards.writer import Encoded

# One quantiser step for all frequencies, for brightness and for colour. For a given PSNR this leaves fewer
# bits to decode than JPEG's usual tables do.
_STEPS = ((14, 10), (11, 8), (9, 6), (7, 5), (4, 3))
_HALVED_COLOUR = 0x22  # the sampling factors of the first component in a 4:2:0 JPEG


def recode_picture(data: bytes, old: Size, new: Size) -> Encoded | None:
    """None if the picture is best left as it is."""
    header = plain_header(data)
    if old == new and header and not header.progressive:
        return None
    # Reducing all the way in the JPEG decoder would blur.
    reduction = next((r for r in jpeg.REDUCTIONS if old[0] >= 2 * r * new[0]), 1)
    pixels, (reduction, _, _) = picture.decode_rgb(data, reduction=reduction)
    image = Image.fromarray(pixels[..., :3])
    box = 0, 0, old[1] / reduction, old[0] / reduction
    pixels = np.asarray(image.resize(new[::-1], Image.Resampling.BILINEAR, box))
    # As with video, a 4:2:0 source is scaled as 4:2:0.
    subsampled = old != new and header and data[header.height_offset + 6] == _HALVED_COLOUR
    reference = simplejpeg.decode_jpeg(_jpeg(pixels, (1, 1), "4:2:0")) if subsampled else pixels
    for sampling, steps in product(("4:2:0", "4:4:4"), _STEPS):  # the quickest to decode first
        encoded = _jpeg(pixels, steps, sampling)
        if psnr([(reference, simplejpeg.decode_jpeg(encoded))]) >= MIN_PSNR:
            break
    # Fitted Huffman codes pay for the restart markers. Pillow has no room to fit those of a very dense file.
    encoded = _jpeg(pixels, steps, sampling, fitted=True) if len(encoded) < new[0] * new[1] else encoded
    return Encoded("jpg", encoded) if old != new or len(encoded) <= MAX_GROWTH * len(data) else None


def _jpeg(pixels: np.ndarray, steps: tuple[int, int], sampling: str, *, fitted: bool = False) -> bytes:
    file = io.BytesIO()
    tables = [[step] * 64 for step in steps]
    # A restart marker after every block lets a crop be decoded alone.
    Image.fromarray(pixels).save(
        file, "JPEG", qtables=tables, subsampling=sampling, optimize=fitted, restart_marker_blocks=1
    )
    return file.getvalue()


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
    return Encoded("npy.lz4", lz4.compress(arrays.encode(np.ascontiguousarray(array))))
