"""The folder that a conversion writes to: what it already holds, and what of that may be kept."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.errors import UsageError
from shardflow.shards.index_file import Receipt, parse_receipt
from shardflow.shards.manifest import MANIFEST, UNFINISHED, Manifest, index_path
from shardflow.storage import Storage, join, parent, redact

_SHARD_FILE = re.compile(r"(?:index/)?(shard-\d{6,}\.tar)(?:\.idx)?")
_OTHER_FILE = re.compile(r"index/samples-\d{5,}-[0-9a-f]{8}\.parquet|skipped(-\d{6,})?\.jsonl")
_PARTIAL_FILE = re.compile(r"(index/)?\.[0-9a-f]{16}\.partial")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


class Destination:
    """Looking changes nothing: the folder is first touched by `begin`.

    `command` holds the arguments that decide the result. A run that repeats them continues the work.
    """

    def __init__(
        self, storage: Storage, folder: str, command: dict[str, Any], *, append: bool, overwrite: bool
    ) -> None:
        if append and overwrite:
            raise UsageError("--append keeps the dataset and --overwrite replaces it; pass only one.")
        self.storage, self.folder = storage, folder
        self.base = Manifest([], [], {})  # what the new shards are added to
        self._command = command | {"append": append}
        self._stamps: dict[str, str] = {}  # of the shards that an unfinished run planned
        self._replace = False

        marker = self._read_marker()
        has_manifest = storage.exists(join(folder, MANIFEST))
        if marker and marker["command"] == self._command:
            self._resume(marker)
        elif overwrite:
            self._replace = True
        elif append and has_manifest:
            self.base = Manifest.read(storage, folder)
        elif has_manifest:
            raise self._refusal("already holds a dataset; pass --append to add to it")
        elif marker:
            old = marker["command"]
            changed = next(name for name, value in self._command.items() if old.get(name) != value)
            raise self._refusal(
                f"holds an unfinished conversion with {changed}={old.get(changed)!r}, "
                f"not {self._command[changed]!r}; repeat that command to finish it"
            )
        elif any(map(_SHARD_FILE.fullmatch, self._files())):
            raise self._refusal("holds shards without a manifest; run `shardflow index` to use them")
        if self.base.fields is None:
            raise UsageError(
                f"{redact(folder)} holds tars that shardflow did not write; convert into another."
            )

    def begin(self, stamps: Mapping[str, str]) -> set[str]:
        """Mark the folder as unfinished, to hold shards with these stamps. Returns those it has already."""
        if self._replace:
            self._remove(UNFINISHED)
            self._remove(MANIFEST)
        files = self._files()
        valid = {path for path, stamp in stamps.items() if self._stamps.get(path) == stamp}
        finished = {path for path in valid if path in files and index_path(path) in files}
        keep = finished | {shard.path for shard in self.base.shards}
        for name in files:
            if shard := _SHARD_FILE.fullmatch(name):
                stale = shard[1] not in keep
            else:
                stale = bool(_PARTIAL_FILE.fullmatch(name) or (self._replace and _OTHER_FILE.fullmatch(name)))
            if stale:
                self._remove(name)
        base = self.base
        before = {"shards": len(base.shards), "tables": base.tables, "fields": base.fields, "info": base.info}
        marker = {"command": self._command, "base": before, "stamps": stamps}
        self.storage.write(join(self.folder, UNFINISHED), json.dumps(marker, indent=1).encode())
        return finished

    def receipts(self, paths: list[str]) -> Iterator[Receipt]:
        return (parse_receipt(self.storage.read(join(self.folder, index_path(path)))) for path in paths)

    def commit(self, manifest: Manifest) -> None:
        manifest.write(self.storage, self.folder)
        self._remove(UNFINISHED)

    def _resume(self, marker: dict[str, Any]) -> None:
        before, self._stamps = marker["base"], marker["stamps"]
        shards = (
            Manifest.read(self.storage, self.folder).shards[: before["shards"]] if before["shards"] else []
        )
        self.base = Manifest(shards, before["tables"], before["fields"], before["info"])

    def _read_marker(self) -> dict[str, Any] | None:
        url = join(self.folder, UNFINISHED)
        return json.loads(self.storage.read(url)) if self.storage.exists(url) else None

    def _files(self) -> set[str]:
        return {
            prefix + url.removeprefix(parent(url)).lstrip("/")
            for prefix in ("", "index/")
            for url in self.storage.list(join(self.folder, prefix).removesuffix("/"))
        }

    def _remove(self, name: str) -> None:
        self.storage.remove(join(self.folder, name))

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{redact(self.folder)} {reason}, or pass --overwrite to replace it.")
