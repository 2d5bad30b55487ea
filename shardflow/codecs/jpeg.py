"""The fast path for JPEG: decode at a reduced scale, and stop below the last row needed."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from shardflow.errors import BadDataError

MAGIC = b"\xff\xd8"
REDUCTIONS = (8, 4, 2, 1)  # libjpeg-turbo has vector code for these alone

_SEQUENTIAL, _PROGRESSIVE, _START_OF_SCAN, _APP1 = (0xC0, 0xC1), 0xC2, 0xDA, 0xE1
_DAMAGE = ("premature end", "bad huffman code")


class Header(NamedTuple):
    height: int
    width: int
    height_offset: int
    scan_offset: int
    progressive: bool


def plain_header(data: bytes | memoryview) -> Header | None:
    """The header of an upright, 8-bit, grey or three-channel JPEG. Pillow reads all others."""
    if data[:2] != MAGIC:
        return None
    at, frame = 2, None
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            frame = at
        elif marker == _APP1 and not _is_upright(bytes(data[at + 4 : end])):
            return None
        elif marker == _START_OF_SCAN and frame and data[frame + 4] == 8 and data[frame + 9] in (1, 3):
            height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
            return Header(height, width, frame + 5, at, data[frame + 1] == _PROGRESSIVE) if height else None
        at = end
    return None


def _is_upright(segment: bytes) -> bool:
    if not segment.startswith(b"Exif\0"):
        return b"tiff:Orientation" not in segment  # Pillow also honours an orientation in XMP
    exif = Image.Exif()
    try:
        exif.load(segment)
    except (SyntaxError, ValueError, OSError, struct.error):
        return False
    return exif.get(ExifTags.Base.Orientation, 1) == 1


def decode(data: bytes | memoryview, header: Header, reduction: int, rows: int | None) -> np.ndarray | None:
    """uint8 [H, W, 4], the last channel unused, or None if the file is irregular but may be readable.

    At least the top `rows` rows of the full-size picture are decoded.
    """
    # Chroma is interpolated from the block below, so keep one more block than is asked for.
    height = header.height if rows is None or header.progressive else min(header.height, rows + 2 * reduction)
    shortened = height < header.height
    if shortened:
        data = memoryview(bytearray(data))
        data[header.height_offset : header.height_offset + 2] = height.to_bytes(2)
    shape = (-(-height // reduction), -(-header.width // reduction), 4)
    pixels = np.empty(shape, np.uint8)
    try:
        decoded = simplejpeg.decode_jpeg(data, "rgbx", min_height=shape[0], min_width=shape[1], buffer=pixels)
    except ValueError as error:
        reason = str(error)
        if any(damage in reason.lower() for damage in _DAMAGE):
            raise BadDataError(f"the JPEG is damaged ({reason})") from None
        # Having decoded every row, libjpeg remarks on the data that it passed on its way to the end marker.
        return pixels if shortened and reason.endswith("extraneous bytes before marker 0xd9") else None
    return decoded if decoded.shape == shape else None
