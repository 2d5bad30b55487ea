from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from random import Random
from typing import Any, Literal

import numpy as np

from shardflow.errors import BadDataError, UsageError
from shardflow.sample import FIELDS, RASTERS, Item, Kind
from shardflow.stages.fields import edits
from shardflow.stages.fields.framewise import map_frames
from shardflow.stages.fields.pending import Pending
from shardflow.stages.fields.stored import check_matches
from shardflow.stages.stage import Edit, require


@dataclass
class Composite(Edit):
    """Replace the fields named in `layers`, which have one size, with one RGB picture field, `into`.

    With "over", each layer covers those before it wherever it is not black. "max" keeps the brightest value
    of each channel. "channels" makes up to three grey layers the red, green and blue. `palettes` gives, for
    any layer of ids, the RGB colour of each id from 0 on.
    """

    layers: Sequence[str]
    into: str
    _: KW_ONLY
    mode: Literal["over", "max", "channels"] = "over"
    palettes: Mapping[str, Any] | None = None
    draws = False

    def __post_init__(self) -> None:
        require(self.layers and not isinstance(self.layers, str), "Composite needs a list of fields.")
        require(self.mode in _MODES, f"mode={self.mode!r}; use {', '.join(map(repr, _MODES))}.")
        require(self.mode != "channels" or len(self.layers) <= 3, "mode='channels' takes up to three layers.")
        self._colours = {}
        for name, palette in (self.palettes or {}).items():
            require(
                name in self.layers, f"there is a palette for {name!r}, but the layers are {self.layers}."
            )
            colours = np.asarray(palette)
            valid = colours.shape[1:] == (3,) and np.array_equal(colours, colours.astype(np.uint8))
            require(valid, f"the palette for {name!r} must list colours of three levels from 0 to 255.")
            self._colours[name] = np.ascontiguousarray(colours.T, np.uint8)

    def apply(self, item: Item, rng: Random) -> Item:
        fields = edits.fields_of(item, self.layers)
        for name in self.layers:
            if name not in fields or fields[name].kind not in RASTERS:
                raise BadDataError(f"it has no picture or map {name!r} to composite")
        first = fields[self.layers[0]]
        alike = all((field.axis, field.stacked) == (first.axis, first.stacked) for field in fields.values())
        require(alike, f"the layers {self.layers} mix footage and stills; composite fields of one sort.")
        field = replace(first, kind=Kind.PICTURE)
        sources = [item.pop(name) for name in self.layers]
        for source in sources[1:] if field.axis and not field.stacked else ():
            check_matches("frame count", _length(source), _length(sources[0]))
        plain = len(sources) == 1 and not self._colours and self.mode != "channels"
        item[self.into] = map_frames(self._composite, sources, field, packed=None if plain else False)
        others = {name: each for name, each in item[FIELDS].items() if name not in fields}
        item[FIELDS] = others | {self.into: field}
        return item

    def _composite(self, position: int, *frames: np.ndarray) -> np.ndarray:
        for frame in frames[1:]:
            check_matches("size", frame.shape[1:], frames[0].shape[1:])
        result = _MODES[self.mode]([self._levels(*pair) for pair in zip(self.layers, frames, strict=True)])
        return result if len(result) == 3 else np.broadcast_to(result, (3, *result.shape[1:]))

    def _levels(self, name: str, frame: np.ndarray) -> np.ndarray:
        """uint8, grey or RGB."""
        if (colours := self._colours.get(name)) is not None:
            require(frame.dtype.kind != "f", f"{name!r} holds floats; a palette needs whole numbers.")
            ids = _grey(name, frame)
            if not 0 <= ids.min() <= ids.max() < colours.shape[1]:
                raise BadDataError(
                    f"{name!r} holds ids from {ids.min()} to {ids.max()}, "
                    f"but its palette has {colours.shape[1]} colours"
                )
            frame = colours.take(ids, axis=1)
        elif frame.dtype == np.bool_:
            frame = frame * np.uint8(255)
        if frame.dtype != np.uint8 or len(frame) not in (1, 3):
            raise UsageError(
                f"{name!r} holds {len(frame)} channels of {frame.dtype}, and not 8-bit grey or RGB; "
                "give it a palette, with a colour for each value."
            )
        return _grey(name, frame)[None] if self.mode == "channels" else frame


def _length(value: Any) -> int | None:
    return value.frames if type(value) is Pending else len(value)


def _grey(name: str, frame: np.ndarray) -> np.ndarray:
    """Grey video decodes to three equal channels."""
    require((frame[1:] == frame[0]).all(), f"{name!r} is in colour, but is used as ids or as one channel.")
    return frame[0]


def _over(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    return below * (reduce(np.bitwise_or, above) == 0) + above


def _channels(layers: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([*layers, *[np.zeros_like(layers[0])] * (3 - len(layers))])


_MODES: dict[str, Any] = {
    "over": lambda layers: reduce(_over, layers),
    "max": lambda layers: reduce(np.maximum, layers),
    "channels": _channels,
}
