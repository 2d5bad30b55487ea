"""A shard's index file, which a reader fetches a block at a time.

directory   where each block starts, and where the last one ends (uint64)
blocks      a checksum, then a list of packed records
receipt     a checksum, then the shard's manifest entry and planning rows, for `gather`
"""

import json
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardflow.errors import BadDataError
from shardflow.shards.columns import Row, describe, to_parquet, to_table
from shardflow.shards.layout import Layout
from shardflow.shards.manifest import Shard
from shardflow.shards.record import Record

_BLOCK_BYTES = 16 << 10
_FEW_ROWS = 256  # Parquet takes longer to start than these take to pack
_OFFSET = np.dtype("<u8")


class Receipt(NamedTuple):
    shard: Shard
    fields: dict[str, str] | None
    rows: pa.Table | list[Row]
    notes: dict[str, Any]  # whatever the writer needs to recognise its own finished work


class IndexBuilder:
    """Collects the records of one shard. A file `for_cache` is in no dataset, and may hold rows as JSON."""

    def __init__(self, *, for_cache: bool = False) -> None:
        self._for_cache = for_cache
        self._records: list[bytes] = []
        self._rows: list[Row] = []

    def add(self, record: Record, layout: Layout, metadata: Mapping[str, Any]) -> None:
        self._records.append(record.pack())
        self._rows.append(describe(record, layout, metadata))

    def finish(
        self, path: str, size: int, fields: dict[str, str] | None, notes: dict[str, Any] | None = None
    ) -> tuple[Shard, bytes]:
        """The manifest's entry for the tar at `path`, and the bytes of its index file."""
        records = self._records
        joined = b"".join(records)
        step = max(1, _BLOCK_BYTES * len(records) // max(len(joined), 1))
        shard = Shard(path, size, len(records), xxhash.xxh3_64_hexdigest(joined), step)
        blocks = [
            _sealed(records[at : at + step], int(shard.id, 16) ^ at) for at in range(0, len(records), step)
        ]
        directory = np.array([*accumulate(map(len, blocks), initial=directory_size(shard))], _OFFSET)
        receipt = _sealed([shard, fields, self._stored_rows(), notes or {}], 0)
        return shard, b"".join([directory.tobytes(), *blocks, receipt])

    def _stored_rows(self) -> bytes | str:
        if self._for_cache and len(self._rows) <= _FEW_ROWS:
            return json.dumps(self._rows)
        return to_parquet(to_table(self._rows))


def directory_size(shard: Shard) -> int:
    return (-(-shard.samples // shard.block_samples) + 1) * _OFFSET.itemsize


def parse_directory(data: bytes | memoryview) -> np.ndarray:
    offsets = np.frombuffer(data, _OFFSET).copy()
    if offsets[0] != len(data) or (offsets[1:] <= offsets[:-1]).any():
        raise BadDataError("it is damaged, or belongs to another version of the shard")
    return offsets


def parse_block(data: bytes | memoryview, shard: Shard, number: int) -> list[bytes]:
    return _unsealed(data, int(shard.id, 16) ^ number * shard.block_samples)


def parse_receipt(index_file: bytes) -> Receipt:
    blocks_start = int.from_bytes(index_file[:8], "little")
    blocks_end = int.from_bytes(index_file[max(blocks_start - 8, 0) : blocks_start], "little")
    shard, fields, rows, notes = _unsealed(memoryview(index_file)[blocks_end:], 0)
    if isinstance(rows, str):
        return Receipt(Shard(*shard), fields, json.loads(rows), notes)
    table = pq.ParquetFile(pa.BufferReader(rows)).read(use_threads=False)
    return Receipt(Shard(*shard), fields, table, notes)


def _sealed(value: list[Any], seed: int) -> bytes:
    packed = msgpack.packb(value, unicode_errors="surrogateescape")
    return xxhash.xxh3_64_digest(packed, seed) + packed


def _unsealed(data: bytes | memoryview, seed: int) -> list[Any]:
    packed = memoryview(data)[8:]
    if xxhash.xxh3_64_digest(packed, seed) != data[:8]:
        raise BadDataError("it is damaged, or belongs to another version of the shard")
    return msgpack.unpackb(packed, unicode_errors="surrogateescape")
