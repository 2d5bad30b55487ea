"""Videos stored as folders of numbered pictures: `video/0001.jpg`, or `class/video/0001.jpg`."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from shardflow.codecs import picture
from shardflow.convert.folders import class_metadata, walk
from shardflow.convert.reader import Deferred, Options
from shardflow.shards.names import natural_order
from shardflow.shards.writer import Sample

_FRAME_NUMBER = re.compile(r"([0-9]+)[^0-9]*\.\w+$")


def read(source: Path, options: Options) -> Iterator[Sample | Deferred]:
    # The tree is listed twice, since the names of all frames may not fit in memory.
    quietly = Options(dest=options.dest, skip_bad=True)
    class_names = {_class_name(folder.parts) for folder in walk(source, picture.EXTENSIONS, quietly)}
    metadata = class_metadata(list(class_names), options)
    timing = {"fps": float(options.fps)} if options.fps else {}
    for folder in walk(source, picture.EXTENSIONS, options):
        names = sorted(folder.media, key=natural_order)
        if gap := _first_gap(names):
            options.warn(f"{folder.path} has a gap in its frame numbers, between {gap[0]} and {gap[1]}.")
        yield Sample(
            "/".join(folder.parts) or source.name,
            {"video": [folder.path / name for name in names]},
            metadata[_class_name(folder.parts)] | timing,
            {"video": "picture/time"},
        )


def _class_name(parts: tuple[str, ...]) -> str | None:
    return parts[0] if len(parts) > 1 else None


def _first_gap(names: list[str]) -> tuple[str, str] | None:
    """The first two neighbours that are further apart than others are. Frames 0, 5, 10 have no gap."""
    numbered = [(int(match[1]), name) for name in names if (match := _FRAME_NUMBER.search(name))]
    steps = [(b - a, before, after) for (a, before), (b, after) in pairwise(numbered) if b > a]
    usual = min((step for step, _, _ in steps), default=1)
    return next(((before, after) for step, before, after in steps if step > usual), None)
