"""Gathers the planning rows of finished shards into a dataset's Parquet files."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import pyarrow as pa
import xxhash

from shardflow.shards.columns import Row, common_schema, conform, to_parquet, to_table
from shardflow.shards.index_file import Receipt
from shardflow.shards.manifest import Manifest
from shardflow.storage import Storage, join

_TABLE_BYTES = 64 << 20
_TABLE_ROWS = 1_000_000
_LISTED_ROW_BYTES = 1024  # roughly, as a dict


def table_digest(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:8]


def gather(storage: Storage, folder: str, receipts: Iterable[Receipt], manifest: Manifest) -> Manifest:
    """Write the planning tables of finished shards. Returns `manifest` with them added, for you to write."""
    shards, tables = list(manifest.shards), list(manifest.tables)
    fields = manifest.fields
    waiting: list[pa.Table | list[Row]] = []
    count = size = 0

    def flush() -> None:
        data = _parquet(list(_as_tables(waiting)))
        # Named by content, so that a job which is reading an earlier version never meets a changed file.
        tables.append(f"index/samples-{len(tables):05d}-{table_digest(data)}.parquet")
        storage.write(join(folder, tables[-1]), data)
        waiting.clear()

    for receipt in receipts:
        shards.append(receipt.shard)
        waiting.append(rows := receipt.rows)
        if receipt.fields is not None:
            fields = (fields or {}) | receipt.fields
        count += len(rows)
        size += len(rows) * _LISTED_ROW_BYTES if isinstance(rows, list) else rows.nbytes
        if count >= _TABLE_ROWS or size >= _TABLE_BYTES:
            flush()
            count = size = 0
    if waiting:
        flush()
    return Manifest(shards, tables, fields, manifest.info)


def _as_tables(parts: list[pa.Table | list[Row]]) -> Iterator[pa.Table]:
    for listed, run in groupby(parts, lambda part: isinstance(part, list)):
        same = list(run)
        yield from [to_table(list(chain.from_iterable(same)))] if listed else same


def _parquet(tables: list[pa.Table]) -> bytes:
    schema = common_schema(table.schema for table in tables)
    alike = (table if table.schema == schema else conform(table, schema) for table in tables)
    return to_parquet(pa.concat_tables(alike))
