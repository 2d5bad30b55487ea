"""Which queries a grounding item asks. They are the same, and in the same order, in all of its frames."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from random import Random
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardflow.sample import NOTES, Item
from shardflow.stages.stage import Edit, Rows, Stage, require, require_counts

Query = dict[str, Any]


@dataclass
class Copies(Edit):
    """So many items of each sample, with their own draws. `SelectQueries(chunk_size=)` tells them apart."""

    count: int
    draws = False
    selects = shapes_epoch = multiplies = True

    def __post_init__(self) -> None:
        require_counts("Copies", count=self.count)

    def plan(self, rows: Rows) -> None:
        rows.items = rows.items * self.count

    def expand(self, item: Item) -> Iterable[Item]:
        return (item | {NOTES: item[NOTES] | {"window": (n, self.count)}} for n in range(self.count))

    def apply(self, item: Item, rng: Random) -> Item:
        return item


@dataclass
class SelectQueries(Stage):
    """Edit the item's `queries`.

    With `categories`, as (id, name), each is asked, whether or not the sample has such an object; with
    `chunk_size`, the nth of `Copies` asks the nth run of that many. Without `negatives`, phrases that match
    nothing go, and without `geometric`, so do queries with boxes or points. At most `limit` are then drawn.
    `exhaustive` marks every query as having all its objects annotated.

    If the queries ask for over `max_masklets` of the masklets that the item's frames show, whole queries
    are drawn while they fit. If none fits, the smallest keeps that many and is no longer exhaustive.
    """

    limit: int | None = None
    _: KW_ONLY
    categories: Sequence[Sequence[Any]] | None = field(default=None, repr=False)
    chunk_size: int | None = None
    negatives: bool = True
    geometric: bool = True
    exhaustive: bool = False
    max_masklets: int | None = None

    def __post_init__(self) -> None:
        require_counts(
            "SelectQueries", limit=self.limit, chunk_size=self.chunk_size, max_masklets=self.max_masklets
        )
        require(
            not self.chunk_size or (self.categories and self.negatives),
            "chunks are cut from the list of all categories; use negatives='all' on data that has one.",
        )

    @property
    def chunks(self) -> int:
        return -(-len(self.categories) // self.chunk_size) if self.categories and self.chunk_size else 1

    def count(self) -> pc.Expression:
        """How many queries a sample is left with (in its largest chunk), from the index's columns."""
        count = pc.field("num_queries")
        if self.categories and self.negatives:
            count = pc.scalar(min(len(self.categories), self.chunk_size or len(self.categories)))
        if not self.negatives:
            count -= pc.field("num_negative_queries")
        if not self.geometric:
            count -= pc.field("num_geometric_queries")
        return pc.min_element_wise(count, pc.scalar(self.limit)) if self.limit else count

    def apply(self, item: Item, rng: Random) -> Item:
        require("queries" in item, "this sample has no queries; convert it with the coco or ytvis format.")
        queries = self._every_category(item) if self.categories else item["queries"]
        queries = [query for query in queries if self._keeps(query)]
        if self.limit and len(queries) > self.limit:
            queries = [queries[slot] for slot in sorted(rng.sample(range(len(queries)), self.limit))]
        if self.exhaustive:
            queries = [query | {"is_exhaustive": True} for query in queries]
        if self.max_masklets and len(item["masklets"]) > self.max_masklets:
            queries = _within(queries, np.asarray(item["boxes"]), self.max_masklets, rng)
        item["queries"] = queries
        return item

    def _every_category(self, item: Item) -> list[Query]:
        categories = self.categories or ()
        if self.chunk_size:
            first = item[NOTES]["window"][0] * self.chunk_size
            categories = categories[first : first + self.chunk_size]
        listed = {query["category_id"]: query for query in item["queries"]}
        absent = {"masklets": [], "is_exhaustive": True, "prompt": None}
        return [listed.get(id) or {"text": name, "category_id": id, **absent} for id, name in categories]

    def _keeps(self, query: Query) -> bool:
        return self.geometric if query["prompt"] is not None else self.negatives or bool(query["masklets"])


def _within(queries: list[Query], boxes: np.ndarray, most: int, rng: Random) -> list[Query]:
    """Leaving out a whole query keeps the targets of the others complete."""
    sightings = (boxes[..., 2:] > boxes[..., :2]).all(axis=-1).reshape(-1, boxes.shape[-2]).sum(axis=0)
    shown = [{masklet for masklet in query["masklets"] if sightings[masklet]} for query in queries]
    kept, used = [], set[int]()
    for slot in rng.sample(range(len(queries)), len(queries)):
        if len(used | shown[slot]) <= most:
            kept.append(slot)
            used |= shown[slot]
    if kept or not queries:
        return [queries[slot] for slot in sorted(kept)]
    slot = min(range(len(queries)), key=lambda slot: len(shown[slot]))
    longest = sorted(shown[slot], key=lambda masklet: (-sightings[masklet], masklet))[:most]
    return [queries[slot] | {"masklets": sorted(longest), "is_exhaustive": False}]
