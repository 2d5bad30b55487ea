"""Which sample, and which window of it, each item is. Worked out from the index, without reading data."""

import io
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from shardflow.pipeline.shards import Shards
from shardflow.stages.stage import Rows, Stage
from shardflow.storage import cache_home

# Above this, a table is a file that all processes on a node map, and that later runs find again.
_IN_MEMORY_SAMPLES = 1_000_000
_KEPT_TABLES = 8
_SUMMARY = "summary.json"


class Located(NamedTuple):
    samples: np.ndarray
    windows: np.ndarray
    window_counts: np.ndarray


class ItemTable:
    """Per bucket, the samples that give items, and the running total of their items.

    An array that would only count upwards is left out.
    """

    def __init__(self, sizes: Sequence[int], digest: str, arrays: dict[str, np.ndarray] | Path) -> None:
        self.sizes, self.digest, self._stored = tuple(sizes), digest, arrays
        if isinstance(arrays, Path):
            arrays = {path.stem: np.memmap(path, np.int64, "r") for path in arrays.glob("*.int64")}
        self._arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sizes, self.digest, self._stored)

    @property
    def has_windows(self) -> bool:
        return any(name.startswith("ends") for name in self._arrays)

    def locate(self, bucket: int, items: np.ndarray) -> Located:
        rows, windows, counts = items, np.zeros_like(items), np.ones_like(items)
        if (ends := self._arrays.get(f"ends{bucket}")) is not None:
            rows = np.searchsorted(ends, items, side="right")
            starts = np.where(rows > 0, ends[rows - 1], 0)
            windows, counts = items - starts, ends[rows] - starts
        samples = self._arrays.get(f"samples{bucket}")
        return Located(rows if samples is None else np.asarray(samples[rows]), windows, counts)


def build_item_table(source: Shards, planning: Sequence[Stage], buckets: int) -> ItemTable:
    if not planning:
        return ItemTable([len(source)], "", {})
    if len(source) <= _IN_MEMORY_SAMPLES:
        files: dict[str, io.BytesIO] = {}
        sizes, digest = _write(source, planning, buckets, lambda name: files.setdefault(name, io.BytesIO()))
        return ItemTable(
            sizes, digest, {name: np.frombuffer(f.getvalue(), np.int64) for name, f in files.items()}
        )
    return _shared_table(source, planning, buckets)


def _shared_table(source: Shards, stages: Sequence[Stage], buckets: int) -> ItemTable:
    home = cache_home() / "plans"
    home.mkdir(parents=True, exist_ok=True)
    keys = [stage.plan_key() for stage in stages]
    name = xxhash.xxh3_128_hexdigest(json.dumps([source.columns_id, keys]).encode())
    with FileLock(home / "lock"):
        folder = home / name
        if None in keys or not folder.exists():
            scratch = home / "scratch"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            with ExitStack() as stack:
                files: dict[str, BinaryIO] = {}

                def file(name: str) -> BinaryIO:
                    if name not in files:
                        files[name] = stack.enter_context(open(scratch / f"{name}.int64", "wb"))
                    return files[name]

                sizes, digest = _write(source, stages, buckets, file)
            (scratch / _SUMMARY).write_text(json.dumps([sizes, digest]))
            folder = home / f"{name}-{digest}" if None in keys else folder
            shutil.rmtree(scratch) if folder.exists() else scratch.rename(folder)
        os.utime(folder)
        tables = sorted(filter(Path.is_dir, home.iterdir()), key=os.path.getmtime)
        for stale in tables[:-_KEPT_TABLES]:
            shutil.rmtree(stale)
        sizes, digest = json.loads((folder / _SUMMARY).read_text())
        return ItemTable(sizes, digest, folder)


def _write(
    source: Shards, stages: Sequence[Stage], buckets: int, file: Callable[[str], BinaryIO]
) -> tuple[list[int], str]:
    """Returns the items in each bucket, and a digest of the whole."""
    available = source.column_names
    columns = {"num_frames", *(name for stage in stages for name in stage.columns(available))}
    expands = any(stage.multiplies for stage in stages)
    sizes, digests, first = [0] * buckets, [xxhash.xxh3_64(), xxhash.xxh3_64()], 0
    for table in source.scan(sorted(columns)):
        rows = Rows(table, np.ones(table.num_rows, np.int64))
        for stage in stages:
            stage.plan(rows)
        digests[0].update(rows.items.data)
        kept = np.flatnonzero(rows.items)
        if rows.bucket is not None:
            digests[1].update(rows.bucket.astype(np.int64).data)
        for bucket in range(buckets):
            own = kept if rows.bucket is None else kept[rows.bucket[kept] == bucket]
            if own.size:
                ends = sizes[bucket] + np.cumsum(rows.items[own])
                sizes[bucket] = int(ends[-1])
                file(f"samples{bucket}").write((own + first).data)
                if expands:
                    file(f"ends{bucket}").write(ends.data)
        first += table.num_rows
    return sizes, xxhash.xxh3_64_hexdigest(b"".join(digest.digest() for digest in digests))
