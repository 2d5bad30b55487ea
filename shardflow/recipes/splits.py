"""Chooses one split of a dataset, by its `split` column."""

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import UsageError
from shardflow.pipeline.shards import Shards
from shardflow.stages.filter import Filter


def only_split(source: Shards, split: str | None) -> list[Filter]:
    """The stages that keep this split, or all samples for None. A split that no sample has is an error."""
    if split is None:
        return []
    chunks = source.scan(["split"]) if "split" in source.column_names else ()
    present = {name for rows in chunks for name in pc.unique(rows["split"].cast(pa.string())).to_pylist()}
    # Tables typed by hand have both "Train" and "train".
    if not (spellings := [name for name in present if name and name.strip().lower() == split.lower()]):
        names = ", ".join(sorted(filter(None, present))[:20]) or "none"
        raise UsageError(f"{source!r} has no split {split!r}; its splits are: {names}.")
    return [Filter(pc.field("split").cast(pa.string()).isin(sorted(spellings)))]
