"""The fast path for ordinary PNG. Pillow takes the rest, and explains what is wrong with a damaged file."""

import struct
import threading
from collections.abc import Iterator

import av
import deflate
import kornia_rs
import numpy as np

from shardflow.codecs.video.decode import padded_packet

_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_HEADER = struct.Struct(">IIBBxx?")  # width, height, bits, colour type, interlacing
_CHUNK = struct.Struct(">I4s")
_SIGNATURE_BYTES = 8
_FIRST_CHUNK = 33  # after the header's
_LAYOUTS = {(8, 0): "mono", (8, 2): "rgb", (8, 6): "rgba", (16, 0): "mono"}
_CHANNELS = {"mono": 1, "rgb": 3, "rgba": 4}
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING_TEXT = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_FFMPEG_FORMATS = ("gray", "gray16be", "rgb24", "rgba")


class _Thread(threading.local):
    """kornia is quicker but holds the GIL, so a thread that decodes beside others uses FFmpeg."""

    has_company = False


this_thread = _Thread()


def decode(data: bytes | memoryview, max_pixels: int) -> np.ndarray | None:
    """uint8 [H, W, 1, 3 or 4] or uint16 [H, W, 1]; None unless it is a whole, ordinary PNG."""
    if len(data) < _FIRST_CHUNK or data[: len(_START)] != _START:
        return None
    width, height, bits, colour_type, interlaced = _HEADER.unpack_from(data, len(_START))
    layout = _LAYOUTS.get((bits, colour_type))
    file = bytes(data)
    if layout is None or interlaced or height * width > max_pixels or not is_upright_still(file):
        return None
    if this_thread.has_company:
        return _with_ffmpeg(file, height * (1 + width * _CHANNELS[layout] * bits // 8))
    decoder = kornia_rs.io.decode_image_png_u16 if bits == 16 else kornia_rs.io.decode_image_png_u8
    try:
        return decoder(file, (height, width), layout)
    except Exception:  # the only type that it raises
        return None


def _with_ffmpeg(data: bytes, inflated_size: int) -> np.ndarray | None:
    decoder = av.CodecContext.create("png", "r")
    decoder.options = {"threads": "1", "err_detect": "explode"}
    try:
        (frame,) = decoder.decode(padded_packet(_uncompressed(data, inflated_size)))
    except (av.FFmpegError, deflate.DeflateError, ValueError):
        return None
    return np.atleast_3d(frame.to_ndarray()) if frame.format.name in _FFMPEG_FORMATS else None


def _uncompressed(data: bytes, size: int) -> bytes:
    """The same PNG, checked, with its rows stored as they are. FFmpeg's own inflating is half of its time."""
    view, parts = memoryview(data), []
    for name, start, stop in _chunks(data, _SIGNATURE_BYTES):
        if deflate.crc32(view[start - 4 : stop]).to_bytes(4) != data[stop : stop + 4]:
            raise ValueError("a checksum differs")
        if name == b"IDAT":
            parts.append(view[start:stop])
        elif name == b"IEND":
            if len(rows := deflate.zlib_decompress(b"".join(parts), size)) != size:
                break
            stored = deflate.zlib_compress(rows, 0)
            head, unchecked = data[:_FIRST_CHUNK] + _CHUNK.pack(len(stored), b"IDAT"), bytes(4)
            return b"".join([head, stored, unchecked, data[start - _CHUNK.size : stop + 4]])
    raise ValueError("it is cut short")


def is_upright_still(data: bytes) -> bool:
    return not any(
        name in (b"eXIf", b"acTL") or (name in _TEXT_CHUNKS and data.startswith(_ORIENTING_TEXT, start))
        for name, start, _ in _chunks(data, _FIRST_CHUNK)
    )


def _chunks(data: bytes, at: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and where its content starts and stops."""
    while at + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        yield name, at, at + length
        at += length + 4
