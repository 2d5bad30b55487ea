"""Changes to a dataset that need no rewriting: columns joined by key, and keys left out."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardflow.codecs.tables import read_columns, read_lines
from shardflow.errors import UsageError
from shardflow.sample import FIELDS, KEY, NOTES, Item, Kind
from shardflow.shards.columns import MEASURED, common_schema
from shardflow.shards.dataset import Dataset
from shardflow.stages.stage import Edit, Rows

_log = logging.getLogger("shardflow")
_KEY_COLUMNS = (KEY, "key")
_TEXT_COLUMNS = (*_KEY_COLUMNS, "caption", "prompt", "text", "split")

EXCLUDED = "__excluded__"  # a column that `Shards.scan` makes up for `Exclude`


class Matches:
    """The samples that have one of `keys`, in ascending order, and the position of that key for each."""

    def __init__(self, dataset: Dataset, keys: pa.Array, option: str) -> None:
        samples, positions, first = [], [], 0
        for rows in dataset.scan([KEY]):
            found = pc.index_in(rows[KEY].cast(keys.type), value_set=keys).fill_null(-1).to_numpy()
            samples.append(first + np.flatnonzero(found >= 0))
            positions.append(found[found >= 0])
            first += len(rows)
        self.samples, self.positions = np.concatenate(samples), np.concatenate(positions)
        self.unknown = keys.filter(np.bincount(self.positions, minlength=len(keys)) == 0)
        if len(self.unknown):
            examples = ", ".join(map(repr, self.unknown[:5].to_pylist()))
            _log.warning(
                f"The dataset lacks {len(self.unknown):,} of the {len(keys):,} keys in {option}=, such as "
                f"{examples}; Shards.unknown_keys lists them."
            )

    def among(self, first: int, count: int) -> np.ndarray:
        """For `count` samples from `first` on, the position of each one's key, or -1."""
        start, stop = np.searchsorted(self.samples, [first, first + count])
        positions = np.full(count, -1)
        positions[self.samples[start:stop] - first] = self.positions[start:stop]
        return positions


class Exclude(Edit):
    draws = False
    shapes_epoch = True

    def __init__(self, dataset: Dataset, keys: Any) -> None:
        if isinstance(keys, str | os.PathLike):
            listed = os.fspath(keys).lower().endswith(".txt")
            keys = (
                [line for _, line in read_lines(keys, dataset.storage)] if listed else _keys_of(keys, dataset)
            )
        self.matches = Matches(dataset, pc.unique(_as_keys(keys, "exclude")), "exclude")

    def __repr__(self) -> str:
        return f"Exclude({len(self.matches.samples):,} samples)"

    def plan_key(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.matches.samples.data)

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        return [EXCLUDED]

    def plan(self, rows: Rows) -> None:
        rows.items = rows.items * ~rows.table[EXCLUDED].to_numpy()

    def apply(self, item: Item, rng: Random) -> Item:
        return item


class JoinColumns(Edit):
    """Gives each item its row. Where a cell is empty or there is no row, what is stored stays."""

    draws = False

    def __init__(self, dataset: Dataset, table: Any) -> None:
        key, table = _keyed_table(table, dataset, "columns")
        keys = _as_keys(table[key], "columns")
        counts = pc.value_counts(keys)
        if len(counts) < len(keys):
            repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
            raise UsageError(f"columns= has several rows for {repeated!r}; keep one, with a list if need be.")
        self._table = table.drop_columns([key]).combine_chunks()
        self.matches = Matches(dataset, keys, "columns")
        if len(keys) and not len(self.matches.samples):
            example = next(dataset.scan([KEY]))[KEY][0].as_py()
            raise UsageError(
                f"no key in columns= is in the dataset: {keys[0].as_py()!r} should look like {example!r}."
            )
        # As with stored metadata, `{"quality": {"iou": 0.9}}` is `quality.iou`, and measurements win.
        flat = self._table.flatten()
        self._planning = {name: flat[name] for name in flat.column_names if name not in MEASURED.names}

    def __repr__(self) -> str:
        return f"JoinColumns({', '.join(self._table.column_names)})"

    @property
    def names(self) -> list[str]:
        return list(self._planning)

    @cached_property
    def id(self) -> str:
        digest = xxhash.xxh3_64(self.matches.samples.tobytes() + self.matches.positions.tobytes())
        digest.update(self._table.schema.serialize())
        for batch in self._table.to_batches(1 << 16):
            digest.update(batch.serialize())
        return digest.hexdigest()

    def column(self, name: str, first: int, count: int, stored: pa.ChunkedArray | None) -> pa.ChunkedArray:
        """For `count` samples from `first` on."""
        positions = self.matches.among(first, count)
        own = _as_in_index(self._planning[name].take(pa.array(positions, mask=positions < 0)))
        if stored is None or pa.types.is_nested(own.type):
            return own
        if pa.types.is_null(own.type):
            return stored
        kind = common_schema(pa.schema({name: column.type}) for column in (own, stored)).field(name).type
        return pc.coalesce(own.cast(kind, safe=False), stored.cast(kind, safe=False))

    def apply(self, item: Item, rng: Random) -> Item:
        samples, sample = self.matches.samples, item[NOTES]["sample"]
        at = samples.searchsorted(sample)
        if at == len(samples) or samples[at] != sample:
            return item
        for name, value in self._table.slice(int(self.matches.positions[at]), 1).to_pylist()[0].items():
            if name in item[FIELDS] and item[FIELDS][name].kind != Kind.OPAQUE:
                raise UsageError(f"{name!r} in columns= would replace the field of that name; rename it.")
            if value is not None:
                item[name] = value
        return item


def _keyed_table(table: Any, dataset: Dataset, option: str) -> tuple[str, pa.Table]:
    """The name of the column of keys, and the table."""
    if isinstance(table, str | os.PathLike):
        table = read_columns(table, text=_TEXT_COLUMNS, known=dataset.schema.names, storage=dataset.storage)
    try:
        table = pa.table(table)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{option}= takes a file, a table or a dict of columns ({error}).") from None
    for name in _KEY_COLUMNS:
        if name in table.column_names:
            return name, table
    raise UsageError(f"{option}= needs a column named key or {KEY}; it has {', '.join(table.column_names)}.")


def _keys_of(path: Any, dataset: Dataset) -> pa.ChunkedArray:
    key, table = _keyed_table(path, dataset, "exclude")
    return table[key]


def _as_keys(keys: Iterable[Any], option: str) -> pa.Array:
    try:
        array = keys if isinstance(keys, pa.Array | pa.ChunkedArray) else pa.array(keys)
        array = pa.chunked_array(array if isinstance(array, pa.ChunkedArray) else [array])
        array = array.cast(pa.large_string()).combine_chunks()
    except (TypeError, pa.ArrowException) as error:
        raise UsageError(f"the keys in {option}= must be text ({error}).") from None
    if array.null_count:
        raise UsageError(f"{array.null_count:,} rows in {option}= have no key; remove them.")
    return array


def _as_in_index(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_integer(column.type) and column.type != pa.uint64():
        return column.cast(pa.int64())
    return column.cast(pa.float64()) if pa.types.is_floating(column.type) else column
