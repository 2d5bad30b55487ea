"""What the index knows about one sample: where its members lie, and what is in them."""

import json
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from shardflow.codecs import arrays, picture, video
from shardflow.codecs.registry import INDICES, format_of, guarded, inflate
from shardflow.errors import BadDataError
from shardflow.sample import Span

MEMBER = struct.Struct("<QQQII")
_MEMBERS = np.dtype(
    [("offset", "<u8"), ("size", "<u8"), ("checksum", "<u8"), ("height", "<u4"), ("width", "<u4")]
)


class Member(NamedTuple):
    offset: int
    size: int
    checksum: int
    height: int  # upright; 0 unless it is a picture or a video
    width: int

    @property
    def span(self) -> Span:
        return self.offset, self.offset + self.size

    def checked(self, data: bytes | memoryview) -> bytes | memoryview:
        if checksum(data) != self.checksum:
            raise BadDataError(
                "its checksum differs, so the shard is damaged or changed after it was indexed"
            )
        return data


class Probed(NamedTuple):
    """One member's entry, before it has a place in a shard."""

    suffix: str
    size: int
    checksum: int
    height: int = 0
    width: int = 0
    details: Any = None  # a video's packed table, an array's shape or, as text, why it is unreadable


def probe(suffix: str, data: Any, *, strict: bool) -> Probed:
    """Look into a member. Unless `strict`, an unreadable one is noted, and fails when it is loaded."""
    member = Probed(suffix, len(data), checksum(data))
    extension, compression = format_of(suffix)
    try:
        if extension in picture.EXTENSIONS:
            height, width = picture.probe(bytes(inflate(data, compression)))
            return Probed(suffix, member.size, member.checksum, height, width)
        if extension in video.EXTENSIONS:
            table = video.probe(inflate(data, compression))
            return member._replace(height=table.size[0], width=table.size[1], details=table.pack())
        if extension == "npy":
            return member._replace(details=guarded(arrays.decode, inflate(data, compression)).shape)
        if extension == INDICES:
            return member._replace(details=guarded(_numbers, inflate(data, compression)))
    except BadDataError as error:
        if strict:
            raise
        return member._replace(details=str(error))
    return member


def _numbers(data: Any) -> list[int]:
    return np.array(json.loads(bytes(data)), np.int64).tolist()


class Record(NamedTuple):
    key: str
    suffixes: str  # joined by "/": one string is quick to unpack, and to look a layout up by
    table: bytes
    details: dict[int, Any]  # by the member's position
    fps: float | None  # of footage stored as frames

    @classmethod
    def of(cls, key: str, placed: Iterable[tuple[int, Probed]], fps: float | None = None) -> Self:
        """From each member's offset in the shard, and its entry."""
        suffixes, table, details = [], [], {}
        for at, (offset, (suffix, size, digest, height, width, detail)) in enumerate(placed):
            suffixes.append(suffix)
            table.append(MEMBER.pack(offset, size, digest, height, width))
            if detail is not None:
                details[at] = detail
        return cls(key, "/".join(suffixes), b"".join(table), details, fps)

    def pack(self) -> bytes:
        return msgpack.packb(self, unicode_errors="surrogateescape")

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        values = msgpack.unpackb(packed, strict_map_key=False, unicode_errors="surrogateescape")
        return tuple.__new__(cls, values)

    def member(self, position: int) -> Member:
        return tuple.__new__(Member, MEMBER.unpack_from(self.table, position * MEMBER.size))

    @property
    def members(self) -> np.ndarray:
        return np.frombuffer(self.table, _MEMBERS)

    @property
    def span(self) -> Span:
        """From the first member to the last. Members are listed in the order of their offsets."""
        last, size, _, _, _ = MEMBER.unpack_from(self.table, -MEMBER.size)
        return int.from_bytes(self.table[:8], "little"), last + size

    def detail(self, position: int) -> Any:
        detail = self.details.get(position)
        if isinstance(detail, str):
            raise BadDataError(detail)
        return detail
