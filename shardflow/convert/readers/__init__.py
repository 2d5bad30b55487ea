"""One reader for each source format. `shardflow.convert.reader` says how to write one."""

from collections.abc import Callable, Iterable
from functools import partial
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
# These read a tree of folders, or take a list as their source and the tree as --root.
_FOLDER_READERS = {READERS[format].partition(":")[0] for format in ("videos", "frames", "images")}


def find_reader(format: str) -> Reader:
    if format not in READERS and ":" not in format:
        raise UsageError(f"{format!r} is not a format; use {', '.join(READERS)} or module:function.")
    return load_function(READERS.get(format, format))


def read_samples(reader: Reader, source: Path, options: Options) -> Iterable[Sample | Deferred]:
    """The reader's samples, joined with the `--metadata` table."""
    of_folders = getattr(reader, "__module__", None) in _FOLDER_READERS
    base = source if source.is_dir() and not options.root else options.root or source.parent
    read: Callable[[Options], Iterable[Sample | Deferred]] = partial(reader, base if of_folders else source)
    if not options.metadata and (not of_folders or base == source):
        return read(options)
    from shardflow.convert.join import join_table  # the table readers are slow to import
    from shardflow.convert.label_lists import MEDIA_EXTENSION

    if of_folders and base != source:
        if MEDIA_EXTENSION.search(source.name):
            raise UsageError(
                f"{source} is a single file; name the folder that holds the files, or a list of them."
            )
        read = partial(join_table, read, source, base, classes=True, selects=True)
    if options.metadata:
        read = partial(join_table, read, options.metadata, base, classes=of_folders, selects=False)
    return read(options)
