"""The source for tars that have no index."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.pipeline.plan import Batching
from shardflow.pipeline.stream_plan import StreamOptions, StreamPlan
from shardflow.pipeline.streamed_tar import PIPE, shown
from shardflow.sample import Kinds, parse_kinds
from shardflow.shards.layout import Selection
from shardflow.shards.tar_set import Locations, list_tars, refuse_uncommitted
from shardflow.stages.stage import Stage, require, require_counts
from shardflow.storage import Storage
from shardflow.storage.patterns import MAX_NAMES, expand_braces
from shardflow.wording import first_of


class Stream:
    """Tars read front to back: compressed ones, the output of `pipe:` commands, or an unindexed remote set.

    `fields`, `kinds` and `fps` mean what they do on `Shards`. `steps` sets the length of an epoch, which
    several ranks need; a rank that runs out starts over, marking its repeats in `__padding__`. Shuffling
    permutes the tars, and then draws from a buffer of `shuffle_buffer` items. Without it, too few `steps`
    to reach the end are an error.
    """

    def __init__(
        self,
        urls: Locations,
        *,
        fields: Selection | None = None,
        kinds: Kinds | None = None,
        fps: float | None = None,
        steps: int | None = None,
        shuffle_buffer: int = 1000,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_counts("Stream", steps=steps, shuffle_buffer=shuffle_buffer)
        self.storage = Storage(storage_options)
        self.urls: list[str] = []
        for given in [urls] if isinstance(urls, str | os.PathLike) else urls:
            url, room = os.fspath(given), MAX_NAMES - len(self.urls)
            self.urls += expand_braces(url, room) if url.startswith(PIPE) else list_tars(self.storage, url)
        require(self.urls, "Stream got no tars; name one or more.")
        refuse_uncommitted(self.storage, [url for url in self.urls if not url.startswith(PIPE)])
        rate = None if fps is None else float(fps)
        self.options = StreamOptions(fields, parse_kinds(kinds), rate, steps, shuffle_buffer)

    def plan(self, stages: Sequence[Stage], batching: Batching) -> StreamPlan:
        return StreamPlan(self.storage, self.urls, self.options, stages, batching)

    def __repr__(self) -> str:
        return f"Stream({first_of(shown(self.urls[0]), len(self.urls))})"
