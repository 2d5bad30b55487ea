"""Video files, in class folders or flat."""

from collections.abc import Iterator
from pathlib import Path

from shardflow.codecs import video
from shardflow.convert.folders import read_files
from shardflow.convert.reader import Deferred, Options
from shardflow.errors import UsageError
from shardflow.shards.writer import Sample


def read(source: Path, options: Options) -> Iterator[Sample | Deferred]:
    if options.fps:
        raise UsageError("videos keep their own timing; leave out --fps, which is for folders of frames.")
    return read_files(source, video.EXTENSIONS, "video", "picture/time", options)
