"""A classification task for any dataset of videos, frames or images."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

import shardflow as sf
from shardflow.sample import Item
from shardflow.training.settings import Settings


class Task(NamedTuple):
    pipeline: sf.Pipeline  # its batches have `label`, and the pictures under `field`
    field: str
    classes: int
    description: str


def make_task(url: str, settings: Settings) -> Task:
    """Tell the dataset's classes apart or, if it has none, how a clip's colours have been swapped."""
    source = sf.Shards(url)
    stored = source.dataset.manifest.fields or {}
    field = next((name for name in ("video", "image") if name in stored), None)
    if field is None:
        raise sf.UsageError(
            f"{source!r} has no field 'video' or 'image'; make one with `shardflow convert videos`, "
            "`frames` or `images`."
        )
    stages: list[sf.Stage] = [sf.Decode()]
    if field == "video":
        stages += [sf.Window(2 * settings.frames), sf.StrideSample(settings.frames, stride=(1, 2))]
    stages.append(sf.Augment(sf.RandomResizedCrop(settings.size, scale=(0.6, 1)), sf.ColorJitter(0.2, 0.2)))
    if source.classes:
        classes, description = len(source.classes), f"{len(source.classes):,} classes"
        if unlabelled := sum(rows["label"].null_count for rows in source.rows(["label"])):
            stages.insert(0, sf.Filter(pc.field("label").is_valid()))
            description += f" (leaving out {unlabelled:,} without a class)"
    else:
        classes, description = 3, "no classes, so the model learns to spot swapped colours"
        stages.append(sf.Map(partial(_swap_colours, field)))
    pipeline = sf.Pipeline(
        sf.Shards(url, fields=[field]),
        *stages,
        global_batch_size=settings.global_batch_size,
        shuffle=True,
        seed=settings.seed,
    )
    return Task(pipeline, field, classes, f"{len(source):,} {field}s, {description}")


def _swap_colours(field: str, item: Item, rng: np.random.Generator) -> Item:
    shift = int(rng.integers(3))  # RGB, BRG or GBR
    return item | {field: item[field].roll(shift, dims=-3), "label": shift}
