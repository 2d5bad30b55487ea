"""Where a Loader's CPU time goes on one core. The time inside the decoders is the floor."""

import argparse
import importlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import simplejpeg

from benchmarks.scratch import add_arguments, prepared
from shardflow.codecs import png
from shardflow.stages.fields import resampling

WORKLOADS, SECONDS = ["videos", "frames", "images", "grounding", "vace", "scenes", "clips", "manifest"], 4

spent: Counter[str] = Counter()


def timed(part: str, function: Callable) -> Callable:
    def call(*arguments, **options):
        began = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            spent[part] += time.thread_time() - began

    return call


def watch_the_libraries() -> None:
    video = importlib.import_module("shardflow.codecs.video.decode")
    decode_all, next_frame = video.decode_all, timed("decoding", next)

    def frames(*arguments) -> Iterator:
        decoded = decode_all(*arguments)
        return iter(lambda: next_frame(decoded, None), None)

    video.decode_all, video.to_rgb = frames, timed("resizing and colour", video.to_rgb)
    simplejpeg.decode_jpeg, png.decode = (
        timed("decoding", simplejpeg.decode_jpeg),
        timed("decoding", png.decode),
    )
    for antialias, kernel in resampling._BILINEAR.items():
        resampling._BILINEAR[antialias] = timed("resizing and colour", kernel)


def milliseconds(module, contender: str, folder: Path) -> dict[str, float]:
    loader = module.CONTENDERS[contender](folder, 1)
    sum(map(module.count, loader))
    spent.clear()
    items, began = 0, time.process_time()
    while (total := time.process_time() - began) < SECONDS:
        items += sum(map(module.count, loader))
    parts = {"in all": total, **spent, "the rest": total - spent.total()}
    return {part: 1000 * seconds / items for part, seconds in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.floors", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=WORKLOADS)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    watch_the_libraries()
    for workload in arguments.only:
        module = importlib.import_module(f"benchmarks.workloads.{workload}")
        with prepared(arguments, workload, module.prepare) as folder:
            for contender in module.TARGETS:
                parts = (f"{part} {ms:.3g}" for part, ms in milliseconds(module, contender, folder).items())
                print(f"{workload:10}{contender:22}ms an item: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
