from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import torch

from shardflow.sample import Item
from shardflow.stages.fields import edits
from shardflow.stages.fields.pending import Pending
from shardflow.stages.stage import Edit, require
from shardflow.stages.torch_random import PrivateRandom


@dataclass
class EachFrame(Edit):
    """Pass each frame of `video`, uint8 [3, H, W], through `function` as it is decoded.

    The frames of an item all get the same draws from torch's generator. The function may change their size,
    so stages that resize or crop must come before this one, or after a `Map`.
    """

    function: Callable[[torch.Tensor], torch.Tensor]

    def apply(self, item: Item, rng: Random) -> Item:
        edits.change(item, partial(self._transform, rng.getrandbits(63)), ["video"])
        if type(video := item.get("video")) is Pending:
            item["video"] = video._replace(size=None)
        return item

    def _transform(self, seed: int, frames: torch.Tensor) -> torch.Tensor:
        if frames.ndim > 3:
            return torch.stack([self._transform(seed, frame) for frame in frames])
        with PrivateRandom(seed):
            result = self.function(frames)
        require(
            isinstance(result, torch.Tensor), f"{self!r} gave a {type(result).__name__}; return a tensor."
        )
        return result

    def __repr__(self) -> str:
        return f"EachFrame({getattr(self.function, '__name__', type(self.function).__name__)})"
