"""Indexes many tars, keeping the index files that are still right."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from shardflow.convert.tasks import run_tasks
from shardflow.errors import BadDataError, MissingFileError, UsageError
from shardflow.shards import index_file
from shardflow.shards.index_file import Receipt
from shardflow.shards.manifest import Manifest, index_path
from shardflow.shards.scan import scan
from shardflow.shards.writer import gather
from shardflow.storage import Storage, join, redact

_MAX_TASK_TARS = 32  # so that tiny tars do not each pay for a message to a worker


class Done(NamedTuple):
    scanned: int
    kept: int


@dataclass(frozen=True)
class Indexer:
    """For tars under `root`, with their index under `out`."""

    storage: Storage
    root: str
    out: str

    def run(
        self,
        paths: Sequence[str],
        known_ids: Mapping[str, str],
        on_done: Callable[[Done], object],
        *,
        workers: int | None = None,
        ray: str | None = None,
    ) -> Manifest:
        """Write index files and planning tables. Returns the manifest, for the caller to write."""
        wanted = [(path, known_ids.get(path)) for path in paths]
        step = min(len(paths) // 256 + 1, _MAX_TASK_TARS)
        tasks = (wanted[at : at + step] for at in range(0, len(wanted), step))
        run_tasks(self._update, tasks, on_done, workers=workers, ray=ray)
        info: dict[str, Any] = {}
        manifest = gather(self.storage, self.out, self._receipts(paths, info), Manifest([], []))
        return replace(manifest, info=info)

    def _update(self, task: Sequence[tuple[str, str | None]]) -> Done:
        scanned = 0
        for path, known_id in task:
            url, index_url = join(self.root, path), join(self.out, index_path(path))
            stamp, old = self.storage.stamp(url), self._intact(index_url)
            if old and old.notes.get("stamp") == stamp and known_id in (None, old.shard.id):
                continue
            shard, data = scan(self.storage, self.root, path, {"stamp": stamp})
            if old and "stamp" not in old.notes:  # a conversion wrote it
                known_id = known_id or old.shard.id
            if known_id not in (None, shard.id):  # new checksums would make the damage look right
                raise BadDataError(
                    f"{redact(url)} is not as it was converted; restore it, or, to accept it as it is, "
                    f"delete shardflow.json and the index folder in {redact(self.out)}."
                )
            self.storage.write(index_url, data)
            scanned += 1
        return Done(scanned, len(task) - scanned)

    def _intact(self, index_url: str) -> Receipt | None:
        try:
            return read_index(self.storage.read(index_url))[0]
        except (MissingFileError, BadDataError):
            return None

    def _receipts(self, paths: Sequence[str], info: dict[str, Any]) -> Iterator[Receipt]:
        """Checks that the shards can be one dataset, and collects what they say of it in `info`."""
        kinds: dict[str, str] = {}
        foreign: set[bool] = set()
        for path in paths:
            receipt = index_file.parse_receipt(self.storage.read(join(self.out, index_path(path))))
            own = receipt.notes["info"]
            foreign.add(receipt.fields is None)
            fewer, more = sorted([info.get("classes", []), own.get("classes", [])], key=len)
            same_kinds = all(kinds.setdefault(*field) == field[1] for field in (receipt.fields or {}).items())
            if len(foreign) > 1 or not same_kinds or more[: len(fewer)] != fewer:
                raise UsageError(
                    f"{redact(join(self.root, path))} has other fields or classes than the tars before it, "
                    "or another program wrote it; open them apart, and Mix them."
                )
            info |= own | ({"classes": more} if more else {})
            yield receipt


def read_index(data: bytes) -> tuple[Receipt, list[bytes]]:
    """All of an index file, checked: its receipt and its packed records."""
    receipt = index_file.parse_receipt(data)
    offsets = index_file.parse_directory(data[: index_file.directory_size(receipt.shard)]).tolist()
    blocks = (memoryview(data)[start:stop] for start, stop in pairwise(offsets))
    return receipt, [
        record
        for number, block in enumerate(blocks)
        for record in index_file.parse_block(block, receipt.shard, number)
    ]
