"""The source for indexed tars."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import UsageError
from shardflow.pipeline.side_tables import EXCLUDED, Exclude, JoinColumns
from shardflow.sample import Kinds
from shardflow.shards.layout import Layout, Selection
from shardflow.shards.locate import Location, open_dataset
from shardflow.stages.stage import Stage
from shardflow.storage import Cache, Retry, Storage, normalize, redact
from shardflow.wording import first_of


class Shards:
    """A dataset's folder, or tars named by a brace pattern, a glob or a list.

    `index` is where their index lies, if not beside them. `fields` keeps and renames fields, as in
    `{"image": "jpg;png", "video": "frame_*.jpg"}`, and `kinds` says what they hold. `fps` is for frames
    that were stored without a rate. `cache` is a folder or a `Cache` for remote shards.

    `columns` is a table with a `key` column: a file, an Arrow table, a DataFrame or a dict of columns. Its
    values reach items and `Filter` in place of stored ones. `exclude` is keys to leave out, or their file.
    """

    def __init__(
        self,
        url: Location | Sequence[Location],
        *,
        index: Location | None = None,
        fields: Selection | None = None,
        kinds: Kinds | None = None,
        fps: float | None = None,
        columns: Any = None,
        exclude: Iterable[str] | Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
        retry: Retry | None = None,
    ) -> None:
        names = [url] if isinstance(url, str | os.PathLike) else list(url)
        self.dataset = open_dataset(Storage(storage_options, cache, retry=retry), names, index)
        self._named = first_of(redact(normalize(names[0])), len(names))
        self.layout = Layout(self.dataset.manifest.fields, fields, kinds)
        self.fps = None if fps is None else float(fps)
        self._joined = None if columns is None else JoinColumns(self.dataset, columns)
        self._excluded = None if exclude is None else Exclude(self.dataset, exclude)
        # These run ahead of a pipeline's own.
        self.stages: list[Stage] = [stage for stage in (self._excluded, self._joined) if stage]
        if (schema := self.layout.schema) is not None:
            for wanted in fields.values() if isinstance(fields, Mapping) else fields or ():
                if not any(name in schema for name in wanted.split(";")):
                    raise UsageError(f"{self!r} has no field {wanted!r}; it has {', '.join(schema)}.")

    def __len__(self) -> int:
        """The samples that are not excluded."""
        excluded = self._excluded.matches.samples.searchsorted(len(self.dataset)) if self._excluded else 0
        return len(self.dataset) - int(excluded)

    def __repr__(self) -> str:
        return f"Shards({self._named})"

    @property
    def classes(self) -> list[str] | None:
        """The class names in the order of their labels, if the dataset has them."""
        return self.dataset.manifest.info.get("classes")

    @property
    def column_names(self) -> list[str]:
        return list(
            dict.fromkeys([*self.dataset.schema.names, *(self._joined.names if self._joined else ())])
        )

    @property
    def unknown_keys(self) -> dict[str, list[str]]:
        """The keys given in `columns` and in `exclude` that no sample has."""
        given = {"columns": self._joined, "exclude": self._excluded}
        return {option: stage.matches.unknown.to_pylist() if stage else [] for option, stage in given.items()}

    @property
    def columns_id(self) -> str:
        """Changes whenever `scan` would give something else."""
        return f"{self.dataset.id} {self.fps} {self._joined and self._joined.id}"

    def rows(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Like `scan`, without the excluded samples."""
        if not self._excluded:
            return self.scan(columns)
        return (rows.filter(~pc.field(EXCLUDED)).select(columns) for rows in self.scan([*columns, EXCLUDED]))

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """These columns of the index for every sample, excluded or not, in order and in chunks."""
        joined = self._joined.names if self._joined else []
        stored = [
            name for name in columns if name in self.dataset.schema.names or name not in (*joined, EXCLUDED)
        ]
        first = 0
        for rows in self.dataset.scan(stored or ["num_bytes"]):  # any column gives the number of rows
            if self.fps and "fps" in columns:
                rows = _replaced(rows, "fps", rows["fps"].fill_null(self.fps))
            if self.fps and "duration" in columns:
                frames = rows["num_frames"].cast(pa.float64())
                rows = _replaced(rows, "duration", pc.coalesce(rows["duration"], pc.divide(frames, self.fps)))
            values = {name: rows[name] for name in stored}
            for name in columns:
                if self._joined and name in joined:
                    values[name] = self._joined.column(name, first, len(rows), values.get(name))
                elif self._excluded and name == EXCLUDED:
                    values[name] = self._excluded.matches.among(first, len(rows)) >= 0
            first += len(rows)
            yield pa.table({name: values[name] for name in columns})

    def as_of(self, shards: int) -> Self:
        """The source as it was when its dataset had this many shards."""
        earlier = copy.copy(self)
        earlier.dataset = self.dataset.first(shards)
        return earlier


def _replaced(rows: pa.Table, name: str, column: pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, column)
