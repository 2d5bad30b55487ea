"""CPU time per item in unusual cases, each beside the usual case that it should stay near."""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np

import shardflow as sf
from benchmarks import clip, labelled
from benchmarks.footage import footage, jpeg, photos, write, write_h264
from benchmarks.scratch import add_arguments, prepared
from shardflow.codecs import video
from shardflow.convert import convert

SECONDS = 2
HOUR_FRAMES = 3600 * 30
CODECS = {
    "h264": ("libx264", {"preset": "veryfast"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "open-gop=0"}),
    "av1": ("libsvtav1", {"preset": "10"}),
}


def looped(source: Path, dest: Path, frames: int) -> None:
    """The same packets again and again, with later timestamps."""
    dest.parent.mkdir(parents=True)
    with av.open(dest, "w") as output:
        stream, done = None, 0
        while done < frames:
            with av.open(source) as container:
                own = container.streams.video[0]
                stream, shift = (
                    stream or output.add_stream_from_template(own),
                    done // own.frames * own.duration,
                )
                for packet in filter(lambda packet: packet.size, container.demux(own)):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)
                done += own.frames


def prepare(corpus: Path, folder: Path) -> None:
    frames = list(footage(corpus, (360, 640), 120))
    for name, (codec, options) in CODECS.items():
        options |= {"g": "120"}
        write(folder / f"{name}/0/a.mp4", video.encode(frames, fps=30, codec=codec, options=options))
    large = video.encode(footage(corpus, (2160, 3840), 120), fps=30, options=CODECS["h264"][1])
    write(folder / "4k/0/a.mp4", large)
    write_h264(folder / "short/0/a.mp4", footage(corpus, (180, 320), 250))
    looped(folder / "short/0/a.mp4", folder / "hour/0/a.mp4", HOUR_FRAMES)
    for name in [*CODECS, "4k", "short", "hour"]:
        labelled.multiply(folder / name, folder / f"{name}-source", 2 if name == "hour" else 8)
        convert("videos", folder / f"{name}-source", folder / f"{name}-shards")
    for label, photo in enumerate(photos(corpus, (375, 500))):
        write(folder / f"photos/{label}/a.jpg", jpeg(photo))
    labelled.multiply(folder / "photos", folder / "images", 250)
    convert("images", folder / "images", folder / "images-shards")
    convert("images", folder / "images", folder / "many-shards", shard_size=1)


def endless(loader: sf.Loader) -> Iterator[int]:
    while True:
        yield from (len(batch["__key__"]) for batch in loader)


def milliseconds(make: Callable[[], sf.Pipeline]) -> tuple[float, float]:
    """To the first batch, and CPU time for each item, the first batch's included."""
    began, cpu = time.perf_counter(), time.process_time()
    loader = sf.Loader(make(), workers=0)
    items = next(sizes := endless(loader))
    first = time.perf_counter() - began
    while time.perf_counter() - began < SECONDS or items < 8 * loader.stats.items / loader.stats.batches:
        items += sum(islice(sizes, 1))
    return first * 1e3, (time.process_time() - cpu) / items * 1e3


def cases(folder: Path) -> dict[str, dict[str, Callable[[], sf.Pipeline]]]:
    """In each group, the first is the usual one."""

    def clips(
        name: str, *window: sf.Stage, shuffle: bool = True, batch: int = 4
    ) -> Callable[[], sf.Pipeline]:
        stages = [*window, *clip.stages(False)]
        return lambda: sf.Pipeline(
            sf.Shards(folder / f"{name}-shards"), *stages, batch_size=batch, shuffle=shuffle
        )

    def stills(source: Callable, *stages: sf.Stage, batch: int = 64) -> Callable[[], sf.Pipeline]:
        return lambda: sf.Pipeline(source(), *stages, batch_size=batch, shuffle=True)

    def shards() -> sf.Shards:
        return sf.Shards(folder / "images-shards")

    crop = sf.Decode(), sf.Augment(sf.RandomResizedCrop(224))
    tars = f"{folder}/images-shards/*.tar"
    return {
        "640x360 clips": {
            "H.264": clips("h264"),
            "HEVC": clips("hevc"),
            "AV1": clips("av1"),
            "4K H.264 (36 times the pixels)": clips("4k"),
            "a window at every frame, shuffled": clips("h264", sf.Window(32, step=1)),
            "the same in order, batch 16": clips("h264", sf.Window(32, step=1), shuffle=False, batch=16),
        },
        "320x180 clips": {"8 seconds long": clips("short"), "an hour long": clips("hour")},
        "images": {
            "batch 64": stills(shards, *crop),
            "batch 1": stills(shards, *crop, batch=1),
            "batch 1,024": stills(shards, *crop, batch=1024),
            "10,000 shards of one sample": stills(lambda: sf.Shards(folder / "many-shards"), *crop),
            "Mix of 8": stills(lambda: sf.Mix([sf.Pipeline(shards(), *crop) for _ in range(8)], np.ones(8))),
            "Bucket": stills(shards, sf.Decode(), sf.Bucket(sizes=[(192, 256), (256, 192), (224, 224)])),
            "Stream": stills(lambda: sf.Stream(tars), *crop),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description=__doc__)
    add_arguments(parser)
    with prepared(parser.parse_args(), "cliffs", prepare) as folder:
        for title, group in cases(folder).items():
            print(f"\n{title:40}{'CPU ms an item':>16}{'over the first':>16}{'ms to a batch':>16}")
            usual = None
            for name, make in group.items():
                first, each = milliseconds(make)
                usual = usual or each
                print(f"  {name:38}{each:16.2f}{each / usual:15.2f}x{first:16.0f}", flush=True)


if __name__ == "__main__":
    main()
