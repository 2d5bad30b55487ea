"""What a dataset holds, from its index alone, as values that JSON can store."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.inspecting.tallies import Counts, Spread
from shardflow.sample import KEY
from shardflow.shards.columns import MEASURED
from shardflow.shards.dataset import Dataset
from shardflow.shards.layout import Layout
from shardflow.storage import redact

Summary = dict[str, Any]

_SAMPLED_RECORDS = 64
_EXAMPLES = 3
_NUMBER = re.compile(r"[0-9]+(?=\.[^.]*$)")


class _Column:
    def __init__(self, field: pa.Field, rows: int) -> None:
        self.type, self.present, self.examples = field.type, 0, list[Any]()
        is_float = pa.types.is_floating(field.type)
        self.spread = Spread(rows) if is_float or pa.types.is_integer(field.type) else None
        uncounted = is_float or pa.types.is_null(field.type) or field.name in MEASURED.names
        self.counts = None if uncounted else Counts()

    def add(self, column: pa.ChunkedArray) -> None:
        self.present += len(column) - column.null_count
        if not self.spread and len(self.examples) < _EXAMPLES:
            self.examples += column.drop_null()[: _EXAMPLES - len(self.examples)].to_pylist()
        for tally in filter(None, [self.spread, self.counts]):
            tally.add(column)

    def result(self, rows: int) -> Summary:
        result: Summary = {"type": str(self.type), "missing": rows - self.present}
        result |= self.spread.result() if self.spread else {"examples": self.examples}
        return result | ({"counts": self.counts.result()} if self.counts else {})


def summarize(dataset: Dataset, progress: Callable[[str, int, int], None] = lambda *_: None) -> Summary:
    total, done = len(dataset), 0
    columns = {field.name: _Column(field, total) for field in dataset.schema if total and field.name != KEY}
    resolutions, keys = Counts(), list[str]()
    if total:
        keys = next(filter(len, dataset.scan([KEY])))[KEY][:_EXAMPLES].to_pylist()
        for rows in dataset.scan(list(columns)):
            for name, column in columns.items():
                column.add(rows[name])
            resolutions.add(pc.add(pc.shift_left(rows["width"].cast(pa.int64()), 32), rows["height"]))
            progress("Reading the index", done := done + len(rows), total)
    sizes = resolutions.result()
    return {
        "url": redact(dataset.root),
        "samples": total,
        "shards": len(dataset.shards),
        "bytes": dataset.num_bytes,
        "first_keys": keys,
        "fields": _fields(dataset),
        "classes": dataset.manifest.info.get("classes"),
        "resolutions": sizes and [(f"{size >> 32}x{size & 0xFFFFFFFF}", n) for size, n in sizes if size],
        "columns": {name: column.result(total) for name, column in columns.items() if column.present},
    }


def _fields(dataset: Dataset) -> dict[str, Summary]:
    """Formats, and the fields of other people's tars, are those of samples spread over the dataset."""
    layout, kinds = Layout(dataset.manifest.fields), dict(dataset.manifest.fields or {})
    formats: dict[str, set[str]] = defaultdict(set)
    samples = np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLED_RECORDS)).astype(np.int64)
    for _, record in dataset.records(samples):
        for slot in layout.arrange(record.suffixes).slots:
            if layout.schema is None:
                name = _NUMBER.sub("*", slot.name)
                kinds.setdefault(name, str(slot.field).removesuffix("/free"))
            else:
                name = slot.name if slot.name in kinds else slot.name.partition(".")[0]  # one of its views
            formats[name].add(".".join(filter(None, slot.format)))
    return {name: {"kind": kind, "formats": sorted(formats[name])} for name, kind in kinds.items()}
