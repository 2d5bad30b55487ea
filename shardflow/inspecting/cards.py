"""Loads a pipeline's first items, and makes a card of text and pictures for each."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np

from shardflow.errors import BadDataError
from shardflow.inspecting.colours import picture_colours
from shardflow.inspecting.layers import Layer, View, views_of
from shardflow.inspecting.outline import Leaves, is_array, is_text, leaves_of, pictures_among, summary_of
from shardflow.inspecting.strips import Strip, strips_of
from shardflow.inspecting.target import first_jobs
from shardflow.pipeline.job import BadSample, Job
from shardflow.pipeline.pipeline import Pipeline
from shardflow.sample import RASTERS, Item
from shardflow.stages.stage import Stage, require
from shardflow.wording import one_line

_MAX_PIXELS = 2**26  # of all tiles together
_MAX_STRIPS = 32
_MAX_LINES = 24
_CAPTION_CELLS = 2000


class Card(NamedTuple):
    key: str
    captions: list[tuple[str, str]]  # names and text
    details: str  # everything else that the item holds
    strips: list[Strip]


class _Watcher(Stage):
    """Stands between the stages after the read, and keeps the last form of the item that it can draw."""

    draws = False

    def __init__(self, most: int) -> None:
        self.views, self._most = list[View](), most
        self.stages_since = 0  # that the item has been through since that form

    def apply(self, item: Item, rng: Random) -> Item:
        views = views_of(item, self._most)
        self.stages_since += 1
        if views and (views[0].has_picture or not (self.views and self.views[0].has_picture)):
            self.views, self.stages_since = views, 0
        return item


def make_cards(pipeline: Pipeline, *, items: int, frames: int, size: int, epoch: int = 0) -> Iterator[Card]:
    """`frames` is the most in a row, and `size` the longer side of each."""
    pixels = 0
    with closing(first_jobs(pipeline, items, epoch)) as jobs:
        for job in jobs:
            card = _card(pipeline, job, frames, size)
            pixels += sum(tile.width * tile.height for strip in card.strips for tile in strip.tiles)
            require(
                pixels <= _MAX_PIXELS,
                f"the preview would have over {_MAX_PIXELS:,} pixels; lower --items, --frames or --size.",
            )
            yield card


def _card(pipeline: Pipeline, job: Job, frames: int, size: int) -> Card:
    watcher, key, bad = _Watcher(frames), one_line(job.key, 200), list[BadSample]()
    late, job.chain = job.chain.after_read, copy.copy(job.chain)
    job.chain.after_read = [(watcher, 0), *(each for pair in late for each in (pair, (watcher, 0)))]
    try:
        item = replace(pipeline.work, replace_bad=False).item(job, None, defaultdict(float), bad)
    except BadDataError:
        if not pipeline.work.replace_bad:
            raise
        return Card(key, [("bad, and replaced", one_line(bad[0].reason, _CAPTION_CELLS))], "", [])
    leaves, views = leaves_of(item), watcher.views
    drawn = [layer for view in views for layer in view.layers if layer.field.kind in RASTERS]
    known = () if watcher.stages_since else {layer.name for layer in drawn}
    others = []
    for layer in islice(pictures_among(leaves, frames, known), _MAX_STRIPS):
        if not _repeats(layer, drawn):
            drawn.append(layer)
            others.append(View("", [layer]))
    when = f", before {late[-watcher.stages_since][0].label}" if views and watcher.stages_since else ""
    strips = chain(
        (_tidied(strip, when) for view in views for strip in strips_of(view, size)),
        (_tidied(strip, "") for view in others for strip in strips_of(view, size)),
    )
    return Card(key, *_texts(leaves, job.key, _classes(pipeline)), [*islice(strips, _MAX_STRIPS)])


def _repeats(layer: Layer, drawn: Sequence[Layer]) -> bool:
    """Whether the finished item's picture is one that is drawn already, perhaps by another name or type."""
    own: list[Any] = picture_colours(layer.entries).frames
    for other in drawn:
        comparable = [each for each in other.entries if each is not None and len(each) in (1, 3)]
        theirs: list[Any] = picture_colours(comparable).frames
        if len(own) == len(theirs) and all(map(np.array_equal, own, theirs)):
            return True
    return False


def _tidied(strip: Strip, when: str) -> Strip:
    labels = [one_line(label, 40) for label in strip.labels]
    return Strip(one_line(strip.title + when, 200), strip.tiles, labels)


def _classes(pipeline: Pipeline) -> Sequence[str]:
    return getattr(pipeline.source, "classes", None) or ()


def _texts(leaves: Leaves, key: str, classes: Sequence[str]) -> tuple[list[tuple[str, str]], str]:
    captions, details = [], []
    for path, values in sorted(leaves.items(), key=lambda pair: not is_array(pair[1])):
        name, text = one_line(path, 60), summary_of(values)
        if is_text(values) and text in ("", key):
            continue
        if path == "label" and text.isdecimal() and int(text) < len(classes):
            text = f"{text} ({classes[int(text)]})"
        if is_text(values) or path == "label":
            captions.append((name, one_line(text, _CAPTION_CELLS)))
        else:
            details.append(f"{name}: {one_line(text, 60)}")
    more = max(len(captions) - _MAX_LINES, 0) + max(len(details) - _MAX_LINES, 0)
    return captions[:_MAX_LINES], "  ·  ".join([*details[:_MAX_LINES], *([f"{more:,} more"] if more else [])])
