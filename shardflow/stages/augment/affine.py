import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as functional

from shardflow.sample import Item, Kind, Size
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits


@dataclass
class RandomAffine(Op):
    """Turn and shear by up to these degrees, shift by up to this share of the size, and zoom."""

    degrees: float = 0.0
    translate: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    shear: float = 0.0
    fill: int = 0

    def edit(self, item: Item, rng: Random) -> None:
        angle, shear = (math.radians(rng.uniform(-limit, limit)) for limit in (self.degrees, self.shear))
        shift = np.array([rng.uniform(-self.translate, self.translate) for _ in "xy"])
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = rng.uniform(*self.scale) * turn @ [[1, math.tan(shear)], [0, 1]]

        def about_centre(size: Size) -> Affine:
            extent, matrix = np.array(size[::-1]), np.eye(3)
            matrix[:2, :2], matrix[:2, 2] = linear, extent * (0.5 + shift) - linear @ extent / 2
            return Affine(size, matrix, self.fill)

        edits.move(item, about_centre, self.fields)


class Affine(NamedTuple):
    canvas: Size
    matrix: np.ndarray
    fill: int

    def raster(self, values: torch.Tensor, kind: Kind) -> torch.Tensor:
        height, width = self.canvas
        inverse = np.linalg.inv(self.matrix)
        columns, rows = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
        x, y = (inverse[axis, 0] * columns + inverse[axis, 1] * rows + inverse[axis, 2] for axis in (0, 1))
        if kind != Kind.PICTURE:
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            nearest = values.numpy()[..., y.astype(int).clip(0, height - 1), x.astype(int).clip(0, width - 1)]
            return torch.from_numpy(np.ascontiguousarray(np.where(inside, nearest, nearest.dtype.type(0))))
        grid = (
            torch.from_numpy(np.stack([2 * x / width - 1, 2 * y / height - 1], axis=-1))
            .float()
            .to(values.device)
        )
        planes = values.reshape(1, -1, height, width).float() - self.fill
        moved = functional.grid_sample(planes, grid[None], align_corners=False) + self.fill
        return (
            (moved if values.is_floating_point() else moved.round_()).to(values.dtype).reshape(values.shape)
        )
