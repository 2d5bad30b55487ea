"""Finds one split of HoHo, among the published tars or in a converted dataset."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import BadDataError, UsageError
from shardflow.pipeline.shards import Shards
from shardflow.recipes.splits import only_split
from shardflow.sample import KEY
from shardflow.shards import hoho
from shardflow.shards.tar_set import Locations, is_folder, list_tars, read_manifest
from shardflow.stages.filter import Filter
from shardflow.storage import Storage, join, parent, redact
from shardflow.storage.urls import is_http, split_query

_PUBLISHED_KINDS = {pattern: hoho.KINDS[name] for name, pattern in (hoho.VIEWS | hoho.SHARED).items()}


def open_scenes(url: Locations, split: str | None, options: dict[str, Any]) -> tuple[Shards, list[Filter]]:
    """The source, made with these options, and the stages that keep its scenes of `split`."""
    storage = Storage(options.get("storage_options"))
    names = storage.expand(url)
    manifest = names and read_manifest(storage, names[0] if is_folder(names[0]) else parent(names[0]))
    if manifest and manifest.fields is not None:
        source = Shards(url, **options)
        return source, only_split(source, split)
    tars = list_tars(storage, [folder for name in names for folder in _split_folders(storage, name, split)])
    splits = {tar: hoho.split_of(split_query(tar)[0]) for tar in tars}
    if not (chosen := [tar for tar in tars if split in (None, splits[tar])]):
        present = ", ".join(sorted(set(filter(None, splits.values())))) or "none"
        raise UsageError(f"{redact(names[0])} has no split {split!r}; its splits are: {present}.")
    options = options | {"kinds": _PUBLISHED_KINDS | dict(options.get("kinds") or {})}
    source = Shards(chosen, **options)
    _refuse_divided_scenes(source)
    return source, []


def _split_folders(storage: Storage, url: str, split: str | None) -> list[str]:
    """The splits' folders below `url` or its `data`, or else `url` itself."""
    if not is_folder(url) or is_http(url):  # HTTP cannot list
        return [url]
    names = dict.fromkeys(filter(None, [*hoho.SPLITS, split]))
    folders = (join(url, f"{above}{name}") for above in ("data/", "") for name in names)
    return [folder for folder in folders if storage.list(folder)] or [url]


def _refuse_divided_scenes(source: Shards) -> None:
    """The index regroups within a tar. A repeated member, or a second tar, would make two partial scenes."""
    keys = pa.chunked_array([chunk for rows in source.scan([KEY]) for chunk in rows[KEY].chunks], pa.string())
    for entry in pc.value_counts(pc.replace_substring_regex(keys, "^.*/", "")).to_pylist():
        if entry["counts"] > 1:
            raise BadDataError(
                f"scene {entry['values']!r} in {source!r} has a member twice, or lies in several tars; "
                "`shardflow convert hoho` regroups it, and reports members that conflict."
            )
