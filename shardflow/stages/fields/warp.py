"""Geometry: what one crop, resize, pad or flip does to pictures, maps and coordinates."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as functional

from shardflow.codecs.jpeg import WHOLE, Part
from shardflow.codecs.nearest import nearest
from shardflow.codecs.pool import pooled
from shardflow.sample import Box, Kind, Size
from shardflow.stages.fields.resampling import copy_pixels, resized, scaled

Fill = int | tuple[int, int, int]


class Transform(Protocol):
    @property
    def canvas(self) -> Size:
        """The size of the result."""

    @property
    def matrix(self) -> np.ndarray:
        """3x3, from (x, y, 1) before to after. The corner of the first pixel is at (0, 0)."""

    def raster(self, values: torch.Tensor, kind: Kind) -> torch.Tensor: ...


Geometry = Callable[[Size], Transform]  # one draw, for a raster of any size


class Warp(NamedTuple):
    """Cut `box` from a picture of size `source`, resize it to `size`, put it on a canvas, then flip that."""

    source: Size
    box: Box
    size: Size
    canvas: Size
    offset: tuple[int, int] = (0, 0)  # top and left on the canvas; negative where it overhangs
    flip: bool = False
    fill: Fill = 0
    antialias: bool = True

    @classmethod
    def resize(cls, source: Size, size: Size, antialias: bool = True) -> Self:
        return cls(source, Box(0, 0, *source), size, size, antialias=antialias)

    @classmethod
    def crop(cls, source: Size, box: Box, size: Size) -> Self:
        return cls(source, box, size, size)

    @classmethod
    def cut(cls, source: Size, size: Size, place: tuple[float, float]) -> Self:
        """Crop, or pad, without resizing. `place` runs from 0 to 1, down and across."""
        height, width = min(source[0], size[0]), min(source[1], size[1])
        top, left = round((source[0] - height) * place[0]), round((source[1] - width) * place[1])
        return cls.crop(source, Box(top, left, height, width), (height, width)).centred_on(size)

    @classmethod
    def mirror(cls, source: Size) -> Self:
        return cls(source, Box(0, 0, *source), source, source, flip=True)

    def centred_on(self, canvas: Size, fill: Fill = 0) -> Self:
        """Pad or crop evenly on both sides."""
        top, left = (int((outer - inner) / 2) for outer, inner in zip(canvas, self.size, strict=True))
        return self._replace(canvas=canvas, offset=(top, left), fill=fill)

    @property
    def keeps_whole(self) -> bool:
        return self.box[2:] == self.source

    @property
    def changes_nothing(self) -> bool:
        return self.keeps_whole and self._fills_canvas and self.size == self.source and not self.flip

    @property
    def _fills_canvas(self) -> bool:
        return self.size == self.canvas and self.offset == (0, 0)

    def then(self, after: "Warp") -> "Warp | None":
        """Both as one, if that takes a single resampling and gives the same result."""
        if after._fills_canvas and after.box[2:] == after.size:
            left = self.canvas[1] - after.box.left - after.box.width if self.flip else after.box.left
            offset = self.offset[0] - after.box.top, self.offset[1] - left
            return self._replace(canvas=after.canvas, offset=offset, flip=self.flip != after.flip)
        if after._fills_canvas and self == Warp.mirror(self.source):
            box = after.box._replace(left=self.source[1] - after.box.left - after.box.width)
            return after._replace(box=box, flip=not after.flip)
        return None

    @property
    def matrix(self) -> np.ndarray:
        scale_y, scale_x = self.size[0] / self.box.height, self.size[1] / self.box.width
        x = [scale_x, 0, self.offset[1] - self.box.left * scale_x]
        y = [0, scale_y, self.offset[0] - self.box.top * scale_y]
        return np.array([[-x[0], 0, self.canvas[1] - x[2]] if self.flip else x, y, [0, 0, 1]])

    def raster(self, values: torch.Tensor, kind: Kind) -> torch.Tensor:
        if not values.is_cpu:
            return self.with_torch(values)
        pixels = values.numpy()
        out = pooled((*pixels.shape[:-2], *self.canvas), pixels.dtype)
        if kind == Kind.PICTURE:
            for index in np.ndindex(pixels.shape[:-3]):
                self.paint(pixels[index], out[index])
        else:
            self._place(self._nearest(pixels), out, 0)
        return torch.from_numpy(out)

    def with_torch(self, pictures: torch.Tensor) -> torch.Tensor:
        """For uint8 [..., 3, H, W] on any device. Only the CPU can resize integers."""
        top, left, height, width = self.box
        cut = pictures[..., top : top + height, left : left + width].reshape(-1, 3, height, width).float()
        floats = functional.interpolate(cut, self.size, mode="bilinear", antialias=self.antialias)
        (top, left), fill = self.offset, floats.new_tensor(self.fill).reshape(-1, 1, 1)
        margins = left, self.canvas[1] - left - self.size[1], top, self.canvas[0] - top - self.size[0]
        placed = (functional.pad(floats - fill, margins) + fill).round_().to(torch.uint8)
        return (placed.flip(-1) if self.flip else placed).reshape(*pictures.shape[:-2], *self.canvas)

    def paint(self, pixels: np.ndarray, out: np.ndarray, part: Part = WHOLE) -> None:
        """Warp one [C, H, W] picture into `out`. The decoder may have given a part, or resized it already."""
        top, left, height, width = self.box
        if pixels.shape[1:] != self.size or (height, width) != self.source:
            reduction, top, left = part.reduction, top - part.top, left - part.left
            rows = slice(top // reduction, -(-(top + height) // reduction))
            columns = slice(left // reduction, -(-(left + width) // reduction))
            pixels = self._resample(pixels[:, rows, columns], reduction)
        self._place(pixels, out, self.fill)

    def _resample(self, pixels: np.ndarray, reduction: int) -> np.ndarray:
        _, height, width = pixels.shape
        if (height, width) == self.size:
            return pixels
        if (height * reduction, width * reduction) == self.box[2:]:
            return resized(pixels, self.size, self.antialias)
        # The last reduced row or column is partly outside the box, so give the true scale and trim.
        scales = [(new + 1e-6) * reduction / old for new, old in zip(self.size, self.box[2:], strict=True)]
        return scaled(pixels, scales)[:, : self.size[0], : self.size[1]]

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        top, left, height, width = self.box
        values = values[..., top : top + height, left : left + width]
        interleaved = int(values.ndim == 3 and values.strides[0] < values.strides[2])
        values = np.moveaxis(values, 0, -1) if interleaved else values  # or `take` would copy it into planes
        values = nearest(values, self.size, values.ndim - 2 - interleaved)
        return np.moveaxis(values, -1, 0) if interleaved else values

    def _place(self, content: np.ndarray, out: np.ndarray, fill: Fill) -> None:
        if self.flip:
            out = out[..., ::-1]
        if self._fills_canvas:
            copy_pixels(content, out)
            return
        (top, left), (height, width) = self.offset, self.canvas
        y0, y1 = min(max(top, 0), height), min(max(top + self.size[0], 0), height)
        x0, x1 = min(max(left, 0), width), min(max(left + self.size[1], 0), width)
        colour = fill if isinstance(fill, int) else np.array(fill, out.dtype)[:, None, None]
        if y1 - y0 < height:
            out[..., :y0, :] = out[..., y1:, :] = colour
        if x1 - x0 < width:
            out[..., y0:y1, :x0] = out[..., y0:y1, x1:] = colour
        if y0 < y1 and x0 < x1:
            copy_pixels(content[..., y0 - top : y1 - top, x0 - left : x1 - left], out[..., y0:y1, x0:x1])


def move_coordinates(values: torch.Tensor, kind: Kind, matrix: np.ndarray, canvas: Size) -> torch.Tensor:
    """Boxes are clamped to the canvas. Points may leave it. A flip makes the focal length in x negative."""
    values = values if values.is_floating_point() else values.float()
    affine = torch.from_numpy(matrix).to(values.dtype)
    if kind == Kind.INTRINSICS:
        return affine @ values
    if not values.numel():
        return values
    if kind == Kind.POINTS:
        return torch.cat([values[..., :2] @ affine[:2, :2].T + affine[:2, 2], values[..., 2:]], dim=-1)
    corners = values[..., [0, 1, 2, 1, 0, 3, 2, 3]].unflatten(-1, (4, 2)) @ affine[:2, :2].T + affine[:2, 2]
    boxes = torch.cat([corners.amin(-2), corners.amax(-2)], dim=-1)
    return boxes.clamp(min=0).minimum(boxes.new_tensor(canvas[::-1] * 2))
