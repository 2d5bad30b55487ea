"""Which tars a folder, pattern or list stands for."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import unquote

from shardflow.errors import MissingFileError, UsageError
from shardflow.shards.manifest import MANIFEST, UNFINISHED, Manifest
from shardflow.storage import Location, Storage, is_local, join, normalize, parent, redact
from shardflow.storage.urls import is_http, split_query

Locations = Location | Sequence[Location]

_TAR_NAME = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zst))?|tgz)$")
_CONVERTED_NAME = re.compile(r"/shard-\d{6,}\.tar")


def is_folder(url: str) -> bool:
    """An object store has no folders to ask about, so there the name decides."""
    return os.path.isdir(url) if is_local(url) else not _TAR_NAME.search(split_query(url)[0])


def read_manifest(storage: Storage, folder: str) -> Manifest | None:
    try:
        return Manifest.read(storage, folder)
    except MissingFileError:
        return None


def refuse_unfinished(storage: Storage, folder: str) -> None:
    if storage.exists(join(folder, UNFINISHED)):
        raise UsageError(
            f"the conversion into {redact(folder)} is unfinished; run its command again to finish it."
        )


def refuse_uncommitted(storage: Storage, tars: Sequence[str]) -> None:
    """Tars that an unfinished conversion has written so far would pass for all of its samples."""
    for folder in dict.fromkeys(parent(url) for url in tars if _CONVERTED_NAME.search(url)):
        manifest = read_manifest(storage, folder)
        committed = {join(folder, shard.path) for shard in manifest.shards} if manifest else set()
        if any(parent(url) == folder and url not in committed for url in tars):
            refuse_unfinished(storage, folder)


def list_tars(storage: Storage, url: Locations) -> list[str]:
    """In the order given. A folder stands for the tars that its manifest lists, or else for all in it."""
    tars = []
    for name in storage.expand(url):
        if not is_folder(name):
            tars.append(name)
        elif manifest := read_manifest(storage, name):
            tars += [join(name, shard.path) for shard in manifest.shards]
        else:
            tars += tars_in(storage, name)
    if not tars:
        raise UsageError("the list of tars is empty; name one or more.")
    return tars


def tars_in(storage: Storage, folder: str) -> list[str]:
    refuse_unfinished(storage, folder)
    files = [] if is_http(folder) else storage.list(folder)
    names = {url: split_query(url)[0].rpartition("/")[2] for url in files}
    if tars := [url for url, name in names.items() if _TAR_NAME.search(name) and not name.startswith(".")]:
        return tars
    raise MissingFileError(
        f"found neither {MANIFEST} nor tars in {redact(folder)}; name a dataset's folder, or its tars "
        "by a pattern such as train/{000..099}.tar."
    )


def common_folder(tars: Sequence[str]) -> str:
    shared = os.path.commonprefix([split_query(url)[0] for url in tars])  # noqa: RUF071
    return parent(f"{shared}_{split_query(tars[0])[1]}")


def paths_below(folder: str, tars: Sequence[str]) -> list[str]:
    """The paths that `join` turns back into these tars."""
    path, query = split_query(normalize(folder))
    prefix, paths = f"{path.removesuffix('/')}/", []
    for url in tars:
        own_path, own_query = split_query(url)
        if not own_path.startswith(prefix) or own_query != query:
            raise UsageError(
                f"{redact(url)} is not in the same place as the other tars, or is signed differently; "
                "give each place its own Shards and Mix them, or use Stream."
            )
        paths.append(unquote(own_path[len(prefix) :]) if is_http(url) else own_path[len(prefix) :])
    if len(set(paths)) < len(paths):
        twice = join(folder, Counter(paths).most_common(1)[0][0])
        raise UsageError(f"{redact(twice)} is named twice; name each tar once, and weight sources with Mix.")
    return paths
