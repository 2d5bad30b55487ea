"""Indexes many tars, keeping the index files that are still right."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from shardflow.errors import BadDataError, MissingFileError, UsageError
from shardflow.shards import index_file
from shardflow.shards.index_file import IndexBuilder, Receipt
from shardflow.shards.manifest import Manifest, index_path
from shardflow.shards.planning_tables import gather
from shardflow.shards.scan import scan, schema_of
from shardflow.storage import Storage, join, redact
from shardflow.storage.local import write_unflushed
from shardflow.tasks import run_tasks

_MAX_TASK_TARS = 32  # so that tiny tars do not each pay for a message to a worker


class Done(NamedTuple):
    scanned: int
    kept: int
    infos: dict[str, str]  # by path, as JSON: what a converted tar says of its dataset


@dataclass(frozen=True)
class Indexer:
    """For tars under `root`, with their index under `out`."""

    storage: Storage
    root: str
    out: str
    for_cache: bool = False  # its files are not flushed: one that a crash damages fails its checksum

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
        infos: dict[str, str] = {}

        def collect(done: Done) -> None:
            infos.update((path, sys.intern(info)) for path, info in done.infos.items())
            on_done(done)

        wanted = [(path, known_ids.get(path)) for path in paths]
        step = min(len(paths) // 256 + 1, _MAX_TASK_TARS)
        tasks = (wanted[at : at + step] for at in range(0, len(wanted), step))
        run_tasks(self._update, tasks, collect, workers=workers, ray=ray)
        start = Manifest([], [], info=self._common_info(paths, infos))
        return gather(self.storage, self.out, self._receipts(paths), start)

    def _update(self, task: Sequence[tuple[str, str | None]]) -> Done:
        infos, writes, scanned = {}, [], 0
        with ThreadPoolExecutor(len(task)) as writers:  # a tiny tar's time goes into waiting for its flush
            for path, known_id in task:
                if schema := schema_of(self.storage, join(self.root, path)):
                    infos[path] = json.dumps(schema.info)
                if data := self._new_index(path, known_id, own=schema is not None and self.out == self.root):
                    scanned, url = scanned + 1, join(self.out, index_path(path))
                    if self.for_cache:
                        write_unflushed(url, data)
                    else:
                        writes.append(writers.submit(self.storage.write, url, data))
        for write in writes:
            write.result()
        return Done(scanned, len(task) - scanned, infos)

    def _new_index(self, path: str, known_id: str | None, *, own: bool) -> bytes | None:
        """None if the old one is right. A dataset's `own` has no stamp, so that its bytes never vary."""
        url = join(self.root, path)
        stamp, old = self.storage.stamp(url), self._intact(join(self.out, index_path(path)))
        if old and "stamp" not in old.notes:
            known_id = known_id or old.shard.id
            current = own and old.shard.size == self.storage.size(url)
        else:
            current = old is not None and old.notes["stamp"] == stamp
        if old and current and old.shard.path == path and known_id in (None, old.shard.id):
            return None
        notes = {} if own else {"stamp": stamp}
        shard, data = scan(self.storage, self.root, path, notes, IndexBuilder(for_cache=self.for_cache))
        if known_id not in (None, shard.id):  # new checksums would make the damage look right
            raise BadDataError(
                f"{redact(url)} is not as it was converted; restore it, or, to accept it as it is, "
                f"delete shardflow.json and the index folder in {redact(self.out)}."
            )
        return data

    def _intact(self, index_url: str) -> Receipt | None:
        try:
            return read_index(self.storage.read(index_url))[0]
        except (MissingFileError, BadDataError):
            return None

    def _common_info(self, paths: Sequence[str], infos: Mapping[str, str]) -> dict[str, Any]:
        """Appending adds to the info, so the last tar's is the dataset's."""
        common: dict[str, Any] = {}
        for text, path in {infos.get(path): path for path in paths}.items() if infos else ():
            if text is None:
                raise self._misfit(path, "was not written by shardflow, as other tars here were")
            own = json.loads(text)
            fewer, more = sorted([common.get("classes", []), own.get("classes", [])], key=len)
            if more[: len(fewer)] != fewer:
                raise self._misfit(path, "numbers its classes differently from the tars before it")
            common |= own | ({"classes": more} if more else {})
        return common

    def _receipts(self, paths: Sequence[str]) -> Iterator[Receipt]:
        kinds: dict[str, str] = {}
        for path in paths:
            receipt = index_file.parse_receipt(self.storage.read(join(self.out, index_path(path))))
            for name, kind in (receipt.fields or {}).items():
                if kinds.setdefault(name, kind) != kind:
                    raise self._misfit(path, f"has {name!r} as {kind}, and earlier tars as {kinds[name]}")
            yield receipt

    def _misfit(self, path: str, reason: str) -> UsageError:
        return UsageError(f"{redact(join(self.root, path))} {reason}; open them apart, and Mix them.")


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
