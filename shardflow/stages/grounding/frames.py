"""Which frames a grounding item has."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch

from shardflow.sample import FIELDS, FRAME_INDICES, PER_FRAME, Item, Kind
from shardflow.stages.fields import edits
from shardflow.stages.stage import Edit, Stage, require, require_counts

POSITIONS = "frame_positions"


@dataclass
class AnnotatedFrames(Edit):
    """Keep the frames of a video that its annotation file lists, in that order.

    `frame_positions` then counts along that list, while `frame_indices` counts along the video.
    """

    draws = False
    selects = True

    def apply(self, item: Item, rng: Random) -> Item:
        if (listed := item.pop("annotated_frames", None)) is not None:
            edits.take(item, "time", listed)
        item[POSITIONS] = np.arange(edits.frame_count(item))
        item[FIELDS] = item[FIELDS] | {POSITIONS: PER_FRAME}
        return item


@dataclass
class Tile(Stage):
    """Make a still's `image` a `video` of so many equal frames, each with its boxes, masks and points."""

    frames: int
    draws = False

    def __post_init__(self) -> None:
        require_counts("Tile", frames=self.frames)

    def apply(self, item: Item, rng: Random) -> Item:
        fields = edits.fields_of(item)
        require("image" in fields and FRAME_INDICES not in item, "Tile needs a still, in the field `image`.")
        tiled = {}
        for name, field in fields.items():
            if field.kind != Kind.OPAQUE and field.axis is None:
                require(
                    not field.stacked, "Tile makes frames of a single still; put it before Views or Crops."
                )
                value, name = item.pop(name), "video" if name == "image" else name
                is_tensor = isinstance(value, torch.Tensor)
                item[name] = torch.stack([value] * self.frames) if is_tensor else [value] * self.frames
                tiled[name] = replace(field, axis="time")
        item[FRAME_INDICES] = np.zeros(self.frames, np.int64)
        item[FIELDS] = item[FIELDS] | tiled | {FRAME_INDICES: PER_FRAME}
        return item
