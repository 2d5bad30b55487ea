"""Videos stored as folders of numbered pictures: `video/0001.jpg`, or `class/video/0001.jpg`."""

import fnmatch
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from shardflow.codecs import picture
from shardflow.convert.folders import class_metadata, walk
from shardflow.convert.reader import Deferred, Options
from shardflow.shards.names import natural_order
from shardflow.shards.writer import Sample

_NUMBER = re.compile(r"[0-9]+")
_FRAME_NUMBER = re.compile(r"([0-9]+)[^0-9]*\.\w+$")


def read(source: Path, options: Options) -> Iterator[Sample | Deferred]:
    # The tree is listed twice, since the names of all frames may not fit in memory.
    quietly = Options(dest=options.dest, skip_bad=True)
    class_names = {_class_name(folder.parts) for folder in walk(source, picture.EXTENSIONS, quietly)}
    metadata = class_metadata(list(class_names), options)
    pattern = options.settings.get("frames")
    timing = {"fps": float(options.fps)} if options.fps else {}
    for folder in walk(source, picture.EXTENSIONS, options):
        key = "/".join(folder.parts) or source.name
        if not (names := sorted(fnmatch.filter(folder.media, pattern or "*"), key=natural_order)):
            options.drop(key, f"it has no picture named {pattern}")
            continue
        if not pattern and (twins := _twins(names)):
            options.reject(
                folder.path,
                f"{twins[0]} and {twins[1]} seem to be one frame of two sequences, and no "
                "--set frames=PATTERN (such as img_*.jpg, or * for all) chooses between them",
            )
            continue
        if gap := _first_gap(names):
            options.warn(f"{folder.path} has a gap in its frame numbers, between {gap[0]} and {gap[1]}.")
        yield Sample(
            key,
            {"video": [folder.path / name for name in names]},
            metadata[_class_name(folder.parts)] | timing,
            {"video": "picture/time"},
        )


def _class_name(parts: tuple[str, ...]) -> str | None:
    return parts[0] if len(parts) > 1 else None


def _twins(names: list[str]) -> tuple[str, str] | None:
    """Two names with the same numbers, such as `img_1.jpg` and `flow_x_1.jpg`, or `1.jpg` and `1.png`."""
    seen: dict[tuple[str, ...], str] = {}
    for name in names:
        if (numbers := tuple(_NUMBER.findall(name))) and seen.setdefault(numbers, name) != name:
            return seen[numbers], name
    return None


def _first_gap(names: list[str]) -> tuple[str, str] | None:
    """The first two neighbours that are further apart than others are. Frames 0, 5, 10 have no gap."""
    numbered = [(int(match[1]), name) for name in names if (match := _FRAME_NUMBER.search(name))]
    steps = [(b - a, before, after) for (a, before), (b, after) in pairwise(numbered) if b > a]
    usual = min((step for step, _, _ in steps), default=1)
    return next(((before, after) for step, before, after in steps if step > usual), None)
