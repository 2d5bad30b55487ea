"""From what a user names to an opened dataset."""

import json
import logging
import multiprocessing
import os
import shutil
from collections.abc import Sequence

import xxhash
from filelock import FileLock

from shardflow.errors import BadDataError, MissingFileError, UsageError
from shardflow.shards.dataset import Dataset
from shardflow.shards.manifest import FORMAT_VERSION, Manifest, index_path
from shardflow.shards.tar_set import (
    Location,
    Locations,
    common_folder,
    is_folder,
    list_tars,
    paths_below,
    read_manifest,
    refuse_uncommitted,
)
from shardflow.storage import Storage, cache_home, is_local, join, normalize, parent, redact
from shardflow.storage.local import explained

__all__ = ["Location", "open_dataset"]

_log = logging.getLogger("shardflow")

# Below both of these, starting worker processes takes longer than they save.
_PARALLEL_BYTES = 256 << 20
_PARALLEL_TARS = 1000
_CHOICES = "manifests"


def open_dataset(
    storage: Storage, url: Locations, index: Location | None = None, *, as_indexed: bool = False
) -> Dataset:
    """`url` is a folder, a brace pattern, a glob or a list. Local tars without an index get one.

    With `as_indexed`, nothing is indexed and changes are left for the caller to find.
    """
    dataset = _find(storage, url, index, as_indexed)
    # Other programs append to their tars, and no checksum would show that samples are being missed.
    if not as_indexed and dataset.manifest.fields is None and is_local(dataset.root):
        for number, shard in enumerate(dataset.shards):
            if storage.size(dataset.url(number)) != shard.size:
                raise BadDataError(
                    f"{dataset.url(number)} has changed since it was indexed; "
                    "restore it, or run `shardflow index` again."
                )
    return dataset


def _find(storage: Storage, url: Locations, index: Location | None, as_indexed: bool) -> Dataset:
    index_root = None if index is None else normalize(index)
    manifest = None if index_root is None else read_manifest(storage, index_root)
    if index_root and not manifest:
        raise MissingFileError(
            f"there is no finished index in {redact(index_root)}; make one with `shardflow index --out`."
        )
    names = storage.expand(url)
    whole_folder = len(names) == 1 and is_folder(names[0])
    if whole_folder and (manifest := manifest or read_manifest(storage, names[0])):
        first = manifest.shards[0].path  # of an index kept elsewhere, it may start from a folder further up
        if not index_root or "/" not in first or storage.exists(join(names[0], first)):
            return Dataset(storage, manifest, names[0], index_root)
    tars = list_tars(storage, names)
    root = common_folder(tars)
    paths = paths_below(root, tars)
    if manifest := manifest or read_manifest(storage, root):
        if (dataset := _subset(storage, manifest, root, tars, index_root)) is not None:
            return dataset
        if index_root:
            listed = {shard.path for shard in manifest.shards}
            absent = next(tar for tar, path in zip(tars, paths, strict=True) if path not in listed)
            raise UsageError(
                f"the index in {redact(index_root)} does not cover {redact(absent)}; "
                "run `shardflow index --out` on all the tars."
            )
    refuse_uncommitted(storage, tars)
    if not is_local(root):
        storage.size(tars[0])  # a wrong URL is the likelier mistake
        raise UsageError(
            f"the tars in {redact(root)} have no index; make one with `shardflow index DATASET --out URL` "
            "and pass it as index=, or read them front to back with Stream."
        )
    return _from_cache(storage, root, paths, as_indexed)


def _subset(
    storage: Storage, manifest: Manifest, root: str, tars: Sequence[str], index_root: str | None
) -> Dataset | None:
    """These tars, if the manifest has them all. An index kept elsewhere may be of a folder further up."""
    listed = {shard.path for shard in manifest.shards}
    while not (paths := set(paths_below(root, tars))) <= listed:
        if index_root is None or parent(root) == root:
            return None
        root = parent(root)
    return Dataset(storage, manifest, root, index_root, [shard.path in paths for shard in manifest.shards])


def _from_cache(storage: Storage, root: str, paths: list[str], as_indexed: bool) -> Dataset:
    """The tars of a folder share their index files, and each choice of them has a manifest of its own."""
    home = str(cache_home() / "tars" / _digest([FORMAT_VERSION, os.path.realpath(root)]))
    tars = [(path, storage.stamp(join(root, path))) for path in paths]
    if (manifest := read_manifest(storage, _choice(storage, home, tars))) is None:
        if as_indexed:
            raise UsageError(f"the tars in {root} have no index, or have changed; run `shardflow index`.")
        with explained("write", home):
            os.makedirs(home, exist_ok=True)
        with FileLock(join(home, "lock")):
            if (manifest := read_manifest(storage, _choice(storage, home, tars))) is None:
                manifest = _index(storage, root, paths, home)
                manifest.write(storage, _choice(storage, home, tars))
    return Dataset(storage, manifest, root, home)


def _choice(storage: Storage, home: str, tars: list[tuple[str, str]]) -> str:
    """Where the manifest of these stamped tars is kept. It is not found once an index file is lost or cut."""
    try:
        sizes = [storage.size(join(home, index_path(path))) for path, _ in tars]
    except MissingFileError:
        sizes = []
    return join(home, f"{_CHOICES}/{_digest([tars, sizes])}")


def _index(storage: Storage, root: str, paths: list[str], home: str) -> Manifest:
    from shardflow.shards.indexer import Done, Indexer  # the process pool is slow to import

    size = sum(storage.size(join(root, path)) for path in paths)
    large = size > _PARALLEL_BYTES or len(paths) > _PARALLEL_TARS
    if large:
        _log.warning("indexing %d tars (%.1f GB) in %s, once, into %s", len(paths), size / 1e9, root, home)
    parallel = large and not multiprocessing.current_process().daemon  # which may not have children

    def forget_others(done: Done) -> None:
        if done.scanned:  # they may rest on the index files just replaced, and are quick to make again
            shutil.rmtree(join(home, _CHOICES), ignore_errors=True)

    indexer = Indexer(storage, root, home, for_cache=True)
    return indexer.run(paths, {}, forget_others, workers=None if parallel else 1)


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
