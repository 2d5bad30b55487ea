"""Makes the index of existing tars: other people's, or those of a dataset that has lost its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.convert.driver import Progress
from shardflow.errors import UsageError
from shardflow.shards.indexer import Done, Indexer
from shardflow.shards.manifest import Manifest
from shardflow.shards.tar_set import (
    Location,
    Locations,
    common_folder,
    is_folder,
    list_tars,
    paths_below,
    read_manifest,
    refuse_unfinished,
    tars_in,
)
from shardflow.storage import Storage, join, normalize, redact
from shardflow.storage.urls import is_http


@dataclass
class IndexReport:
    out: str
    samples: int = 0
    shards: int = 0
    kept_shards: int = 0  # whose index files were still right


def index(
    dataset: Locations,
    out: Location | None = None,
    *,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda phase, done, total: None,
) -> IndexReport:
    """Index a folder, pattern or list of tars, into `out` or beside them. Call it again after a crash."""
    storage = Storage(storage_options)
    root, paths, converted = _find(storage, dataset)
    report = IndexReport(root if out is None else normalize(out), shards=len(paths))
    if is_http(report.out):
        raise UsageError(f"{redact(report.out)} cannot be written to; pass --out with a folder or a bucket.")
    _protect(storage, root, paths, report.out)
    finished = 0

    def advance(done: Done) -> None:
        nonlocal finished
        finished += done.scanned + done.kept
        report.kept_shards += done.kept
        progress("Indexing", finished, len(paths))

    known_ids = {shard.path: shard.id for shard in converted.shards} if converted else {}
    manifest = Indexer(storage, root, report.out).run(paths, known_ids, advance, workers=workers, ray=ray)
    report.samples = sum(shard.samples for shard in manifest.shards)
    if not report.samples:
        raise UsageError(f"the tars in {redact(root)} hold no samples; members need names such as key.jpg.")
    manifest.write(storage, report.out)
    return report


def _find(storage: Storage, dataset: Locations) -> tuple[str, list[str], Manifest | None]:
    """The tars' folder, their paths in it and, if it is a converted dataset's, its manifest."""
    names = storage.expand(dataset)
    whole_folder = len(names) == 1 and is_folder(names[0])
    tars = [] if whole_folder else list_tars(storage, names)
    root = names[0] if whole_folder else common_folder(tars)
    manifest = _readable_manifest(storage, root)
    converted = manifest if manifest and manifest.fields is not None else None
    if converted is None:
        refuse_unfinished(storage, root)
    if whole_folder and converted:
        return root, [shard.path for shard in converted.shards], converted
    return root, paths_below(root, tars or tars_in(storage, root)), converted


def _protect(storage: Storage, root: str, paths: list[str], out: str) -> None:
    """A new manifest must not take the place of another dataset's, or leave out some of its shards."""
    if (old := _readable_manifest(storage, out)) is None:
        return refuse_unfinished(storage, out)
    named = set(paths)
    if out != root and storage.exists(join(out, old.shards[0].path)):
        raise UsageError(f"{redact(out)} holds another dataset; pass --out with a folder of its own.")
    for shard in old.shards:
        if shard.path not in named and (old.fields is not None or storage.exists(join(root, shard.path))):
            raise UsageError(
                f"the index in {redact(out)} also covers {shard.path}; name all of its tars, "
                "or pass --out with another folder."
            )


def _readable_manifest(storage: Storage, folder: str) -> Manifest | None:
    try:
        return read_manifest(storage, folder)
    except UsageError:
        return None  # damaged, and about to be replaced
