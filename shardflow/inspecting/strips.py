"""Draws an item's layers as rows of small pictures, with masks, boxes and points laid over the main one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from shardflow.inspecting import colours
from shardflow.inspecting.colours import PALETTE, Coloured
from shardflow.inspecting.layers import Layer, View
from shardflow.sample import RASTERS, Kind

_MASK_OPACITY = 0.45
_MAX_MARKS = 1000  # boxes or points on one picture
_ABSENT = (46, 50, 60)


class Strip(NamedTuple):
    title: str
    tiles: list[Image.Image]
    labels: list[str]


def strips_of(view: View, size: int) -> Iterator[Strip]:
    """`size` is the longer side of each tile."""
    main, *others = view.layers
    overlays = [layer for layer in others if _lies_on(layer, main)]
    for layer in [main, *(layer for layer in others if layer.field.kind in RASTERS)]:
        if not any(layer is overlay for overlay in overlays):
            yield _strip(layer, overlays if layer is main else [], view.name, size)


def _lies_on(layer: Layer, main: Layer) -> bool:
    in_step = layer.field.axis is None or (layer.field.axis, layer.total) == (main.field.axis, main.total)
    if layer.field.kind != Kind.ID_MAP:
        return in_step and layer.field.kind not in RASTERS
    return (
        in_step
        and main.field.kind == Kind.PICTURE
        and _sizes(layer) <= _sizes(main)
        and not colours.holds_colours(layer.entries)
    )


def _sizes(layer: Layer) -> set[tuple[int, ...]]:
    return {entry.shape[1:] for entry in layer.entries if entry is not None}


def _coloured(layer: Layer) -> Coloured:
    if layer.field.kind == Kind.DEPTH:
        return colours.depth_colours(layer.entries)
    if layer.field.kind == Kind.PICTURE or colours.holds_colours(layer.entries):
        return colours.picture_colours(layer.entries)
    return Coloured([None if e is None else colours.id_colours(colours.ids_of(e)) for e in layer.entries])


def _strip(layer: Layer, overlays: Sequence[Layer], view: str, size: int) -> Strip:
    frames, scale = _coloured(layer)
    resampling = Image.Resampling.LANCZOS if layer.field.kind == Kind.PICTURE else Image.Resampling.NEAREST
    tiles: list[Image.Image | None] = []
    for at, frame in enumerate(frames):
        tile = None if frame is None else _fitted(frame, size, resampling)
        masks = 0
        for overlay in sorted(overlays, key=lambda each: each.field.kind != Kind.ID_MAP):
            entry = overlay.entries[at if overlay.field.axis else 0]
            if tile is None or frame is None or entry is None:
                continue
            if overlay.field.kind == Kind.ID_MAP:
                tile, masks = _tinted(tile, colours.ids_of(entry), masks), masks + 1
            else:
                _mark(tile, entry[:_MAX_MARKS], overlay.field.kind, tile.width / frame.shape[1])
        tiles.append(tile)
    blank = Image.new("RGB", next((tile.size for tile in tiles if tile), (size, size)), _ABSENT)
    labels = [label if tile else f"{label} absent" for label, tile in zip(layer.labels, tiles, strict=True)]
    names = " + ".join([layer.name + view, *(overlay.name for overlay in overlays)])
    title = ", ".join(filter(None, [names, *_extent(layer), scale]))
    return Strip(title, [tile or blank for tile in tiles], labels)


def _extent(layer: Layer) -> Iterator[str]:
    if len(sizes := _sizes(layer)) == 1:
        yield "{1}x{0}".format(*sizes.pop())
    if len(layer.entries) < layer.total:
        yield f"{len(layer.entries)} of {layer.total:,} {'views' if layer.field.axis == 'view' else 'frames'}"


def _fitted(frame: np.ndarray, size: int, resampling: Image.Resampling) -> Image.Image:
    height, width = (max(round(side * size / max(frame.shape[:2])), 1) for side in frame.shape[:2])
    enlarged = size > max(frame.shape[:2])  # shows its pixels, and is not smoothed
    image = Image.fromarray(np.ascontiguousarray(frame))
    return image.resize((width, height), Image.Resampling.NEAREST if enlarged else resampling)


def _tinted(tile: Image.Image, ids: np.ndarray, shift: int) -> Image.Image:
    """Translucent inside each mask, and solid along its edge."""
    rows = ((np.arange(tile.height) + 0.5) * ids.shape[0] / tile.height).astype(int)
    columns = ((np.arange(tile.width) + 0.5) * ids.shape[1] / tile.width).astype(int)
    ids = ids[np.ix_(rows, columns)]
    around = np.pad(ids, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    opacity = np.where((np.stack(neighbours) != ids).any(0), 1, _MASK_OPACITY) * (ids != 0)
    tint = Image.fromarray(colours.id_colours(ids, shift))
    return Image.composite(tint, tile, Image.fromarray((opacity * 255).astype(np.uint8)))


def _mark(tile: Image.Image, rows: np.ndarray, kind: Kind, scale: float) -> None:
    """An object keeps its colour from frame to frame, and shares it with its mask."""
    draw, reach = ImageDraw.Draw(tile), 2 * max(tile.size)
    for number, row in enumerate((rows * scale).clip(-reach, reach).tolist()):
        colour = tuple(PALETTE[number % len(PALETTE)].tolist())
        if kind == Kind.BOXES and len(row) >= 4 and row[2] > row[0] and row[3] > row[1]:
            left, top, right, bottom = (round(side) for side in row[:4])
            draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=2)
        elif kind == Kind.POINTS and len(row) >= 2 and np.isfinite(row[:2]).all():
            draw.circle(row[:2], 3, fill=colour, outline="black")
