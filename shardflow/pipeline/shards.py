"""The source for indexed tars."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import UsageError
from shardflow.sample import Kinds
from shardflow.shards.layout import Layout, Selection
from shardflow.shards.locate import Location, open_dataset
from shardflow.stages.stage import Stage
from shardflow.storage import Cache, Storage, redact


class Shards:
    """A dataset's folder, or tars named by a brace pattern, a glob or a list.

    `index` is where their index lies, if not beside them. `fields` keeps and renames fields, as in
    `{"image": "jpg;png", "video": "frame_*.jpg"}`, and `kinds` says what they hold. `fps` is for frames
    that were stored without a rate. `cache` is a folder or a `Cache` for remote shards.
    """

    def __init__(
        self,
        url: Location | Sequence[Location],
        *,
        index: Location | None = None,
        fields: Selection | None = None,
        kinds: Kinds | None = None,
        fps: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | Location | None = None,
    ) -> None:
        self.dataset = open_dataset(Storage(storage_options, cache), url, index)
        self.layout = Layout(self.dataset.manifest.fields, fields, kinds)
        self.fps = None if fps is None else float(fps)
        self.stages: list[Stage] = []  # these run ahead of a pipeline's own
        if (schema := self.layout.schema) is not None:
            for wanted in fields.values() if isinstance(fields, Mapping) else fields or ():
                if not any(name in schema for name in wanted.split(";")):
                    raise UsageError(f"{self!r} has no field {wanted!r}; it has {', '.join(schema)}.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __repr__(self) -> str:
        return f"Shards({redact(self.dataset.root)!r})"

    @property
    def classes(self) -> list[str] | None:
        """The class names in the order of their labels, if the dataset has them."""
        return self.dataset.manifest.info.get("classes")

    @property
    def column_names(self) -> list[str]:
        return self.dataset.schema.names

    @property
    def columns_id(self) -> str:
        """Changes whenever `scan` would give something else."""
        return f"{self.dataset.id} {self.fps}"

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """These columns of the index for every sample, in order and in chunks."""
        for rows in self.dataset.scan(columns):
            if self.fps and "fps" in columns:
                rows = _replaced(rows, "fps", rows["fps"].fill_null(self.fps))
            if self.fps and "duration" in columns:
                frames = rows["num_frames"].cast(pa.float64())
                rows = _replaced(rows, "duration", pc.coalesce(rows["duration"], pc.divide(frames, self.fps)))
            yield rows

    def as_of(self, shards: int) -> Self:
        """The source as it was when its dataset had this many shards."""
        earlier = copy.copy(self)
        earlier.dataset = self.dataset.first(shards)
        return earlier


def _replaced(rows: pa.Table, name: str, column: pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, column)
