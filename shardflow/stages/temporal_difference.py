from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from shardflow.sample import FIELDS, FRAME_INDICES, Box, Item, Kind, Span
from shardflow.stages.fields import edits
from shardflow.stages.fields.pending import Allocate, Derived, Pending, Read, after_steps
from shardflow.stages.fields.stored import Frames, picture_room
from shardflow.stages.fields.warp import Warp
from shardflow.stages.stage import Edit, require

_RED, _GREEN, _BLUE = map(np.float32, (0.2989, 0.587, 0.114))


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
        if type(video) is Pending and video.per_frame and isinstance(video.stored, Frames):
            indices = np.arange(count) if video.indices is None else video.indices
            stored = _Differences(video, _pairs(indices, video.stored.frames))
            item["video"] = Pending(stored, video.field, count, video.size, fuses=True)
            return item
        require(
            type(video) is not list and (np.diff(item[FRAME_INDICES]) == 1).all(),
            "TemporalDifference needs each frame's neighbour, of the same size; put it before any Map.",
        )
        edits.change(item, _of_whole, ["video"], per_frame=False)
        return item


@dataclass
class _Differences(Derived):
    """Pairs of stored frames, subtracted only within the box that a later crop keeps."""

    video: Pending
    pairs: np.ndarray

    def inputs(self, requests: Sequence[Pending]) -> list[Pending]:
        return [self._source(request)[0] for request in requests]

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return self.video.stored.spans(self.inputs(requests))

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        sources, pairs = zip(*map(self._source, requests), strict=True)
        results = []
        loaded = self.video.stored.load(sources, read, _scratch)
        for request, source, own, frames in zip(requests, sources, pairs, loaded, strict=True):
            frames = after_steps(source, frames)
            size = frames.shape[-2], frames.shape[-1]
            warp = (request.warp or Warp.resize(size, size))._replace(source=size, box=Box(0, 0, *size))
            result = picture_room((len(own), 3, *warp.canvas), allocate)
            for out, difference in zip(result, _subtract(frames, own), strict=True):
                warp.paint(difference, out)
            results.append(torch.from_numpy(result))
        return results

    def _source(self, request: Pending) -> tuple[Pending, np.ndarray]:
        """The frames that a request needs, and its pairs as positions among them."""
        pairs = self.pairs if request.indices is None else self.pairs[request.indices]
        wanted, places = np.unique(pairs.ravel(), return_inverse=True)
        source = self.video._replace(indices=wanted)
        if warp := request.warp:
            source = source.transformed(Warp.crop(warp.source, warp.box, warp.box[2:]), Kind.PICTURE)
        return source, places.reshape(-1, 2)


def _scratch(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.uint8)  # every crop has another size, so the pool would keep many


def _pairs(indices: np.ndarray, total: int) -> np.ndarray:
    """0, 4, 8 -> (0, 1), (4, 5), (7, 8)."""
    pairs = np.stack([indices, indices + 1], 1)
    pairs[-1] -= 1
    return pairs.clip(0, total - 1)


def _of_whole(video: torch.Tensor) -> torch.Tensor:
    differences = list(_subtract(video, _pairs(np.arange(len(video)), len(video))))
    return torch.from_numpy(np.stack(differences).repeat(3, 1))


def _subtract(video: torch.Tensor, pairs: np.ndarray) -> Iterator[np.ndarray]:
    """Each as uint8 [1, H, W]."""
    require(
        video.dtype == torch.uint8 and video.shape[1] == 3,
        f"TemporalDifference takes uint8 RGB frames, and got {video.dtype} in {video.shape[1]} channels.",
    )
    greys = [
        (_RED * red + _GREEN * green + _BLUE * blue).astype(np.int16) for red, green, blue in video.numpy()
    ]
    for earlier, later in pairs.tolist():
        twice = greys[earlier] - greys[later] + 255
        yield ((twice + (twice >> 1 & 1)) >> 1).astype(np.uint8)[None]  # halves go to the even side
