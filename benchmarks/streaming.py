"""Streaming from MinIO, which must be on the path, through a proxy that adds 30 ms to each request."""

import argparse
import importlib
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import s3fs
import xxhash

import shardflow as sf
from benchmarks import clip, labelled, peers
from benchmarks.scratch import add_arguments, prepared
from benchmarks.workloads import frames, images
from shardflow.convert import convert
from shardflow.pipeline.plan import Share
from shardflow.pipeline.stats import Stats
from tests.fault_proxy import fault_proxy
from tests.servers import new_bucket, s3_server

LATENCY, LINK_BYTES, ROUNDS = 0.03, 25e6, 3
WORKLOADS = {"videos": clip, "frames": clip, "images": images}
IMAGE_COPIES = 320  # 12,800 images: a run of neighbours is cut short in a dataset of a few thousand


def loader_for(name: str, url: str | Path, **options) -> sf.Loader:
    stages, batch = WORKLOADS[name].stages(False), WORKLOADS[name].BATCH
    return sf.Loader(sf.Pipeline(sf.Shards(url, **options), *stages, batch_size=batch, shuffle=True))


def needed_bytes(loader: sf.Loader, epoch: int) -> int:
    """Of the chosen frames, or of the packets that they depend on, and of the sample's small members."""
    with closing(loader.pipeline.work.plan.steps(Share(epoch, 0, 1, loader.pipeline.topology))) as steps:
        return sum(stop - start for jobs in steps for job in jobs for start, stop in job.spans)


def run_epoch(loader: sf.Loader, epoch: int, digest: bool = False) -> tuple[int, float, float, int]:
    """Items, CPU seconds, wall seconds, and a digest of the pixels."""
    loader.set_epoch(epoch)
    items, pixels, cpu, wall = 0, xxhash.xxh3_64(), time.process_time(), time.perf_counter()
    for batch in loader:
        items += len(batch["label"])
        if digest:
            pixels.update(batch.get("video", batch.get("image")).numpy())
    return items, time.process_time() - cpu, time.perf_counter() - wall, pixels.intdigest()


def compare(name: str, shards: Path, url: str, options: dict, proxy) -> None:
    local, remote = loader_for(name, shards), loader_for(name, url, storage_options=options)
    proxy.configure(latency=LATENCY)
    proxy.reset_counts()
    items = run_epoch(remote, 0)[0]
    print(f"\n{name}: {items:,} items an epoch")
    print(
        f"  bytes fetched over bytes needed: {proxy.bytes_sent() / needed_bytes(local, 0):.3f} (at most 1.15)"
    )
    print(f"  items per request, index included: {items / proxy.requests():.2f} (images: at least 8)")
    remote.stats = Stats()
    turns = [(run_epoch(local, epoch), run_epoch(remote, epoch)) for epoch in range(1, 1 + ROUNDS)]
    cpu, wall = (median(own[at] / theirs[at] for own, theirs in turns) for at in (1, 2))
    print(f"  share of local throughput: {cpu:.2f} per CPU second (at least 0.8), {wall:.2f} by the clock")
    waiting, decoding = remote.stats.seconds["read"], remote.stats.seconds["decode"]
    print(f"  share of the decoders' time spent waiting for bytes: {waiting / (waiting + decoding):.0%}")

    proxy.configure(latency=LATENCY, fault_rate=0.1)
    proxy.reset_counts()
    same = run_epoch(remote, 9, digest=True)[3] == run_epoch(local, 9, digest=True)[3]
    print(
        f"  with {proxy.faults_injected()} of {proxy.requests()} requests failing, identical batches: {same}"
    )

    proxy.configure(latency=LATENCY)
    with tempfile.TemporaryDirectory() as cache:
        run_epoch(cached := loader_for(name, url, storage_options=options, cache=cache), 0)
        proxy.reset_counts()
        run_epoch(cached, 1)
        print(
            f"  shard bytes fetched in a second epoch with a cache: {proxy.bytes_sent('.tar'):,}", flush=True
        )


def clips_per_second(batches: Iterable) -> float:
    began = time.perf_counter()
    return sum(map(labelled.count, batches)) / (time.perf_counter() - began)


def on_a_slow_link(folder: Path, bucket, proxy, store: s3fs.S3FileSystem) -> None:
    options = bucket.through(proxy).options
    store.put(f"{folder}/tars/*.tar", f"{bucket.url}/tars/")
    signed = [s3fs.S3FileSystem(**options).sign(tar, 3600) for tar in store.glob(f"{bucket.url}/tars/*.tar")]
    proxy.configure(latency=LATENCY, bandwidth=LINK_BYTES)
    ours = clips_per_second(loader_for("frames", f"{bucket.url}/frames", storage_options=options))
    decode = partial(frames.with_torchvision, fixed=False)
    theirs = clips_per_second(peers.webdataset(folder, 2, decode, clip.BATCH, signed))
    print(
        f"  clips a second at 25 MB/s: {ours:.1f}, webdataset {theirs:.2f}: {ours / theirs:.1f}x (at least 8)"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The given buffer is not writable")  # from the peer's decoder
    if not shutil.which("minio"):
        sys.exit("minio is not on the path.")
    with s3_server() as endpoint, fault_proxy(endpoint, own_process=True) as proxy:
        bucket = new_bucket(endpoint)
        store = s3fs.S3FileSystem(**bucket.options)
        for name in arguments.only:
            prepare = importlib.import_module(f"benchmarks.workloads.{name}").prepare
            with (
                prepared(arguments, name, prepare) as folder,
                tempfile.TemporaryDirectory(dir=folder) as more,
            ):
                shards = folder / "shards"
                if name == "images":
                    labelled.multiply(folder / "distinct", Path(more, "source"), IMAGE_COPIES)
                    convert("images", Path(more, "source"), shards := Path(more, "shards"))
                store.put(str(shards), f"{bucket.url}/{name}", recursive=True)
                compare(name, shards, f"{bucket.url}/{name}", bucket.through(proxy).options, proxy)
                if name == "frames":
                    on_a_slow_link(folder, bucket, proxy, store)


if __name__ == "__main__":
    main()
