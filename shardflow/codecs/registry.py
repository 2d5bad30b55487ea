"""Which function decodes a member, by its extension. Pictures and video have paths of their own."""

import gzip
import io
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from shardflow.codecs import arrays, lz4, rle
from shardflow.errors import BadDataError

MAX_INFLATED_BYTES = 4 << 30
INDICES = "indices"  # a JSON list of numbers. The index holds a copy, so stages have it before the read
_PART_BYTES = 4 << 20


class Codec(NamedTuple):
    decode: Callable[[bytes], Any]
    # For a member with an entry per frame: decode just these entries, and say how many there are in all.
    pick: Callable[[bytes, Sequence[int]], tuple[Any, int]] | None = None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


RAW = Codec(bytes)
CODECS: dict[str, Codec] = {
    "txt": Codec(_text),
    "text": Codec(_text),
    "cls": Codec(int),
    "json": Codec(json.loads),
    "npy": Codec(arrays.decode),
    "npz": Codec(arrays.decode_archive),
    rle.EXTENSION: Codec(rle.decode, rle.pick),
}


def register_codec(extension: str, decode: Callable[[bytes], Any]) -> None:
    """Have every `Decode()` made from now on pass members named `*.extension` through `decode`."""
    CODECS[extension.lower().lstrip(".")] = Codec(decode)


def _read_all(file: Any) -> bytes:
    parts: list[bytes] = []
    while part := file.read(_PART_BYTES):
        check_inflated_size(len(parts) * _PART_BYTES)
        parts.append(part)
    return b"".join(parts)


def _gunzip(data: bytes | memoryview) -> bytes:
    return _read_all(gzip.GzipFile(fileobj=io.BytesIO(data)))


def _unzstd(data: bytes | memoryview) -> bytes:
    return _read_all(pa.input_stream(pa.py_buffer(data), compression="zstd"))


def _unlz4(data: bytes | memoryview) -> bytes | memoryview:
    if size := lz4.stated_size(data):
        check_inflated_size(size)
        with suppress(OSError):  # several frames, of which the first states only its own size
            return lz4.decompress(data, size)
    return _read_all(pa.input_stream(pa.py_buffer(data), compression="lz4"))


def check_inflated_size(size: int) -> None:
    if size >= MAX_INFLATED_BYTES:
        raise ValueError(f"it inflates past the limit of {MAX_INFLATED_BYTES >> 30} GiB")


COMPRESSIONS: Mapping[str, Callable[[bytes | memoryview], bytes | memoryview]] = {
    "gz": _gunzip,
    "zst": _unzstd,
    "lz4": _unlz4,
}


class Format(NamedTuple):
    extension: str
    compression: str | None


@lru_cache(maxsize=4096)
def format_of(suffix: str) -> Format:
    """`left.JSON.gz` is ("json", "gz")."""
    *rest, last = suffix.lower().split(".")
    if last in COMPRESSIONS:
        return Format(rest[-1] if rest else "", last)
    return Format(last, None)


def inflate(data: bytes | memoryview, compression: str | None) -> Any:
    return data if compression is None else guarded(COMPRESSIONS[compression], data)


def guarded(decode: Callable[..., Any], *arguments: Any) -> Any:
    """Call a decoder, taking its failure as a sign of bad data unless the fault is plainly elsewhere."""
    try:
        return decode(*arguments)
    except (BadDataError, ImportError, MemoryError, NameError, AttributeError):
        raise
    except Exception as error:
        raise BadDataError(f"it cannot be decoded ({type(error).__name__}: {error})") from error
