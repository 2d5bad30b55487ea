"""The folder that a conversion writes to: what it already holds, and what of that may be kept."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

from shardflow.convert.reader import Skipped
from shardflow.errors import MissingFileError, StorageError, UsageError
from shardflow.shards.index_file import Receipt, parse_receipt
from shardflow.shards.manifest import MANIFEST, UNFINISHED, Manifest, index_path
from shardflow.storage import Storage, is_local, join, parent, redact

_SHARD = re.compile(r"shard-(\d{6,})\.tar")
_OWN_FILE = re.compile(
    rf"{_SHARD.pattern}|index/({_SHARD.pattern}\.idx|samples-\d+-\w+\.parquet)|(index/)?\.\w{{16}}\.partial"
)
_SKIPPED_LIST = re.compile(r"skipped(-\d{6,})?\.jsonl")
_REMOTE_READS = 32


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
        self._command = command | {"append": append}
        self._marker: dict[str, Any] = {}  # what `begin` wrote

        has_manifest = storage.exists(join(folder, MANIFEST))
        # What the new shards are added to.
        self.base = Manifest.read(storage, folder) if append and has_manifest else Manifest([], [], {})
        if self.base.fields is None:
            raise UsageError(
                f"{redact(folder)} holds tars that shardflow did not write; convert into another."
            )
        listed = {shard.path for shard in self.base.shards}
        self._first = max((int(match[1]) + 1 for match in map(_SHARD.fullmatch, listed) if match), default=0)

        marker = self._read_marker()
        if marker and has_manifest and (overwrite or marker["first_shard"] != self._first):
            marker = None  # it speaks of another version of the dataset
        resuming = marker is not None and marker["command"] == self._command
        self._stamps: dict[str, str] = marker["stamps"] if marker and resuming else {}
        self._replace = overwrite and not resuming
        self._committed = has_manifest and not append and not overwrite
        if resuming or overwrite:
            return
        if self._committed:
            raise self._holds_dataset()
        if marker and not has_manifest:
            old = marker["command"]
            changed = next(name for name, value in self._command.items() if old.get(name) != value)
            raise self._refusal(
                f"holds an unfinished conversion with {changed}={old.get(changed)!r}, "
                f"not {self._command[changed]!r}; repeat that command to finish it"
            )
        # An append takes the place of any other that is unfinished.
        if any(map(_SHARD.fullmatch, self._files() - listed - set(marker["stamps"] if marker else ()))):
            raise self._refusal("holds shards without a manifest entry; run `shardflow index` to use them")

    def new_names(self) -> Iterator[str]:
        return (f"shard-{number:06d}.tar" for number in count(self._first))

    def begin(self, stamps: Mapping[str, str]) -> set[str]:
        """Mark the folder as unfinished, to hold shards with these stamps. Returns those it has already."""
        if self._committed and stamps != self._stamps:  # the last run ended just after its commit
            raise self._holds_dataset()
        if self._replace:
            self._remove(UNFINISHED)
            self._remove(MANIFEST)
        files = self._files()
        valid = {path for path, stamp in stamps.items() if self._stamps.get(path) == stamp}
        finished = {path for path in valid if path in files and index_path(path) in files}
        if not self._committed:
            self._sweep(files, self.base, finished)
        for name in filter(_SKIPPED_LIST.fullmatch, files if self._replace else ()):
            self._remove(name)
        self._marker = {"command": self._command, "first_shard": self._first, "stamps": stamps}
        self.storage.write(join(self.folder, UNFINISHED), json.dumps(self._marker, indent=1).encode())
        return finished

    def receipts(self, paths: list[str]) -> Iterator[Receipt]:
        def read(path: str) -> Receipt:
            return parse_receipt(self.storage.read(join(self.folder, index_path(path))))

        self._check_alone()
        step = 1 if is_local(self.folder) else _REMOTE_READS
        with ThreadPoolExecutor(step) as threads:
            for at in range(0, len(paths), step):
                yield from threads.map(read, paths[at : at + step])

    def write_skipped(self, skipped: list[Skipped]) -> str | None:
        """Returns the list's URL, unless it is empty. Each append has a list of its own."""
        name = f"skipped-{self._first:06d}.jsonl" if self._first else "skipped.jsonl"
        if not skipped:
            self._remove(name)
            return None
        lines = "".join(f"{json.dumps(each._asdict())}\n" for each in skipped)
        self.storage.write(url := join(self.folder, name), lines.encode())
        return url

    def commit(self, manifest: Manifest) -> None:
        self._check_alone()
        self._sweep(self._files(), manifest)  # such as what a lost machine was writing
        if manifest is not self.base:
            manifest.write(self.storage, self.folder)
        self._remove(UNFINISHED)

    def _sweep(self, files: set[str], manifest: Manifest, finished: Collection[str] = ()) -> None:
        tars = {*finished, *(shard.path for shard in manifest.shards)}
        for name in filter(_OWN_FILE.fullmatch, files - {*tars, *map(index_path, tars), *manifest.tables}):
            self._remove(name)

    def _check_alone(self) -> None:
        if self._read_marker() != self._marker:
            raise StorageError(
                f"another conversion has written to {redact(self.folder)} meanwhile; run one at a time."
            )

    def _read_marker(self) -> dict[str, Any] | None:
        try:
            marker = json.loads(self.storage.read(join(self.folder, UNFINISHED)))
            return {name: marker[name] for name in ("command", "first_shard", "stamps")}
        except (MissingFileError, ValueError, KeyError, TypeError):
            return None  # any shards that it spoke of are then refused as unknown

    def _files(self) -> set[str]:
        return {
            prefix + url.removeprefix(parent(url)).lstrip("/")
            for prefix in ("", "index/")
            for url in self.storage.list(join(self.folder, prefix).removesuffix("/"))
        }

    def _remove(self, name: str) -> None:
        self.storage.remove(join(self.folder, name))

    def _holds_dataset(self) -> UsageError:
        return self._refusal("already holds a dataset; pass --append to add to it")

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{redact(self.folder)} {reason}, or pass --overwrite to replace it.")
