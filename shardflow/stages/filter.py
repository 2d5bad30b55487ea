import difflib
import inspect
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import UsageError
from shardflow.sample import NOTES, Item
from shardflow.shards.columns import to_table
from shardflow.stages.stage import Edit, Rows, require

_NO_SUCH_FIELD = re.compile(r"No match for FieldRef\.Name\((.*?)\) in ")
_PATIENCE = 10_000  # samples, since a webdataset pipeline may never end


@dataclass
class Filter(Edit):
    """Keep the samples whose row in the index meets a condition. Nothing is read to decide.

    The condition is a pyarrow expression, `pc.field("num_frames") >= 16`, or a function whose parameters
    name columns: `lambda width, height: width > height`. The function is tried on whole NumPy columns,
    and called once per sample if it was not written for those.
    """

    condition: pc.Expression | Callable[..., Any]
    draws = False
    shapes_epoch = True

    def __post_init__(self) -> None:
        require(
            isinstance(self.condition, pc.Expression) or callable(self.condition),
            f"Filter got {self.condition!r}; give a pyarrow expression or a function of index columns.",
        )
        require(
            isinstance(self.condition, pc.Expression) or self._parameters(),
            "Filter's function names no column; give it parameters, as in `lambda width: width > 100`.",
        )

    def columns(self, available: Sequence[str]) -> Sequence[str]:
        if isinstance(self.condition, pc.Expression):
            return [name for name in available if name in str(self.condition)]  # a few too many do no harm
        for name in (names := self._parameters()):
            if name not in available:
                raise _no_column(name, available)
        return names

    def plan(self, rows: Rows) -> None:
        rows.items = rows.items * self._passes(rows.table, len(rows.items))

    def plan_key(self) -> str | None:
        # A function may depend on anything, so its result is never kept. An expression's text is abridged.
        return pickle.dumps(self.condition).hex() if isinstance(self.condition, pc.Expression) else None

    def __call__(self, samples: Iterable[Item]) -> Iterator[Item]:
        unindexed = Unindexed(self)
        for number, item in enumerate(samples, 1):
            require(
                "row" in item.get(NOTES, ()),
                "Filter needs the columns that Decode finds; put Decode() first.",
            )
            unindexed.plan(rows := Rows(to_table([item[NOTES]["row"]]), np.ones(1, np.int64)))
            if rows.items[0]:
                yield item
            elif number == _PATIENCE:
                unindexed.check()
        unindexed.check()

    def completed(self, table: pa.Table) -> pa.Table:
        """A few samples' rows, with nulls for the columns that only other samples may have."""
        if not isinstance(self.condition, pc.Expression):
            for name in set(self._parameters()).difference(table.column_names):
                table = table.append_column(name, pa.nulls(len(table), pa.float64()))
            return table
        while True:  # an expression does not list its fields
            try:
                table.slice(0, 0).filter(self.condition)
                return table
            except pa.ArrowException as error:
                missing = _NO_SUCH_FIELD.match(str(error))
                if not missing or missing[1] in table.column_names:
                    return table
                table = table.append_column(missing[1], pa.nulls(len(table)))

    def apply(self, item: Item, rng: Random) -> Item:
        return item

    def _parameters(self) -> list[str]:
        parameters = inspect.signature(self.condition).parameters.values()
        return [parameter.name for parameter in parameters if parameter.default is parameter.empty]

    def _passes(self, table: pa.Table, count: int) -> np.ndarray:
        if isinstance(self.condition, pc.Expression):
            return self._evaluate(table, count)
        columns = {name: table[name].to_numpy() for name in self.columns(table.column_names)}
        with suppress(TypeError, ValueError, AttributeError):
            if (passes := np.asarray(self.condition(**columns))).shape == (count,) and passes.dtype == bool:
                return passes
        # The function was written for one sample, with `and`, `in` or a string's methods.
        values = zip(*(table[name].to_pylist() for name in columns), strict=True)
        return np.fromiter(
            (bool(self.condition(**dict(zip(columns, row, strict=True)))) for row in values), bool
        )

    def _evaluate(self, table: pa.Table, count: int) -> np.ndarray:
        numbered = pa.table([*table.columns, np.arange(count)], [*table.column_names, "__row__"])
        try:
            kept = numbered.filter(self.condition)["__row__"].to_numpy()
        except pa.ArrowException as error:
            raise UsageError(
                f"Filter cannot evaluate {self.condition}: {str(error).splitlines()[0]}; "
                "`shardflow info` lists the columns."
            ) from None
        passes = np.zeros(count, bool)
        passes[kept] = True
        return passes


class Unindexed:
    """A filter on one pass over samples, where only the end shows that a column is in none of them."""

    def __init__(self, stage: Filter) -> None:
        self._stage, self._any_passed = stage, False
        self._seen, self._lacked = set[str](), set[str]()

    def plan(self, rows: Rows) -> None:
        own = Rows(self._stage.completed(rows.table), np.ones_like(rows.items))
        self._stage.plan(own)
        rows.items = rows.items * own.items
        self._any_passed |= bool(own.items.any())
        self._seen.update(rows.table.column_names)
        self._lacked.update(own.table.column_names[rows.table.num_columns :])

    def check(self) -> None:
        if not self._any_passed and (unknown := sorted(self._lacked - self._seen)):
            raise _no_column(unknown[0], sorted(self._seen))


def _no_column(name: str, available: Sequence[str]) -> UsageError:
    similar = difflib.get_close_matches(name, available, n=12, cutoff=0)
    return UsageError(
        f"Filter takes {name!r}, but the columns are {', '.join(similar)}; "
        "name those, as in `lambda width: width > 100`."
    )
