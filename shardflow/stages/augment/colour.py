"""Changes to pictures alone. Id maps and depth are never touched."""

import math
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from shardflow.sample import Item
from shardflow.stages.augment.op import Op
from shardflow.stages.fields import edits
from shardflow.stages.stage import require


def _kernels() -> Any:
    from torchvision.transforms.v2 import functional  # takes seconds, which most pipelines need not pay

    return functional


@dataclass
class ColorJitter(Op):
    """Scale brightness, contrast and saturation by up to these shares, and turn the hue, in random order."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = min(self.brightness, self.contrast, self.saturation, self.hue) >= 0 and self.hue <= 0.5
        require(valid, f"{self!r}: give strengths of 0 or more, and a hue of at most 0.5.")
        _kernels()

    def edit(self, item: Item, rng: Random) -> None:
        names = [name for name in ("brightness", "contrast", "saturation", "hue") if getattr(self, name)]
        rng.shuffle(names)
        for name in names:
            strength = getattr(self, name)
            low, high = (-strength, strength) if name == "hue" else (max(1 - strength, 0), 1 + strength)
            adjust = getattr(_kernels(), f"adjust_{name}")
            edits.change(item, partial(adjust, **{f"{name}_factor": rng.uniform(low, high)}), self.fields)


@dataclass
class Grayscale(Op):
    p: float = 0.1

    def edit(self, item: Item, rng: Random) -> None:
        edits.change(item, partial(_kernels().rgb_to_grayscale, num_output_channels=3), self.fields)


@dataclass
class GaussianBlur(Op):
    """`sigma` is in pixels: a number, or a range to draw from."""

    sigma: float | tuple[float, float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range = self.sigma if isinstance(self.sigma, tuple | list) else (self.sigma, self.sigma)
        require(0 < self._range[0] <= self._range[1], f"sigma={self.sigma}; give numbers above 0.")

    def edit(self, item: Item, rng: Random) -> None:
        sigma = rng.uniform(*self._range)

        def blur(pictures: Any) -> Any:
            radius = min(math.ceil(3 * sigma), min(pictures.shape[-2:]) - 1)
            # One pass each way costs far less than a square kernel.
            across = _kernels().gaussian_blur(pictures.float(), [2 * radius + 1, 1], [sigma, sigma])
            return (
                _kernels()
                .gaussian_blur(across, [1, 2 * radius + 1], [sigma, sigma])
                .round_()
                .to(pictures.dtype)
            )

        edits.change(item, blur, self.fields)
