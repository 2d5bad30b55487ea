"""Still pictures, in class folders or flat."""

from collections.abc import Iterator
from pathlib import Path

from shardflow.codecs import picture
from shardflow.convert.folders import read_files
from shardflow.convert.reader import Deferred, Options
from shardflow.shards.writer import Sample


def read(source: Path, options: Options) -> Iterator[Sample | Deferred]:
    return read_files(source, picture.EXTENSIONS, "image", "picture", options)
