"""What a JPEG says about itself before its first scan."""

import struct
from typing import NamedTuple

from PIL import ExifTags, Image

_SEQUENTIAL, _PROGRESSIVE, _START_OF_SCAN, _RESTART_INTERVAL, _APP1 = (0xC0, 0xC1), 0xC2, 0xDA, 0xDD, 0xE1
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")  # bits, height, width, components


class Header(NamedTuple):
    height: int
    width: int
    height_offset: int  # the width, the number of components and their entries follow
    scan_offset: int
    progressive: bool
    restart_interval: int  # in MCUs; 0 for none


def plain_header(data: bytes | memoryview) -> Header | None:
    """The header of an upright, 8-bit, grey or three-channel JPEG. Pillow reads all others."""
    if data[:2] != b"\xff\xd8":
        return None
    at, frame, interval, last, segment = 2, 0, 0, len(data) - 10, _SEGMENT.unpack_from
    while at < last:
        mark, marker, length = segment(data, at)
        if mark != 0xFF:
            return None
        if marker in _SEQUENTIAL or marker == _PROGRESSIVE:
            frame = at
        elif marker == _RESTART_INTERVAL:
            interval = data[at + 4] << 8 | data[at + 5]
        elif marker == _APP1 and not _is_upright(bytes(data[at + 4 : at + 2 + length])):
            return None
        elif marker == _START_OF_SCAN and frame:
            bits, height, width, components = _FRAME.unpack_from(data, frame + 4)
            if bits != 8 or components not in (1, 3) or not height:
                return None
            return Header(height, width, frame + 5, at, data[frame + 1] == _PROGRESSIVE, interval)
        at += 2 + length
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
