"""Time and memory to the first batch, on a synthetic index of 100 million samples in 100,000 shards."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardflow as sf
from benchmarks.contender import peak_memory
from shardflow.codecs import arrays
from shardflow.convert import Encoded, Sample, convert
from shardflow.shards.manifest import Manifest, index_path
from shardflow.storage import Storage

PER_SHARD, SHARDS_PER_GROUP = 1000, 1000
CASES = {
    "plain": list,
    "Filter": lambda: [sf.Filter(pc.field("score") > 0.5)],
    "Window": lambda: [sf.Window(4, step=2)],
}


def tiny_clips(source, options):
    for number in range(PER_SHARD):
        video = Encoded("npy", arrays.encode(np.zeros((4 + number * 7 % 13, 4, 4, 3), np.uint8)))
        yield Sample(str(number), {"video": video}, {"score": 0.0}, {"video": "picture/time"})


def build(folder: Path, shards: int) -> None:
    """One real shard under many names, and a planning table with a row and a score for every sample."""
    convert(tiny_clips, folder.parent, folder, shard_size="1GB", workers=1)
    manifest = Manifest.read(storage := Storage(), str(folder))
    (real,), rows = manifest.shards, pq.read_table(folder / manifest.tables[0])
    manifest.shards = [real._replace(path=f"copy-{number:06d}.tar") for number in range(shards)]
    for shard in manifest.shards:
        (folder / shard.path).symlink_to(folder / real.path)
        (folder / index_path(shard.path)).symlink_to(folder / real.index_path)
    rows, random = pa.concat_tables([rows] * SHARDS_PER_GROUP).combine_chunks(), np.random.default_rng(0)
    with pq.ParquetWriter(folder / manifest.tables[0], rows.schema, compression="zstd") as writer:
        for _ in range(shards // SHARDS_PER_GROUP):
            scores = pa.array(random.random(len(rows)))
            writer.write_table(rows.set_column(rows.column_names.index("score"), "score", scores))
    manifest.write(storage, str(folder))


def first_batch(folder: Path, case: str, position: float) -> str:
    stages = [sf.Decode(), *CASES[case]()]
    with peak_memory(os.getpid()) as peak:
        began = time.perf_counter()
        pipeline = sf.Pipeline(
            sf.Shards(folder), *stages, batch_size=32, shuffle=True, rank=77, world_size=256
        )
        loader = sf.Loader(pipeline, workers=0)
        loader.load_state_dict(pipeline.state_at(3, int(position * len(loader))))
        assert len(next(iter(loader))["__key__"]) == 32
        seconds = time.perf_counter() - began
    return f"{seconds:5.1f} s, {peak[0] / 1e6:4.0f} MB private with the imports, {len(loader):,} steps"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_index", description=__doc__)
    parser.add_argument("--thousands-of-shards", type=int, default=100)
    shards = parser.parse_args().thousands_of_shards * SHARDS_PER_GROUP
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDFLOW_CACHE"] = f"{scratch}/cache"
        build(folder := Path(scratch, "dataset"), shards)
        print(f"{shards * PER_SHARD:,} samples. Targets: 500 MB; 10 s, or 60 s on first use of a stage.")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for case in CASES:
                for use, position in {"first use": 0.0, "resumed at 99%": 0.99}.items():
                    print(f"{case:8}{use:16}{pool.submit(first_batch, folder, case, position).result()}")


if __name__ == "__main__":
    main()
