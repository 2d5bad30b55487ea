"""Checks a dataset's tars against its index and, on request, decodes every member."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardflow.codecs import picture, video
from shardflow.codecs.registry import CODECS, guarded, inflate
from shardflow.convert.driver import Progress
from shardflow.errors import BadDataError, MissingFileError
from shardflow.sample import Kind
from shardflow.shards.dataset import Dataset
from shardflow.shards.grouping import group, take_schema
from shardflow.shards.indexer import read_index
from shardflow.shards.layout import Layout, Slot
from shardflow.shards.locate import open_dataset
from shardflow.shards.manifest import Shard
from shardflow.shards.planning_tables import table_digest
from shardflow.shards.record import Record
from shardflow.shards.scan import data_of
from shardflow.shards.tar_reader import Entry, entries
from shardflow.shards.tar_set import Location, Locations
from shardflow.storage import Storage, join, redact
from shardflow.tasks import run_tasks

_REBUILD = "rebuild it with `shardflow index`"


class Problem(NamedTuple):
    url: str
    reason: str
    key: str | None = None
    member: str | None = None

    def __str__(self) -> str:
        where = "" if self.key is None else f", sample {self.key!r}, member {self.member}"
        return f"{self.url}{where}: {self.reason}"


@dataclass
class VerifyReport:
    samples: int
    shards: int
    num_bytes: int
    problems: list[Problem] = field(default_factory=list)


def verify(
    dataset: Locations,
    index: Location | None = None,
    *,
    decode: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda phase, done, total: None,
) -> VerifyReport:
    """Reads every shard once, and reports all that is wrong. An outage raises: it is no fault of the data."""
    opened = open_dataset(Storage(storage_options), dataset, index, as_indexed=True)
    report = VerifyReport(len(opened), len(opened.shards), opened.num_bytes, list(_check_tables(opened)))
    check = _ShardCheck(opened.storage, opened.root, opened.index_root, opened.manifest.fields, decode)
    finished = 0

    def collect(problems: list[Problem]) -> None:
        nonlocal finished
        report.problems += problems
        progress("Verifying", finished := finished + 1, report.shards)

    run_tasks(check, opened.shards, collect, workers=workers, ray=ray)
    report.problems.sort(key=lambda problem: problem.url)
    return report


def _check_tables(dataset: Dataset) -> Iterator[Problem]:
    for path in dataset.manifest.tables:
        url = join(dataset.index_root, path)
        try:
            if not path.endswith(f"-{table_digest(dataset.storage.read(url))}.parquet"):
                yield Problem(redact(url), f"it is damaged; {_REBUILD}")
        except MissingFileError:
            yield Problem(redact(url), f"it is missing; {_REBUILD}")


@dataclass(frozen=True)
class _ShardCheck:
    storage: Storage
    root: str
    index_root: str
    schema: dict[str, str] | None
    decode: bool

    def __call__(self, shard: Shard) -> list[Problem]:
        url, index_url = join(self.root, shard.path), join(self.index_root, shard.index_path)
        try:
            receipt, packed = read_index(self.storage.read(index_url))
            if receipt.shard.id != shard.id:
                raise BadDataError("it belongs to another version of the shard")
        except (BadDataError, MissingFileError) as error:
            return [Problem(redact(index_url), f"{_reason(error)}; {_REBUILD}")]
        problems: list[Problem] = []
        try:
            self._check_tar(url, shard, [*map(Record.unpack, packed)], problems)
        except (BadDataError, MissingFileError) as error:
            problems.append(Problem(redact(url), _reason(error)))
        return problems

    def _check_tar(self, url: str, shard: Shard, records: list[Record], problems: list[Problem]) -> None:
        layout = Layout(self.schema)
        waiting: dict[int, list[tuple[Record, Slot, int]]] = {}  # by offset, which links share
        for record in records:
            for slot in layout.arrange(record.suffixes).slots:
                for position in slot.positions:
                    waiting.setdefault(record.member(position).offset, []).append((record, slot, position))

        def check(suffix: str, entry: Entry) -> None:
            for record, slot, position in waiting.pop(entry.offset, ()):
                try:
                    data = record.member(position).checked(data_of(file, entry))
                    if self.decode:
                        _decode(data, record.detail(position), slot)
                except BadDataError as error:
                    member = record.suffixes.split("/")[position]
                    problems.append(Problem(redact(url), str(error), record.key, member))

        with self.storage.open(url) as file:
            schema, members = take_schema(entries(file), lambda entry: entry.data)
            keys = [key for key, _ in group(members, schema, check)]
        if waiting or keys != [record.key for record in records] or self.storage.size(url) != shard.size:
            raise BadDataError("its samples are not those that were indexed, so it was replaced or added to")


def _reason(error: Exception) -> str:
    return "it is missing" if isinstance(error, MissingFileError) else str(error)


def _decode(data: Any, detail: Any, slot: Slot) -> None:
    extension, compression = slot.format
    data = inflate(data, compression)
    if extension in CODECS:
        guarded(CODECS[extension].decode, bytes(data))
    elif extension in picture.EXTENSIONS:
        picture.decode_rgb(data) if slot.field.kind == Kind.PICTURE else picture.decode_values(data)
    elif extension in video.EXTENSIONS:
        table, whole = video.VideoTable.unpack(detail), memoryview(data)
        frames = np.arange(table.num_frames)
        chunks = [whole[start:stop] for start, stop in table.ranges(frames) or [(0, len(whole))]]
        for _ in video.decode(table, frames, chunks, None):
            pass
