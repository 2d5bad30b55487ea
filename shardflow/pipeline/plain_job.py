"""A shortcut for small samples without pictures, where planning each field costs more than loading it."""

from collections.abc import Callable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from shardflow.codecs.registry import CODECS, INDICES, RAW
from shardflow.errors import BadDataError
from shardflow.pipeline.job import Job, Room
from shardflow.sample import KEY, PADDING, Item, Kind
from shardflow.shards.layout import Layout
from shardflow.shards.names import METADATA
from shardflow.shards.record import MEMBER
from shardflow.stages.fields.opening import Decoding

MAX_BYTES = 32 << 10

# Each field's name (None for the metadata), where its entry lies in a record's table, and its decoder.
Readers = Sequence[tuple[str | None, int, Callable[[bytes], Any]]]


def plain_readers(layout: Layout, decoding: Decoding | None, suffixes: str) -> Readers | None:
    """None unless every field is one member, and is just what its codec makes of that."""
    try:
        slots = layout.arrange(suffixes).slots
    except BadDataError:
        return None
    readers = []
    for name, field, (extension, compression), positions, _ in slots:
        special = compression or extension == INDICES or field.kind not in (Kind.OPAQUE, Kind.VALUE)
        if field.axis or (decoding and special):
            return None
        is_metadata = name == METADATA and layout.schema is not None
        codec = CODECS["json"] if is_metadata else decoding.codecs.get(extension, RAW) if decoding else RAW
        readers.append((None if is_metadata else name, positions[0] * MEMBER.size, codec.decode))
    return readers


class PlainJob(Job):
    """For a chain with no stages. If anything is amiss, the general path runs, and says what."""

    __slots__ = ("open_item", "padding", "readers")

    readers: Readers
    padding: bool
    open_item: Callable[..., Item]

    def finish(self, room: Room | None, seconds: dict[str, float]) -> Any:
        (start, request), record = self.requests[0], self.origin.record
        data, metadata = request.result(), None
        item: Item = {KEY: self.key}
        try:
            for name, entry, decode in self.readers:
                offset, size, expected, _, _ = MEMBER.unpack_from(record.table, entry)
                member = bytes(data[offset - start : offset - start + size])
                if checksum(member) != expected:
                    raise BadDataError
                if name is None:
                    metadata = decode(member)
                else:
                    item[name] = decode(member)
        except Exception:
            self.plan(
                self.open_item, record, self.padding, self.origin.sample, (0, 1), None, self.origin.cycle
            )
            return super().finish(room, seconds)
        self.requests, item[PADDING] = [], self.padding
        return metadata | item if metadata else item
