"""The source that draws on several others."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from shardflow.pipeline.indexed_plan import Feed, IndexedPlan
from shardflow.pipeline.plan import Batching
from shardflow.pipeline.shards import Shards
from shardflow.stages.stage import Stage, require, require_counts

if TYPE_CHECKING:
    from shardflow.pipeline.pipeline import Pipeline


class Mix:
    """Items from several pipelines, in proportion to `weights` (by default, to their sizes).

    Each keeps its own stages, and is used up before any of its items comes again; batching and shuffling
    are those of the pipeline around the mix. An item's `__source__` is its pipeline's position, or its
    name if they are given as a dict. An epoch has `epoch_size` items: by default, as many as there are.
    """

    def __init__(
        self,
        pipelines: "Sequence[Pipeline | Shards] | Mapping[str, Pipeline | Shards]",
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        epoch_size: int | None = None,
    ) -> None:
        named = dict(pipelines.items() if isinstance(pipelines, Mapping) else enumerate(pipelines))
        require(named, "Mix needs at least one pipeline.")
        require_counts("Mix", epoch_size=epoch_size)
        self.feeds = [_feed(name, pipeline) for name, pipeline in named.items()]
        if isinstance(weights, Mapping):
            require(
                set(weights) == set(named), f"Mix got weights for {list(weights)}, and sources {list(named)}."
            )
            weights = [weights[str(name)] for name in named]
        self.weights, self.epoch_size = None if weights is None else [*map(float, weights)], epoch_size
        if self.weights is not None:
            valid = all(0 <= weight < math.inf for weight in self.weights) and sum(self.weights) > 0
            require(
                valid and len(self.weights) == len(named),
                f"Mix got weights={weights} for {len(named)} sources; give each one of 0 or more, not all 0.",
            )

    def plan(self, stages: Sequence[Stage], batching: Batching) -> IndexedPlan:
        feeds = [feed._replace(stages=[*feed.stages, *stages]) for feed in self.feeds]
        return IndexedPlan(feeds, batching, self.weights, self.epoch_size)

    def __repr__(self) -> str:
        return f"Mix({[feed.source for feed in self.feeds]}, weights={self.weights})"


def _feed(name: object, pipeline: "Pipeline | Shards") -> Feed:
    assert isinstance(name, int | str)
    if isinstance(pipeline, Shards):
        return Feed(pipeline, (), name)
    source = getattr(pipeline, "source", None)
    require(
        isinstance(source, Shards),
        f"Mix takes Shards, or pipelines that read Shards; source {name} is neither.",
    )
    assert isinstance(source, Shards)
    return Feed(source, pipeline.stages, name)
