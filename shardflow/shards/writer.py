"""Writes samples into a tar and its index file."""

import json
import mmap
import os
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from shardflow.errors import BadDataError, StorageError, UsageError
from shardflow.sample import Kinds, parse_kinds
from shardflow.shards.index_file import IndexBuilder
from shardflow.shards.layout import Layout
from shardflow.shards.manifest import Shard
from shardflow.shards.names import METADATA, SCHEMA_MEMBER, escape_key, escape_name, unescape
from shardflow.shards.record import Probed, Record, probe
from shardflow.shards.tar_header import tar_header

_MAP_FROM_BYTES = 64 << 20
_HELD_BYTES = 128 << 20


class Encoded(NamedTuple):
    """A member that is already in memory."""

    extension: str
    data: bytes


Content = Path | Encoded


@dataclass
class Sample:
    """One video, picture, scene or record, ready to be stored.

    A field is a file or `Encoded` bytes; a list of them, one per frame; or a dict of them by view id.
    """

    key: str
    fields: dict[str, Content | Sequence[Content] | Mapping[str, Content]]
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values; they become fields of the item
    kinds: Kinds = field(default_factory=dict)  # fields left out are opaque


class TarWriter:
    """Appends samples to an open file. A sample that cannot be read raises, and leaves the tar as it was."""

    def __init__(self, file: BinaryIO, schema: Kinds, info: Mapping[str, Any]) -> None:
        self._file, self._size = file, 0
        self._fields = {name: str(declared) for name, declared in parse_kinds(schema).items()}
        self._layout = Layout(schema)
        self._axes = {name: declared.axis for name, declared in parse_kinds(schema).items()}
        self._index = IndexBuilder()
        self._append(SCHEMA_MEMBER, json.dumps({"fields": self._fields, "info": info}).encode())

    def add(self, sample: Sample) -> None:
        if not sample.key:
            raise UsageError("a sample has an empty key; give every sample one.")
        members, total = [], 0
        for suffix, content in self._members(sample):
            try:
                entry = probe(suffix, data := bytes_of(content), strict=True)
            except (OSError, BadDataError) as error:
                raise unreadable(content, unescape(suffix), error) from None
            # All members are checked before one is written, but those of a long video are not all held.
            members.append((entry, content, data if total < _HELD_BYTES else None))
            total += entry.size
        key, placed = escape_key(sample.key), []
        for entry, content, data in members:
            data = _read_again(content, entry) if data is None else data
            placed.append((self._append(f"{key}.{entry.suffix}", data), entry))
        record = Record.of(sample.key, placed, frame_rate(sample.metadata))
        self._index.add(record, self._layout, sample.metadata)

    def finish(self, path: str, notes: dict[str, Any] | None = None) -> tuple[Shard, bytes]:
        """End the tar. Returns its manifest entry and its index file."""
        end = bytes(2 * tarfile.BLOCKSIZE)
        self._file.write(end)
        return self._index.finish(path, self._size + len(end), self._fields, notes)

    def _members(self, sample: Sample) -> Iterator[tuple[str, Content]]:
        # Metadata goes first, beside the start of the footage, so that one request often gets both.
        yield METADATA, Encoded(METADATA, json.dumps(sample.metadata).encode())
        for name, value in sample.fields.items():
            axis = self._axes.get(name)
            if name == METADATA or not name or "." in name:
                raise UsageError(
                    f"a field cannot be named {name!r}; choose a name without dots, other than json."
                )
            if isinstance(value, (Path, Encoded)) and axis != "view":
                parts = {"": value}
            elif isinstance(value, Mapping) and axis == "view":
                parts = {f"{escape_name(view)}.": content for view, content in value.items()}
            elif isinstance(value, Sequence) and not isinstance(value, Encoded) and axis == "time":
                parts = {f"{number:06d}.": content for number, content in enumerate(value)}
            else:
                raise UsageError(
                    f"field {name!r} of {sample.key!r} does not fit its kind; "
                    "a list of frames needs a kind such as picture/time, and a dict of views picture/view."
                )
            escaped = escape_name(name)
            for infix, content in parts.items():
                yield f"{escaped}.{infix}{_escape_extension(extension_of(content))}", content

    def _append(self, name: str, data: Any) -> int:
        """Write one member, and return where its bytes start."""
        header, padding = tar_header(name, len(data)), bytes(-len(data) % tarfile.BLOCKSIZE)
        self._file.write(header)
        self._file.write(data)
        self._file.write(padding)
        start = self._size + len(header)
        self._size = start + len(data) + len(padding)
        return start


def frame_rate(metadata: Mapping[str, Any]) -> float | None:
    fps = metadata.get("fps")
    return float(fps) if isinstance(fps, (int, float)) and fps > 0 else None


def extension_of(content: Content) -> str:
    return content.extension if isinstance(content, Encoded) else content.suffix[1:]


@lru_cache(maxsize=256)
def _escape_extension(extension: str) -> str:
    parts = [escape_name(part) for part in (extension.lower() or "bin").split(".")]
    return ".".join(["bin", *parts] if parts[0].isdigit() else parts)  # digits would read as a frame number


def unreadable(content: Content, member: str, error: Exception) -> BadDataError:
    name = content if isinstance(content, Path) else f"field {member}"
    return BadDataError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")


def bytes_of(content: Content) -> Any:
    if isinstance(content, Encoded):
        return content.data
    descriptor = os.open(content, os.O_RDONLY)  # a file object makes twice the system calls
    try:
        if (size := os.fstat(descriptor).st_size) >= _MAP_FROM_BYTES:
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)  # unmapped with its last reference
        data = os.read(descriptor, size + 1)
        while len(data) != size and (more := os.read(descriptor, 1 << 20)):
            data += more
        return data
    finally:
        os.close(descriptor)


def _read_again(content: Content, entry: Probed) -> Any:
    with suppress(OSError):
        if xxhash.xxh3_64_intdigest(data := bytes_of(content)) == entry.checksum:
            return data
    raise StorageError(f"{content} changed while it was being converted; run the command again.")
