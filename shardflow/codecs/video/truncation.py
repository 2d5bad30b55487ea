"""Tell whether a file was cut short. Most demuxers take a cut for the end of the video."""

import struct
from collections.abc import Callable

from shardflow.errors import BadDataError


def _mov_is_cut(data: memoryview) -> bool:
    position = 0
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16])
        if size < 8:  # the box runs to the end of the file
            return False
        position += size
        if position > len(data):
            return kind in (b"moov", b"moof", b"mdat")  # some cameras append bytes that are no box
    return False


def _matroska_is_cut(data: memoryview) -> bool:
    position = 0
    for _ in ("header", "segment"):  # each has a 4-byte id, then a size whose first set bit gives its width
        position += 4
        width = 9 - data[position].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[position : position + width]) & unknown
        if size == unknown:  # a live recording
            return False
        position += width + size
    return position > len(data)


def _avi_is_cut(data: memoryview) -> bool:
    position = 0
    while data[position : position + 4] == b"RIFF":
        size = int.from_bytes(data[position + 4 : position + 8], "little")
        if size == 0xFFFFFFFF:  # written to a pipe
            return False
        if position + 8 + size > len(data):
            return True
        position += 8 + size + size % 2
    return False


def _flv_is_cut(data: memoryview) -> bool:
    # Every tag has an 11-byte header that gives its payload's size, and is followed by its whole size.
    size = int.from_bytes(data[-4:])
    start = len(data) - 4 - size
    return start < 0 or int.from_bytes(data[start + 1 : start + 4]) + 11 != size


def _mpegts_is_cut(data: memoryview) -> bool:
    # A packet is 188 bytes from its sync byte, which 16 bytes of error correction may follow.
    return not any(data[-2 * size :: size] == b"GG" for size in (188, 204)) and data[-380::192] != b"GG"


_IS_CUT: dict[str, Callable[[memoryview], bool]] = {
    "mov": _mov_is_cut,
    "matroska": _matroska_is_cut,
    "avi": _avi_is_cut,
    "flv": _flv_is_cut,
    "mpegts": _mpegts_is_cut,
}


def cut_short(data: memoryview) -> BadDataError:
    return BadDataError(f"The video is cut short at {len(data):,} bytes; fetch it again or remux it.")


def check_whole(data: memoryview, demuxer: str) -> None:
    if demuxer in _IS_CUT and _IS_CUT[demuxer](data):
        raise cut_short(data)
