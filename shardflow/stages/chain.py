"""A pipeline's stages: checked, flattened, and split into those before the read and those after it."""

from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import Any

import xxhash

from shardflow.sample import Item
from shardflow.stages.bucket import Bucket, Shape
from shardflow.stages.decode import Decode
from shardflow.stages.filter import Filter
from shardflow.stages.stage import Stage, checked, require

Salted = tuple[Stage, int]

_NO_DRAWS: Any = None  # a stage that draws without saying so fails at once, and is not quietly unrepeatable


class Chain:
    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = [part for stage in stages for part in checked(stage).parts()]
        barrier = next((at for at, stage in enumerate(self.stages) if stage.needs_values), len(self.stages))
        self._check_order(barrier)
        self.decoding = next((stage.decoding for stage in self.stages if isinstance(stage, Decode)), None)
        buckets = [stage.shapes for stage in self.stages if isinstance(stage, Bucket)]
        self.shapes: list[Shape] | list[None] = buckets[0] if buckets else [None]
        require(len(buckets) < 2, "a pipeline takes one Bucket; give it both sizes and frames.")
        last = max((at for at, stage in enumerate(self.stages) if stage.shapes_epoch), default=-1)
        self.planning = [stage for stage in self.stages[: last + 1] if type(stage).plan is not Stage.plan]
        # Draws are keyed by the kind of stage and not its place, so adding another does not change them.
        seen: Counter[str] = Counter()
        salted = []
        for stage in self.stages:
            name = type(stage).__name__
            seen[name] += 1
            salted.append((stage, xxhash.xxh3_64_intdigest(name.encode(), seen[name])))
        self.before_read = [pair for pair in salted[:barrier] if not isinstance(pair[0], Decode | Filter)]
        self.after_read = salted[barrier:]

    def _check_order(self, barrier: int) -> None:
        for stage in self.stages[barrier:]:
            require(
                not stage.shapes_epoch and not isinstance(stage, Decode),
                f"{stage.label} is planned before anything is read, so it cannot follow "
                f"{self.stages[barrier].label}; move it ahead of that.",
            )
        require(
            not any(isinstance(stage, Decode) and (stage.fields or stage.kinds) for stage in self.stages),
            "in a Pipeline, give fields and kinds to Shards or Stream, and not to Decode.",
        )
        windows = [at for at, stage in enumerate(self.stages) if stage.multiplies]
        require(len(windows) < 2, "a pipeline takes one Window; use StrideSample to pick frames within it.")
        for stage in self.stages[: windows[0]] if windows else ():
            require(not stage.selects, f"Window cuts whole videos, so it must come before {stage.label}.")


def run(stages: Iterable[Salted], item: Item, seed: int) -> Item:
    for stage, salt in stages:
        item = stage.apply(item, Random(seed ^ salt) if stage.draws else _NO_DRAWS)
    return item
