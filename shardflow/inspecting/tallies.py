"""Statistics of one column of the index, gathered chunk by chunk in bounded memory."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_DISTINCT = 100_000
MAX_SAMPLE = 100_000
_MAX_DISTINCT_BYTES = 8 << 20
_QUANTILES = {"p05": 0.05, "median": 0.5, "p95": 0.95}


class Spread:
    """The extremes and the mean are exact. So are the quantiles, for up to `MAX_SAMPLE` rows."""

    def __init__(self, rows: int) -> None:
        self._share, self._rng = MAX_SAMPLE / max(rows, MAX_SAMPLE), np.random.default_rng(0)
        self._sample: list[np.ndarray] = []
        self._count, self._sum, self._low, self._high = 0, 0.0, np.inf, -np.inf

    def add(self, column: pa.ChunkedArray) -> None:
        values = column.drop_null().to_numpy()
        values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if not len(values):
            return
        low, high = values.min().item(), values.max().item()
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._count, self._sum = self._count + len(values), self._sum + values.sum(dtype=np.float64).item()
        self._sample.append(self._rng.choice(values, int(np.ceil(len(values) * self._share)), replace=False))

    def result(self) -> dict[str, Any]:
        if not self._count:
            return {}
        quantiles = np.quantile(np.concatenate(self._sample), [*_QUANTILES.values()], method="lower")
        middle = dict(zip(_QUANTILES, quantiles.tolist(), strict=True))
        return {"min": self._low, **middle, "max": self._high, "mean": self._sum / self._count}


class Counts:
    """How often each value occurs. Gives up on a column of too many, such as captions or ids."""

    def __init__(self) -> None:
        self.gave_up = False
        self._table: pa.Table | None = None

    def add(self, column: pa.ChunkedArray) -> None:
        if self.gave_up:
            return
        table = pa.Table.from_struct_array(pc.value_counts(column.drop_null()))
        if self._table is not None:
            merged = pa.concat_tables([self._table, table]).group_by("values", use_threads=False)
            table = merged.aggregate([("counts", "sum")]).rename_columns({"counts_sum": "counts"})
        self.gave_up = table.num_rows > MAX_DISTINCT or table.nbytes > _MAX_DISTINCT_BYTES
        self._table = None if self.gave_up else table.select(["values", "counts"])

    def result(self) -> list[tuple[Any, int]] | None:
        """The commonest first, or None if there are too many."""
        if self._table is None:
            return None if self.gave_up else []
        table = self._table.sort_by([("counts", "descending"), ("values", "ascending")])
        return list(zip(table["values"].to_pylist(), table["counts"].to_pylist(), strict=True))
