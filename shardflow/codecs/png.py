"""The fast path for ordinary PNG. Pillow takes the rest, and explains what is wrong with a damaged file."""

import struct
import threading

import av
import kornia_rs
import numpy as np

from shardflow.codecs.video.decode import padded_packet

_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_HEADER = struct.Struct(">IIBB")  # width, height, bits, colour type
_CHUNK = struct.Struct(">I4s")
_FIRST_CHUNK = 33  # after the header's
_LAYOUTS = {(8, 0): "mono", (8, 2): "rgb", (8, 6): "rgba", (16, 0): "mono"}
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
    width, height, bits, colour_type = _HEADER.unpack_from(data, len(_START))
    layout = _LAYOUTS.get((bits, colour_type))
    if layout is None or height * width > max_pixels or not is_upright_still(data := bytes(data)):
        return None
    if this_thread.has_company:
        return _with_ffmpeg(data)
    decoder = kornia_rs.io.decode_image_png_u16 if bits == 16 else kornia_rs.io.decode_image_png_u8
    try:
        return decoder(data, (height, width), layout)
    except Exception:  # the only type that it raises
        return None


def _with_ffmpeg(data: bytes | memoryview) -> np.ndarray | None:
    decoder = av.CodecContext.create("png", "r")
    decoder.options = {"threads": "1", "err_detect": "crccheck+explode"}
    try:
        (frame,) = decoder.decode(padded_packet(data))
    except (av.FFmpegError, ValueError):
        return None
    return np.atleast_3d(frame.to_ndarray()) if frame.format.name in _FFMPEG_FORMATS else None


def is_upright_still(data: bytes) -> bool:
    at = _FIRST_CHUNK
    while at + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        if name in (b"eXIf", b"acTL") or (name in _TEXT_CHUNKS and data.startswith(_ORIENTING_TEXT, at)):
            return False
        at += length + 4
    return True
