"""Cuts a smaller JPEG from one with restart markers, without decoding it.

The blocks between two markers depend on no others. Where they form a grid of tiles, the tiles under a crop
are a whole picture once they have a header, and their markers count from 0 again.
"""

import re
import struct
from typing import NamedTuple

from shardflow.codecs.jpeg_header import Header
from shardflow.sample import Box, Size

_RESTART = re.compile(rb"\xff[\xd0-\xd7]")  # NumPy is no quicker, and hands the GIL over at each call
_RESTARTS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
_END = b"\xff\xd9"
_SIZE = struct.Struct(">HH")
_LEAST_SAVED_PIXELS = 8192  # which take about as long to decode as the cut takes
_LEAST_WIDTH = 64  # libjpeg interpolates the colour of a very narrow picture in another way


class Tiles(NamedTuple):
    data: bytearray
    box: Box  # in the whole picture


def cut_tiles(data: bytes | memoryview, header: Header, wanted: Box) -> Tiles | None:
    """None if the file has no such grid, is irregular, or has too little outside `wanted`."""
    whole = header.height * header.width
    if whole - wanted.height * wanted.width < _LEAST_SAVED_PIXELS or not (tile := _tile_size(data, header)):
        return None
    (tall, wide), (top, left, height, width) = tile, wanted
    rows, columns = -(-header.height // tall), -(-header.width // wide)
    first_row, end_row = top // tall, -(-(top + height) // tall)
    first_column, end_column = left // wide, -(-(left + width) // wide)
    bottom, top, left = top + height, first_row * tall, first_column * wide
    height, width = bottom - top, min(end_column * wide, header.width) - left
    if width < _LEAST_WIDTH:
        return None
    scan = header.scan_offset
    start = scan + 2 + (data[scan + 2] << 8 | data[scan + 3])
    tiles = _RESTART.split(data[start:], rows * columns)
    if len(tiles) != rows * columns:
        return None
    kept = []
    for at in range(first_row * columns, end_row * columns, columns):
        kept += tiles[at + first_column : at + end_column]
    parts = [data[:start], *[b"", b""] * len(kept)]
    parts[1::2], parts[2::2] = kept, (_RESTARTS * (len(kept) // 8 + 1))[: len(kept)]
    parts[-1] = _END
    cut = bytearray().join(parts)
    _SIZE.pack_into(cut, header.height_offset, height, width)
    return Tiles(cut, Box(top, left, height, width))


def _tile_size(data: bytes | memoryview, header: Header) -> Size | None:
    components = data[header.height_offset + 4]
    if header.progressive or data[header.scan_offset + 4] != components:
        return None  # it has several scans
    # A grey picture's blocks come one at a time, whatever its sampling factors say.
    first = header.height_offset + 6
    factors = data[first : first + 7 : 3] if components > 1 else b"\x11"
    tall, wide = 8 * max([factor & 15 for factor in factors]), 8 * (max(factors) >> 4)
    if not (tall and wide):
        return None
    per_row, interval = -(-header.width // wide), header.restart_interval
    across = min(interval, per_row)
    return None if per_row % across or interval % across else (interval // across * tall, across * wide)
