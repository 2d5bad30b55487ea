"""One item on its way from the plan to the trainer."""

from bisect import bisect_right
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from shardflow.errors import BadDataError, ShardflowError
from shardflow.sample import FIELDS, NOTES, Item, Kind, Span
from shardflow.stages.chain import Chain, run
from shardflow.stages.fields.opening import load_item
from shardflow.stages.fields.pending import Read, spans_of
from shardflow.storage import Read as Request
from shardflow.storage import redact

Room = Callable[[str, tuple[int, ...]], np.ndarray]


class BadSample(NamedTuple):
    shard: str
    key: str
    reason: str

    def __str__(self) -> str:
        return f"sample {self.key!r} in {self.shard}, {self.reason}"


class Job:
    """`plan` runs the stages that need no data. Once its `requests` are made, `finish` runs the rest."""

    __slots__ = ("chain", "error", "item", "key", "origin", "pictures", "requests", "seed", "spans", "url")

    def __init__(self, chain: Chain, url: str, key: str, seed: int, origin: Any = None) -> None:
        self.chain, self.url, self.key, self.seed = chain, url, key, seed
        self.origin = origin  # the plan's own account of where the item is from
        self.item: Item = {}
        self.error: BadDataError | None = None
        self.spans: list[Span] = []
        self.requests: list[tuple[int, Request]] = []  # by the offset at which each starts, ascending
        self.pictures: list[str] = []

    def plan(self, open_item: Callable[..., Item], *arguments: Any) -> None:
        try:
            self.item = run(self.chain.before_read, open_item(*arguments), self.seed)
            self.spans = spans_of(self.item)
        except BadDataError as error:
            self.error = error  # raised in its turn, after the batches before it
        except Exception as error:
            self._name_in(error)
            raise

    def finish(self, room: Room | None, seconds: dict[str, float]) -> Any:
        """The item as the trainer gets it. Adds the time of each part of the work to `seconds`."""
        item, self.item = self.item, {}
        if self.error:
            raise self.error
        try:
            began = perf_counter()
            read = self._received()
            read_at = perf_counter()
            item = load_item(item, read, None if self.chain.after_read else room)
            del read
            now = perf_counter()
            seconds["read"] += read_at - began
            seconds["decode"] += now - read_at
            for salted in self.chain.after_read:
                began, item, now = now, run((salted,), item, self.seed), perf_counter()
                seconds[salted[0].label] += now - began
        except BadDataError:
            raise
        except Exception as error:
            self._name_in(error)
            raise
        if isinstance(item, dict):
            del item[NOTES]
            fields = item.pop(FIELDS)
            self.pictures = [name for name in fields if fields[name].kind is Kind.PICTURE]
        return item

    def _received(self) -> Read:
        requests, self.requests = self.requests, []
        chunks = [memoryview(request.result()) for _, request in requests]
        starts = [start for start, _ in requests]

        def read(start: int, stop: int) -> memoryview:
            at = bisect_right(starts, start) - 1
            return chunks[at][start - starts[at] : stop - starts[at]]

        return read

    def blame(self, reason: object) -> BadSample:
        return BadSample(redact(self.url), self.key, str(reason))

    def _name_in(self, error: Exception) -> None:
        where = f"sample {self.key!r} in {redact(self.url)}"
        if isinstance(error, ShardflowError):
            error.args = (f"{where}: {error}",)
        else:
            error.add_note(f"while loading {where}")
