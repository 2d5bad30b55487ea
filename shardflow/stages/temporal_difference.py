from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np
import torch

from shardflow.sample import FIELDS, FRAME_INDICES, Item
from shardflow.stages.fields import edits
from shardflow.stages.fields.pending import Pending
from shardflow.stages.stage import Edit, require

_RED, _GREEN, _BLUE = np.float32([0.2989, 0.587, 0.114])


@dataclass
class TemporalDifference(Edit):
    """With chance `p`, show motion in `video`: each frame in grey, less the next frame of the source.

    The last frame is taken from the one before it instead. The result is uint8 in three equal channels,
    with 128 for no motion, and `time_difference` says whether it was drawn. Only then are neighbours read.
    """

    p: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.p <= 1, f"p={self.p} is a chance; give a number from 0 to 1.")

    def apply(self, item: Item, rng: Random) -> Item:
        count, video = edits.frame_count(item), item["video"]
        require(not item[FIELDS]["video"].stacked, "put TemporalDifference inside Views, or before Crops.")
        item["time_difference"] = rng.random() < self.p
        if not item["time_difference"]:
            return item
        if type(video) is Pending and video.per_frame:
            indices = np.arange(count) if video.indices is None else video.indices
            pairs = _pairs(indices, video.stored.frames)  # type: ignore[attr-defined]
            wanted, places = np.unique(pairs.ravel(), return_inverse=True)
            subtract = partial(_subtract, places.reshape(-1, 2))
            item["video"] = video._replace(indices=wanted).then(subtract, per_frame=False)
            return item
        require(
            type(video) is not list and (np.diff(item[FRAME_INDICES]) == 1).all(),
            "TemporalDifference needs each frame's neighbour, of the same size; put it before any Map.",
        )
        edits.change(item, partial(_subtract, _pairs(np.arange(count), count)), ["video"], per_frame=False)
        return item


def _pairs(indices: np.ndarray, total: int) -> np.ndarray:
    """0, 4, 8 -> (0, 1), (4, 5), (7, 8)."""
    pairs = np.stack([indices, indices + 1], 1)
    pairs[-1] -= 1
    return pairs.clip(0, total - 1)


def _subtract(pairs: np.ndarray, video: torch.Tensor) -> torch.Tensor:
    require(
        video.dtype == torch.uint8 and video.shape[1] == 3,
        f"TemporalDifference takes uint8 RGB frames, and got {video.dtype} in {video.shape[1]} channels.",
    )
    greys = [
        (_RED * red + _GREEN * green + _BLUE * blue).astype(np.int16) for red, green, blue in video.numpy()
    ]
    result = np.empty((len(pairs), *video.shape[1:]), np.uint8)
    for frame, (earlier, later) in zip(result, pairs.tolist(), strict=True):
        twice = greys[earlier] - greys[later] + 255
        frame[:] = (twice + (twice >> 1 & 1) >> 1).astype(np.uint8)  # halves go to the even side
    return torch.from_numpy(result)
