"""LZ4 frames that state their size, so that they are inflated in one call, straight into their array."""

import pyarrow as pa
import xxhash

_MAGIC = b"\x04\x22\x4d\x18"
_HAS_SIZE = 0x08
_CODEC = pa.Codec("lz4", 9)  # higher levels find longer matches, which also decode faster


def compress(data: bytes) -> bytes:
    frame = _CODEC.compress(data, asbytes=True)
    # Arrow leaves the size out, so its header of seven bytes is replaced.
    descriptor = bytes([frame[4] | _HAS_SIZE, frame[5]]) + len(data).to_bytes(8, "little")
    return _MAGIC + descriptor + bytes([xxhash.xxh32_intdigest(descriptor) >> 8 & 0xFF]) + frame[7:]


def stated_size(frame: bytes | memoryview) -> int | None:
    stated = len(frame) > 14 and frame[:4] == _MAGIC and frame[4] & _HAS_SIZE
    return int.from_bytes(frame[6:14], "little") if stated else None


def decompress(frame: bytes | memoryview, size: int) -> memoryview:
    return memoryview(_CODEC.decompress(frame, size)).cast("B")
