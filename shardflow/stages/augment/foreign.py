"""Runs a `torchvision.transforms.v2` transform on an item, without leaving any field behind."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from shardflow.codecs import colmap
from shardflow.errors import UsageError
from shardflow.sample import COORDINATES, RASTERS, Item, Kind, Size, main_raster
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits
from shardflow.stages.fields.masks import gather_masks
from shardflow.stages.fields.pending import stack
from shardflow.stages.fields.warp import move_coordinates
from shardflow.stages.stage import require
from shardflow.stages.torch_random import PrivateRandom

_FIT_POINTS = 4096


@dataclass
class Foreign(Op):
    """Each picture meets the transform with the same draw.

    Geometry is found by sending a map of pixel numbers through it as a mask. Id maps and depth are then
    gathered by that map, which keeps their values, and coordinates follow the affine map that it shows.
    """

    transform: Callable[..., Any]
    needs_values = True

    def edit(self, item: Item, rng: Random) -> None:
        seed, fields = rng.getrandbits(63), edits.fields_of(item)
        main = main_raster(fields)
        if main is not None and (self.fields is None or main in self.fields):
            for name, field in fields.items():
                if field.kind in COORDINATES:
                    pictures = edits.main_pictures(item, main)
                    item[name] = self._coordinates(item[name], field.kind, pictures, seed)
                elif field.kind == Kind.COLMAP:
                    require(not field.stacked, f"{self.transform} cannot move {name!r} after Views or Crops.")
                    item[name] = colmap.moved(item[name], lambda size: self._affine(size, Kind.COLMAP, seed))
                elif field.kind == Kind.MASKS and (size := edits.picture_size(item)):
                    item[name] = gather_masks(item[name], self._origins(size, seed).numpy())
        for name, field in edits.fields_of(item, self.fields).items():
            if field.kind in RASTERS:
                item[name] = self._raster(item[name], field.kind, seed)

    def _raster(self, value: Any, kind: Kind, seed: int) -> Any:
        from torchvision import tv_tensors

        if not isinstance(value, torch.Tensor):
            return value and stack([self._raster(entry, kind, seed) for entry in value])
        if kind == Kind.PICTURE:
            with PrivateRandom(seed):
                result = self.transform((tv_tensors.Image if value.ndim == 3 else tv_tensors.Video)(value))
            require(
                isinstance(result, torch.Tensor), f"{self.transform} must return a tensor; use Map for it."
            )
            return result.as_subclass(torch.Tensor)
        numbers = self._origins((value.shape[-2], value.shape[-1]), seed)
        return torch.nn.functional.pad(value.flatten(-2), (1, 0))[..., numbers]

    def _origins(self, size: Size, seed: int) -> torch.Tensor:
        """For each resulting pixel, 1 plus the number of the pixel that it came from, or 0."""
        from torchvision import tv_tensors

        numbers = torch.arange(1, size[0] * size[1] + 1).reshape(size)
        # Two small numbers each survive a trip through float32. The third plane tells real pixels from fill.
        planes = torch.stack([numbers >> 12, numbers & 4095, torch.full(size, 4097)]).int()
        picture = tv_tensors.Image(torch.zeros(3, *size, dtype=torch.uint8))
        try:
            with PrivateRandom(seed):
                _, moved = self.transform(picture, tv_tensors.Mask(planes))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self.transform} cannot carry masks or coordinates along ({error}); use a transform from "
                "torchvision.transforms.v2, or name the pictures with Augment(..., fields=)."
            ) from None
        high, low, real = moved.as_subclass(torch.Tensor).long()
        return (high << 12 | low) * (real == 4097)

    def _coordinates(self, value: Any, kind: Kind, pictures: Any, seed: int) -> Any:
        if value is None or pictures is None:
            return value
        if isinstance(pictures, list):  # they differ in size, and each entry goes with its own
            pairs = zip(value, pictures, strict=True)
            return stack([self._coordinates(entry, kind, picture, seed) for entry, picture in pairs])
        if isinstance(value, list):
            return stack([self._coordinates(entry, kind, pictures, seed) for entry in value])
        return move_coordinates(torch.as_tensor(value), kind, *self._affine(pictures.shape[-2:], kind, seed))

    def _affine(self, size: Size, kind: Kind, seed: int) -> tuple[np.ndarray, Size]:
        """The map of pixels that the transform makes, and the size of its result."""
        numbers = self._origins(size, seed).numpy()
        real = np.flatnonzero(numbers)
        chosen = np.random.default_rng(0).choice(real, _FIT_POINTS) if real.size else real
        after, before = _centres(chosen, numbers.shape[1]), _centres(numbers.flat[chosen] - 1, size[1])
        backward, _, rank, _ = np.linalg.lstsq(after, before, rcond=None)
        if rank < 3 or np.abs(after @ backward - before).max() > 1.5:
            raise UsageError(f"{self.transform} is not affine, so {kind} cannot follow it; drop that field.")
        return np.linalg.inv(backward.T).round(9), (numbers.shape[0], numbers.shape[1])


def _centres(numbers: np.ndarray, width: int) -> np.ndarray:
    rows, columns = np.divmod(numbers, width)
    return np.stack([columns + 0.5, rows + 0.5, np.ones(len(numbers))], axis=1)
