"""The fast path for JPEG: decode at a reduced scale, and as little outside a crop as the file allows."""

from typing import NamedTuple

import numpy as np
import simplejpeg

from shardflow.codecs.jpeg_header import Header
from shardflow.codecs.jpeg_tiles import cut_tiles
from shardflow.codecs.rgb_image import image_memory
from shardflow.errors import BadDataError
from shardflow.sample import Box

REDUCTIONS = (8, 4, 2, 1)  # libjpeg-turbo has vector code for these alone

_DAMAGE = ("premature end", "bad huffman code")


class Part(NamedTuple):
    """How decoded pixels lie in their picture: so many times smaller, from this corner on."""

    reduction: int = 1
    top: int = 0
    left: int = 0


WHOLE = Part()


def decode(
    data: bytes | memoryview, header: Header, reduction: int, box: Box | None, for_pil: bool
) -> tuple[np.ndarray, Part] | None:
    """uint8 [H, W, 4] with 255 last, of at least `box`; None if the file is irregular but may be readable."""
    file: bytes | bytearray | memoryview = data
    top, left, height, width = 0, 0, header.height, header.width
    if box and not header.progressive:
        margin = 2 * reduction  # colour is interpolated from the samples around
        bottom = min(height, box.top + box.height + margin)
        if header.restart_interval:
            if tiles := cut_tiles(data, header, _grown(box, margin, bottom, width)):
                file, (top, left, height, width) = tiles
        elif bottom < height:
            file, height = bytearray(data), bottom
            file[header.height_offset : header.height_offset + 2] = int(height).to_bytes(2)
    shape = (-(-height // reduction), -(-width // reduction), 4)
    pixels = image_memory(*shape[:2]) if for_pil else np.empty(shape, np.uint8)
    try:
        decoded = simplejpeg.decode_jpeg(file, "rgba", min_height=shape[0], min_width=shape[1], buffer=pixels)
    except ValueError as error:
        reason = str(error)
        if any(damage in reason.lower() for damage in _DAMAGE):
            raise BadDataError(f"the JPEG is damaged ({reason})") from None
        # Having decoded every row, libjpeg remarks on the data that it passed on its way to the end marker.
        if file is data or not reason.endswith("extraneous bytes before marker 0xd9"):
            return None
        decoded = pixels
    return (pixels, Part(reduction, top, left)) if decoded.shape == shape else None


def _grown(box: Box, margin: int, bottom: int, columns: int) -> Box:
    top, left = max(box.top - margin, 0), max(box.left - margin, 0)
    return Box(top, left, bottom - top, min(box.left + box.width + margin, columns) - left)
