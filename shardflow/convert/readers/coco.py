"""COCO: one JSON file of images, categories and objects, or of images that each name a phrase."""

from collections.abc import Iterator
from pathlib import Path

from shardflow.convert.grounding import read_annotated
from shardflow.convert.reader import Deferred, Options


def read(source: Path, options: Options) -> Iterator[Deferred]:
    return read_annotated(source, options, still=True)
