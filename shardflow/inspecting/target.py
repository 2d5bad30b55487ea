"""From what the command line names, a dataset or `module:function`, to a pipeline."""

import inspect
import os
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from typing import Any

import numpy as np

from shardflow.errors import UsageError
from shardflow.inspecting.layers import shown_positions
from shardflow.loading import load_function
from shardflow.pipeline.job import Job
from shardflow.pipeline.loader import Loader
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.plan import Share
from shardflow.pipeline.shards import Shards
from shardflow.sample import FRAME_INDICES, Item, parse_kinds
from shardflow.stages.assemble_scene import AssembleScene
from shardflow.stages.decode import Decode
from shardflow.stages.fields import edits
from shardflow.stages.letterbox import Letterbox
from shardflow.stages.stage import Edit, Stage, require
from shardflow.stages.stride_sample import StrideSample

_FUNCTION = re.compile(r"([\w.]+|.*\.py):\w+")


class Clip(StrideSample):
    """Lets stills pass, since a dataset may hold both."""

    def apply(self, item: Item, rng: Random) -> Item:
        return super().apply(item, rng) if FRAME_INDICES in item else item


@dataclass
class Thin(Edit):
    """Keeps no more frames than are shown, so that a long video is not decoded whole."""

    most: int
    draws = False

    def apply(self, item: Item, rng: Random) -> Item:
        if FRAME_INDICES in item:
            edits.take(item, "time", np.array(shown_positions(edits.frame_count(item), self.most)))
        return item


def whole_samples(source: Shards, frames: int) -> Pipeline:
    """What `preview` shows of a dataset."""
    return Pipeline(source, *_decoding(source), Thin(frames), shuffle=True, on_error="replace")


def typical_training(source: Shards) -> Pipeline:
    """What `profile` runs on a dataset."""
    footage = any(
        rows["num_frames"].null_count < len(rows) for rows in islice(source.scan(["num_frames"]), 1)
    )
    stages = [*_decoding(source), *([Clip(8, 4)] if footage else []), Letterbox(224, 224)]
    return Pipeline(source, *stages, batch_size=8 if footage else 32, shuffle=True)


def _decoding(source: Shards) -> list[Stage]:
    has_views = any(field.axis == "view" for field in parse_kinds(source.layout.schema).values())
    return [Decode(), AssembleScene(incomplete="keep")] if has_views else [Decode()]


def open_target(
    target: str, arguments: Sequence[str], default: Callable[[Shards], Pipeline], **options: Any
) -> Loader:
    """A dataset gets the `default` pipeline. Those `options` that are set go to `Shards` or the function."""
    options = {name: value for name, value in options.items() if value}
    if os.path.exists(target) or not _FUNCTION.fullmatch(target):
        require(not arguments, "only a module:function takes arguments; name one dataset, and quote a glob.")
        return Loader(default(Shards(target, **options)))
    function = load_function(target)
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise UsageError(f"cannot call {target}: {error}; give its arguments after its name.") from None
    made = function(*arguments, **options)
    require(
        isinstance(made, Pipeline | Loader),
        f"{target} returned a {type(made).__name__}; have it return a Pipeline or a Loader.",
    )
    return made if isinstance(made, Loader) else Loader(made)


def first_jobs(pipeline: Pipeline, count: int, epoch: int = 0) -> Generator[Job]:
    """The first items that this rank would get, planned and not yet decoded."""
    with closing(pipeline.work.plan.steps(Share(epoch, 0, 1, pipeline.topology))) as steps:
        yield from islice(chain.from_iterable(steps), count)
