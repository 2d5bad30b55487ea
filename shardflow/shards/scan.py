"""Indexes one tar, whoever wrote it, in one pass over its bytes."""

from typing import Any, BinaryIO

from shardflow.errors import UsageError
from shardflow.shards.grouping import Schema, blaming, describes_sample, group, metadata_of, take_schema
from shardflow.shards.index_file import IndexBuilder
from shardflow.shards.layout import Layout
from shardflow.shards.manifest import Shard
from shardflow.shards.record import Probed, Record, probe
from shardflow.shards.tar_reader import Entry, entries, is_compressed, read_member
from shardflow.shards.writer import frame_rate
from shardflow.storage import Storage, join, redact

MAX_COLUMNS = 256  # from a foreign shard's JSON, whose names may differ in every sample


def scan(
    storage: Storage, root: str, path: str, notes: dict[str, Any], index: IndexBuilder
) -> tuple[Shard, bytes]:
    """The manifest entry and index file of a tar. For one that shardflow wrote, both are as they were."""
    url = join(root, path)
    with storage.open(url) as file, blaming(redact(url)):
        if is_compressed(file):
            raise UsageError(
                f"{redact(url)} is compressed, so an index cannot seek in it; read it with Stream, "
                "or unpack it with `shardflow convert tar`."
            )

        def look(suffix: str, entry: Entry) -> tuple[int, Probed, Any]:
            data = data_of(file, entry)
            return entry.offset, probe(suffix, data, strict=False), data if describes_sample(suffix) else None

        schema, members = take_schema(entries(file), lambda entry: entry.data)
        samples, size = group(members, schema, look), storage.size(url)
    layout, columns = Layout(schema.fields if schema else None), set[str]()
    for key, found in samples:
        metadata = metadata_of({suffix: data for suffix, (_, _, data) in found.items() if data is not None})
        placed = sorted((each[:2] for each in found.values()), key=lambda each: each[0])
        record = Record.of(key, placed, frame_rate(metadata))
        index.add(record, layout, metadata if schema else within_limit(metadata, columns))
    return index.finish(path, size, schema.fields if schema else None, notes)


def schema_of(storage: Storage, url: str) -> Schema | None:
    """None unless shardflow wrote the tar. Only its start is read."""
    with storage.open(url) as file, blaming(redact(url)):
        if is_compressed(file):
            return None
        return take_schema(entries(file, with_data=False), lambda entry: data_of(file, entry))[0]


def data_of(file: BinaryIO, entry: Entry) -> Any:
    if entry.data is not None:
        return entry.data
    position = file.tell()
    file.seek(entry.offset)
    data = read_member(file, entry.size, entry.offset)
    file.seek(position)
    return data


def within_limit(metadata: dict[str, Any], columns: set[str]) -> dict[str, Any]:
    """The entries that are among `columns`, or that there is still room to add to them."""
    kept = {}
    for name, value in metadata.items():
        names = {f"{name}.{inner}" for inner in value} if isinstance(value, dict) else {name}
        if names <= columns or len(names | columns) <= MAX_COLUMNS:
            columns |= names
            kept[name] = value
    return kept
