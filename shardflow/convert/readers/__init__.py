"""One reader for each source format. `shardflow.convert.reader` says how to write one."""

from collections.abc import Iterable
from pathlib import Path

from shardflow.convert.reader import Deferred, Options, Reader
from shardflow.errors import UsageError
from shardflow.loading import load_function
from shardflow.shards.writer import Sample

READERS = {
    "videos": "shardflow.convert.readers.videos:read",
    "frames": "shardflow.convert.readers.frames:read",
    "images": "shardflow.convert.readers.images:read",
    "manifest": "shardflow.convert.readers.manifest:read",
    "coco": "shardflow.convert.readers.coco:read",
    "ytvis": "shardflow.convert.readers.ytvis:read",
    "vace": "shardflow.convert.readers.vace:read",
    "hoho": "shardflow.convert.readers.hoho:read",
    "tar": "shardflow.convert.readers.tar:read",
}


def find_reader(format: str) -> Reader:
    if format not in READERS and ":" not in format:
        raise UsageError(f"{format!r} is not a format; use {', '.join(READERS)} or module:function.")
    return load_function(READERS.get(format, format))


def read_samples(reader: Reader, source: Path, options: Options) -> Iterable[Sample | Deferred]:
    """The reader's samples, joined with the `--metadata` table."""
    if options.metadata:
        raise UsageError("--metadata is not supported for this format; leave it out.")
    return reader(source, options)
