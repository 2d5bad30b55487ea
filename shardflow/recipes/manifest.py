"""Stills and frame sequences with a task, a prompt and a label, for vision-language models."""

from collections.abc import Sequence
from typing import Any

from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.recipes.options import split_options
from shardflow.recipes.splits import only_split
from shardflow.sample import FRAME_INDICES, FRAME_TIMES, Item
from shardflow.shards.locate import Location
from shardflow.stages.decode import Decode
from shardflow.stages.map import Map
from shardflow.stages.stage import Stage
from shardflow.stages.to_pil import ToPIL

_PLURALS = {"prompt": "prompts", "label": "labels", "task": "tasks"}


def frame_manifest(
    url: Location, *, split: str | None = None, stages: Sequence[Stage] = (), **options: Any
) -> Pipeline:
    """Items of `frames` (RGB PIL images; one for a still), `prompt`, `label`, `task` and any other fields.

    Batches are plain lists, under `frames`, `prompts`, `labels`, `tasks` and the other fields' own names.
    `stages`, such as a `Resize`, run before the pictures become PIL images. Other options go to `Shards`
    and `Pipeline`.
    """
    source_options, options = split_options(options)
    source = Shards(url, **source_options)
    if options.get("batch_size") or options.get("global_batch_size"):
        options.setdefault("collate", collate_lists)
    return Pipeline(
        source, *only_split(source, split), Decode(), *stages, ToPIL(), Map(_as_record), **options
    )


def _as_record(item: Item) -> Item:
    frames = item.pop("video") if "video" in item else [item.pop("image")]
    rest = {name: value for name, value in item.items() if name not in (FRAME_INDICES, FRAME_TIMES)}
    return {"frames": frames} | dict.fromkeys(_PLURALS) | rest


def collate_lists(items: Sequence[Item]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for item in items for name in item)
    # A record's own `labels` would otherwise take the place of the batch's.
    renamed = _PLURALS | {plural: f"source_{plural}" for plural in _PLURALS.values()}
    return {renamed.get(name, name): [item.get(name) for item in items] for name in names}
