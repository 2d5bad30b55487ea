"""Walks a tar front to back.

`tarfile` takes a cut between two members, or a damaged header, for the end of the archive, and spends
longer on a header than indexing spends on a JPEG.
"""

import bz2
import gzip
import io
import lzma
import mmap
import re
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from shardflow.errors import BadDataError, ShardflowError

BLOCK = tarfile.BLOCKSIZE

_ZEROS = bytes(BLOCK)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_LINKS = (tarfile.LNKTYPE, tarfile.SYMTYPE)
_WITHOUT_DATA = (*_LINKS, tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_GNU_NAMES = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_RECORD = re.compile(rb"([0-9]{1,9}) ([^=]+)=")
_MAX_EXTENSION_BYTES = 16 << 20
_MAX_PADDING_BYTES = 4 << 20
_IN_MEMORY_BYTES = 64 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
}


class Entry(NamedTuple):
    """A file or a link."""

    name: str
    offset: int
    size: int
    data: Any = None
    link: str | None = None
    symbolic: bool = False  # `link` starts from the entry's folder, and not from the top of the tar


def entries(file: Any, *, with_data: bool = True) -> Iterator[Entry]:
    """Raises BadDataError unless the tar is whole. Without data, `file` must be able to seek."""
    position, extended = 0, dict[bytes, bytes]()
    while (header := _read(file, BLOCK, position)) != _ZEROS:
        if not _is_header(header):
            raise BadDataError(f"the header at byte {position} is damaged" if position else "it is not a tar")
        position += BLOCK
        kind, size = header[156:157], _number(header[124:136])
        if kind in _PAX or kind in _GNU_NAMES:
            if size > _MAX_EXTENSION_BYTES:
                raise BadDataError(f"a header is larger than the limit of {_MAX_EXTENSION_BYTES >> 20} MiB")
            text = _read(file, size + -size % BLOCK, position)[:size]
            extended |= _pax_records(text) if kind in _PAX else {_GNU_NAMES[kind]: _text(text)}
            position += size + -size % BLOCK
            continue
        name = (extended.get(b"path") or _name(header)).decode(errors="surrogateescape")
        if kind == tarfile.GNUTYPE_SPARSE or (extended and any(b"GNU.sparse." in key for key in extended)):
            raise BadDataError(f"{name!r} is stored as a sparse file; pack it again without --sparse")
        size = 0 if kind in _WITHOUT_DATA else _number(extended[b"size"], 10) if b"size" in extended else size
        if with_data:
            data = read_member(file, size, position)
            _read(file, -size % BLOCK, position + size)
        else:
            data = None
            file.seek(min(position + size + -size % BLOCK, 1 << 43))  # file systems refuse to go much further
        if kind in _LINKS:
            link = (extended.get(b"linkpath") or _text(header[157:257])).decode(errors="surrogateescape")
            yield Entry(name, position, 0, None, link, kind == tarfile.SYMTYPE)
        elif kind in _FILES and not name.endswith("/"):
            yield Entry(name, position, size, data)
        if kind != tarfile.XGLTYPE:
            extended = {}
        position += size + -size % BLOCK
    padding = _read_up_to(file, _MAX_PADDING_BYTES)
    if extended or padding.count(0) < len(padding):
        raise BadDataError(f"it goes on after ending at byte {position}, so it is damaged or several tars")
    if len(padding) == _MAX_PADDING_BYTES:
        raise BadDataError(f"it holds only zeros from byte {position}, as an unfinished download does")


def _is_header(header: bytes) -> bool:
    try:
        stated = int(_text(header[148:156]), 8)
    except ValueError:
        return False
    # Adler-32's lower half is one more than the sum of the bytes, for as many as 256 of them.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(header[148:156])
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in header)  # some sum signed


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    if header[345] and header[257:263] == b"ustar\0":
        return _text(header[345:500]) + b"/" + _text(header[:100])
    return _text(header[:100])


def _number(field: bytes, base: int = 8) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:], "big")
    try:
        if (number := int(_text(field).strip() or b"0", base)) >= 0:
            return number
    except ValueError:
        pass
    raise BadDataError(f"a header is damaged: {field[:20]!r} is not a size")


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is `<its own length> <key>=<value>\\n`."""
    records, at = {}, 0
    while at < len(data) and data[at]:
        match = _PAX_RECORD.match(data, at)
        if not match or (at := at + int(match[1])) <= match.end() or data[at - 1 : at] != b"\n":
            raise BadDataError("an extended header is damaged")
        records[match[2]] = data[match.end() : at - 1]
    return records


def _read_up_to(file: Any, size: int) -> bytes:
    try:
        return file.read(size)
    except ShardflowError:
        raise
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the data's
            raise
        raise BadDataError(f"it is cut short or damaged ({error})") from None


def _read(file: Any, size: int, position: int) -> bytes:
    if len(data := _read_up_to(file, size)) < size:
        raise BadDataError(f"it is cut short, and ends before byte {position + size}")
    return data


def _on_disk(file: Any) -> bool:
    return isinstance(getattr(file, "raw", None), io.FileIO) and file.seekable()


def read_member(file: Any, size: int, position: int) -> Any:
    """From a file that is at `position`. A large member stays on disk: in place, or in a temporary file."""
    if size <= _IN_MEMORY_BYTES:
        return _read(file, size, position)
    if _on_disk(file):
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        file.seek(min(position + size - 1, len(whole)))
        _read(file, 1, position + size - 1)
        return whole[position : position + size]
    with tempfile.TemporaryFile() as copy:
        for start in range(0, size, 1 << 22):
            copy.write(_read(file, min(1 << 22, size - start), position + start))
        copy.flush()
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    if len(head) == BLOCK and _is_header(head):
        return None
    return next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)


def is_compressed(file: Any) -> bool:
    """Of a file that can seek, and is at its start."""
    head = file.read(BLOCK)
    file.seek(0)
    return _decompressor(head) is not None


class _Rejoined(io.RawIOBase):
    """A stream, with what has been read of it put back in front."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        data = self._head.read(len(target)) or self._rest.read(len(target))
        target[: len(data)] = data
        return len(data)


def decompressed(file: Any) -> Any:
    """The plain tar in a file that may be compressed, whatever its name, and need not be able to seek."""
    head = file.read(BLOCK)
    if (opener := _decompressor(head)) is None and _on_disk(file):
        file.seek(0)
        return file
    whole = io.BufferedReader(_Rejoined(head, file), 1 << 16)
    return io.BufferedReader(_Rejoined(b"", opener(whole)), 1 << 16) if opener else whole


def chunks(file: Any) -> Iterator[bytes]:
    """All of a decompressed file."""
    return iter(lambda: _read_up_to(file, 1 << 20), b"")
