"""SA-Co/VEval and YouTube-VIS: one JSON file of videos, masklets and, if it has them, phrases."""

from collections.abc import Iterator
from pathlib import Path

from shardflow.convert.grounding import read_annotated
from shardflow.convert.reader import Deferred, Options


def read(source: Path, options: Options) -> Iterator[Deferred]:
    return read_annotated(source, options, still=False)
