"""From a sample's record to an item whose fields are pending, and on to one whose fields are values."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardflow.codecs import picture, video
from shardflow.codecs.registry import CODECS, INDICES, RAW, Codec
from shardflow.errors import BadDataError
from shardflow.sample import (
    FIELDS,
    FRAME_INDICES,
    FRAME_TIMES,
    KEY,
    NOTES,
    PER_FRAME,
    RASTERS,
    Field,
    Item,
    Size,
)
from shardflow.shards.columns import array_size
from shardflow.shards.layout import Layout, Slot
from shardflow.shards.names import METADATA
from shardflow.shards.record import Record, probe
from shardflow.stages.fields.pending import Pending, Read, resolve
from shardflow.stages.fields.stored import Blob, Pictures, Video, check_matches

_METADATA = "__metadata__"
_OPAQUE = Field()


class Decoding(NamedTuple):
    codecs: Mapping[str, Codec]
    exact: bool = False


def open_item(record: Record, layout: Layout, decoding: Decoding | None, fps: float | None = None) -> Item:
    """Without `decoding`, members stay bytes. `fps` is for frames whose rate was not stored."""
    slots, fields, main = layout.arrange(record.suffixes)
    item: Item = {KEY: record.key, FIELDS: fields, NOTES: {}}
    name = ""
    try:
        count = size = None
        if main is not None:
            name, slot = main, next(slot for slot in slots if slot.name == main)
            item[main] = _open(record, slot, decoding, None, None)
            count, size = _open_timeline(item, record, slot, record.fps or fps), _size(item[main])
        for slot in slots:
            if (name := slot.name) == METADATA and layout.schema is not None:
                item[_METADATA] = Pending(Blob(record.member(slot.positions[0]), CODECS["json"]), _OPAQUE)
            elif name != main:
                item[name] = _open(record, slot, decoding, count, None if slot.field.free else size)
    except BadDataError as error:
        raise BadDataError(f"field {name!r}: {error}") from error.__cause__
    return item


def _open_timeline(item: Item, record: Record, slot: Slot, fps: float | None) -> int | None:
    """Give an item with footage the number and time of each frame, and return how many there are."""
    if slot.field.axis != "time":
        return None
    value, times = item[slot.name], None
    if slot.format.extension in video.EXTENSIONS and not slot.series:
        stored = value.stored
        table = stored.table if isinstance(stored, Video) else _table(record, slot)
        count, times, duration = table.num_frames, table.times, table.duration
    elif (count := len(value) if type(value) is list else value.frames) is None:
        return None
    elif fps:
        times, duration = np.arange(count) / fps, count / fps
    item[FRAME_INDICES] = np.arange(count)
    item[FIELDS] = item[FIELDS] | {FRAME_INDICES: PER_FRAME, FRAME_TIMES: PER_FRAME}
    if times is not None:
        item[FRAME_TIMES], item[NOTES]["duration"] = times, duration
    return count


def _table(record: Record, slot: Slot) -> video.VideoTable:
    return video.VideoTable.unpack(record.detail(slot.positions[0]))


def _size(value: Any) -> Size | None:
    return value.size if type(value) is Pending else None


def _open(record: Record, slot: Slot, decoding: Decoding | None, count: int | None, size: Size | None) -> Any:
    """`count` and `size` are those that the field must have, where they are known."""
    field, (extension, compression), position = slot.field, slot.format, slot.positions[0]
    if slot.series:
        return _open_series(record, slot, decoding, count, size)
    member = record.member(position)
    if decoding is None:
        return Pending(Blob(member, RAW), _OPAQUE)
    if extension == INDICES:
        return np.array(record.detail(position))
    if field.kind in RASTERS and extension not in decoding.codecs:
        if extension in picture.EXTENSIONS:
            record.detail(position)
            stored: Pictures | Video = Pictures((member,), member[3:], compression, field.rgb)
            check_matches("size", stored.size, size)
            return Pending(stored, field, None, stored.size, not decoding.exact)
        if extension in video.EXTENSIONS:
            stored = Video(member, _table(record, slot), compression)
            check_matches("size", stored.size, size)
            check_matches("frame count", stored.frames, None if field.free else count)
            return Pending(stored, field, stored.frames, stored.size, not decoding.exact)
    if field.axis != "time":
        count = None
    if extension == "npy" and field.kind in RASTERS:
        shape = record.detail(position)
        size = size or array_size(shape[field.axis == "time" :])
        count = shape[0] if field.axis == "time" and count is None else count
    blob = Blob(member, decoding.codecs.get(extension, RAW), compression, count, size)
    return Pending(blob, field, count, size)


def _open_series(
    record: Record, slot: Slot, decoding: Decoding | None, count: int | None, size: Size | None
) -> Any:
    field, frames = slot.field, len(slot.positions)
    check_matches("frame count", frames, None if field.free else count)
    if decoding and field.kind in RASTERS and slot.format.extension in picture.EXTENSIONS:
        members = record.members[slot.rows]
        own = int(members["height"][0]), int(members["width"][0])
        if all(own) and (members["height"] == own[0]).all() and (members["width"] == own[1]).all():
            check_matches("size", own, size)
            stored = Pictures(members, own, slot.format.compression, field.rgb)
            return Pending(stored, field, frames, own, not decoding.exact)
    # Frames of several sizes, or not pictures: each is a field of its own.
    single = slot._replace(field=Field(field.kind, rgb=field.rgb), series=False)
    return [_open(record, single._replace(positions=(at,)), decoding, None, size) for at in slot.positions]


def load_item(
    item: Item, read: Read, allocate: Callable[[str, tuple[int, ...]], np.ndarray] | None = None
) -> Item:
    """Decode every pending field. `allocate` may provide the memory for finished pictures."""
    for name, value in item.items():
        if type(value) is Pending or type(value) is list:
            room = partial(allocate, name) if allocate and type(value) is Pending and value.fuses else None
            item[name] = resolve(METADATA if name == _METADATA else name, value, read, room)
    metadata = item.pop(_METADATA, None)
    return metadata | item if metadata else item


def hold_members(key: str, members: Mapping[str, bytes], fps: float | None = None) -> tuple[Record, Read]:
    """Index a sample that was read front to back, so that it opens as one in a shard does."""
    placed, data, offset = [], {}, 0
    for suffix, member in members.items():
        placed.append((offset, probe(suffix, member, strict=False)))
        data[offset] = memoryview(member)
        offset += len(member) + 1
    starts = np.array(list(data))

    def read(start: int, stop: int) -> memoryview:
        base = start if start in data else int(starts[np.searchsorted(starts, start) - 1])
        return data[base][start - base : stop - base]

    return Record.of(key, placed, fps), read
