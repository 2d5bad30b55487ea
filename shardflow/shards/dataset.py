"""An opened dataset. Samples are numbered from 0, shard after shard."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from cachetools import LRUCache

from shardflow.errors import BadDataError, UsageError
from shardflow.shards import index_file
from shardflow.shards.columns import common_schema, conform
from shardflow.shards.manifest import Manifest, Shard
from shardflow.shards.record import Record
from shardflow.storage import Storage, join, merge_ranges, redact

_CACHED_BLOCK_BYTES = 48 << 20
_CACHED_DIRECTORY_BYTES = 32 << 20
_OBJECT_BYTES = 100  # roughly what Python adds to each cached object
_CHUNK_ROWS = 1 << 18


class Dataset:
    """The shards of `manifest` under `root`, or the `chosen` ones, with their index under `index_root`."""

    def __init__(
        self,
        storage: Storage,
        manifest: Manifest,
        root: str,
        index_root: str | None = None,
        chosen: Sequence[bool] | None = None,
    ) -> None:
        self.storage, self.manifest, self.root = storage, manifest, root
        self.index_root = index_root or root
        self._chosen = np.ones(len(manifest.shards), bool) if chosen is None else np.array(chosen, bool)
        self.shards = [shard for shard, keep in zip(manifest.shards, self._chosen, strict=True) if keep]
        self.starts = np.cumsum([0, *(shard.samples for shard in self.shards)])
        self.num_bytes = sum(shard.size for shard in self.shards)
        self._urls: dict[int, str] = {}
        self._blocks: LRUCache = LRUCache(_CACHED_BLOCK_BYTES, _block_size)
        self._directories: LRUCache = LRUCache(_CACHED_DIRECTORY_BYTES, _directory_size)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage, self.manifest, self.root, self.index_root, self._chosen)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def sample_bytes(self) -> float:
        return self.num_bytes / max(len(self), 1)

    @cached_property
    def id(self) -> str:
        """Stands for the samples and their order, wherever they are stored."""
        return xxhash.xxh3_64_hexdigest("".join(shard.id for shard in self.shards).encode())

    def first(self, shards: int) -> Self:
        """The dataset as it was before more shards were appended."""
        chosen = self._chosen & (np.cumsum(self._chosen) <= shards)
        return type(self)(self.storage, self.manifest, self.root, self.index_root, chosen.tolist())

    def url(self, shard: int) -> str:
        if (url := self._urls.get(shard)) is None:
            url = self._urls[shard] = join(self.root, self.shards[shard].path)
        return url

    def records(self, samples: np.ndarray) -> Iterator[tuple[int, Record]]:
        """Each sample's shard and record. Ask for many at once: their blocks are fetched together."""
        shards = np.searchsorted(self.starts, samples, side="right") - 1
        ordinals = (samples - self.starts[shards]).tolist()
        places = [
            (shard, *divmod(ordinal, self.shards[shard].block_samples))
            for shard, ordinal in zip(shards.tolist(), ordinals, strict=True)
        ]
        blocks = self._load_blocks({place[:2] for place in places})
        return ((shard, Record.unpack(blocks[shard, block][at])) for shard, block, at in places)

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns of the planning index."""
        return common_schema(self._footer(path).schema_arrow for path in self.manifest.tables)

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """These columns for every sample, in order, a bounded number of rows at a time."""
        schema = pa.schema([self.schema.field(name) for name in columns])
        ends = np.cumsum([shard.samples for shard in self.manifest.shards])
        done = 0
        for path in self.manifest.tables:
            with self.storage.open(join(self.index_root, path)) as file:
                parquet = pq.ParquetFile(file, pre_buffer=False)  # or it keeps all that it has read
                present = [name for name in columns if name in parquet.schema_arrow.names]
                for batch in parquet.iter_batches(_CHUNK_ROWS, columns=present, use_threads=False):
                    rows = conform(pa.Table.from_batches([batch]), schema)
                    if not self._chosen.all():
                        shards = np.searchsorted(ends, np.arange(done, done + len(batch)), side="right")
                        rows = rows.filter(self._chosen[shards])
                    done += len(batch)
                    yield rows
        if done != ends[-1]:
            raise self._damaged(self.index_root, f"its tables have {done} rows for {ends[-1]} samples")

    def _footer(self, path: str) -> pq.ParquetFile:
        url = join(self.index_root, path)
        with self.storage.open(url) as file:
            try:
                return pq.ParquetFile(file)
            except pa.ArrowInvalid as error:
                raise self._damaged(url, str(error)) from None

    def _load_blocks(self, wanted: set[tuple[int, int]]) -> dict[tuple[int, int], list[bytes]]:
        with self._lock:
            blocks: dict[tuple[int, int], Any] = {place: self._blocks.get(place) for place in wanted}
        missing: dict[int, list[int]] = defaultdict(list)
        for (shard, number), block in blocks.items():
            if block is None:
                missing[shard].append(number)
        reads = []
        for shard, offsets in self._load_directories(list(missing)).items():
            spans = {number: (int(offsets[number]), int(offsets[number + 1])) for number in missing[shard]}
            for start, stop in merge_ranges(spans.values(), gap=0, limit=8 << 20):
                inside = {number: span for number, span in spans.items() if start <= span[0] < stop}
                reads.append((shard, start, inside, self._fetch(self.shards[shard], start, stop)))
        for shard, start, inside, read in reads:
            for number, (first, last) in inside.items():
                try:
                    data = memoryview(read.result())[first - start : last - start]
                    blocks[shard, number] = index_file.parse_block(data, self.shards[shard], number)
                except BadDataError as error:
                    raise self._damaged(self._index_url(self.shards[shard]), str(error)) from None
                self._remember(self._blocks, (shard, number), blocks[shard, number])
        return blocks

    def _load_directories(self, shards: list[int]) -> dict[int, np.ndarray]:
        with self._lock:
            directories: dict[int, Any] = {shard: self._directories.get(shard) for shard in shards}
        reads = {
            shard: self._fetch(self.shards[shard], 0, index_file.directory_size(self.shards[shard]))
            for shard, known in directories.items()
            if known is None
        }
        for shard, read in reads.items():
            try:
                directories[shard] = index_file.parse_directory(read.result())
            except BadDataError as error:
                raise self._damaged(self._index_url(self.shards[shard]), str(error)) from None
            self._remember(self._directories, shard, directories[shard])
        return directories

    def _remember(self, cache: LRUCache, key: Any, value: Any) -> None:
        if cache.getsizeof(value) <= cache.maxsize:
            with self._lock:
                cache[key] = value

    def _index_url(self, shard: Shard) -> str:
        return join(self.index_root, shard.index_path)

    def _fetch(self, shard: Shard, start: int, stop: int) -> Any:
        return self.storage.fetch(self._index_url(shard), start, stop, version=shard.id)

    @staticmethod
    def _damaged(url: str, reason: str) -> UsageError:
        return UsageError(
            f"cannot use the index at {redact(url)}: {reason}; rebuild it with `shardflow index`."
        )


def _block_size(records: list[bytes]) -> int:
    return sum(map(len, records)) + _OBJECT_BYTES * len(records)


def _directory_size(offsets: np.ndarray) -> int:
    return offsets.nbytes + _OBJECT_BYTES
