"""Items, their fields and the kinds that tell a stage what to do with each field."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self, cast

from shardflow.errors import UsageError

Item = dict[str, Any]
Size = tuple[int, int]  # height, width
Span = tuple[int, int]  # bytes [start, stop) of a shard
Axis = Literal["time", "view"]

KEY = "__key__"
PADDING = "__padding__"
SOURCE = "__source__"
FRAME_INDICES = "frame_indices"
FRAME_TIMES = "frame_times"
VIEW_IDS = "view_ids"

# These travel with an item from stage to stage, and are removed before the trainer sees it.
FIELDS = "__fields__"  # dict[str, Field]; shared between items, so replace it and never change it
NOTES = "__notes__"  # what the source and the planner tell the stages: duration, window, bucket
PIL_FIELDS = "pil_fields"  # the note in which ToPIL keeps the kinds that its images had as tensors


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Kind(StrEnum):
    PICTURE = "picture"  # uint8 [3, H, W]
    ID_MAP = "id_map"  # [C, H, W]; never interpolated or recoloured
    DEPTH = "depth"  # [1, H, W]; likewise
    MASKS = "masks"  # a list with a run-length `Mask`, or None, for each object
    BOXES = "boxes"  # [..., 4] as x0, y0, x1, y1 in pixels
    POINTS = "points"  # [..., 2 or more], starting with x, y in pixels
    INTRINSICS = "intrinsics"  # [3, 3]
    COLMAP = "colmap"  # the bytes of a zipped COLMAP text model
    VALUE = "value"  # follows its frames or views, and nothing else
    OPAQUE = "opaque"


RASTERS = frozenset({Kind.PICTURE, Kind.ID_MAP, Kind.DEPTH})
COORDINATES = frozenset({Kind.BOXES, Kind.POINTS, Kind.INTRINSICS})


@dataclass(frozen=True, slots=True)
class Field:
    """What a field holds. As text it is a kind and its modifiers: `picture`, `boxes/time`, `picture/free`."""

    kind: Kind = Kind.OPAQUE
    axis: Axis | None = None  # one entry per frame, or per view
    free: bool = False  # need not have the size of the item's main picture
    stacked: int = 0  # leading dimensions added by Views and Crops
    rgb: bool = False  # an id map whose ids are colours, even if it is stored with a palette

    @classmethod
    def parse(cls, declared: "str | Field") -> Self:
        if isinstance(declared, Field):
            return cast(Self, declared)
        kind, *modifiers = declared.split("/")
        axes = [word for word in modifiers if word not in ("free", "rgb")]
        if kind not in list(Kind) or axes not in ([], ["time"], ["view"]):
            raise UsageError(
                f"{declared!r} is not a kind; use one of {', '.join(Kind)}, "
                "followed by /time or /view if it has an entry for each frame or view."
            )
        axis = cast(Axis, axes[0]) if axes else None
        return cls(Kind(kind), axis, "free" in modifiers, rgb="rgb" in modifiers)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.kind, self.axis, "free" * self.free, "rgb" * self.rgb]))


Kinds = Mapping[str, str | Field]
PER_FRAME = Field(Kind.VALUE, "time")


def parse_kinds(kinds: Kinds | None) -> dict[str, Field]:
    return {name: Field.parse(declared) for name, declared in (kinds or {}).items()}


def main_raster(fields: Mapping[str, Field]) -> str | None:
    """The field that sets an item's size, and in whose pixels its boxes, points and intrinsics are given."""
    rasters = [name for name, field in fields.items() if field.kind in RASTERS]
    if len(rasters) < 2:
        return rasters[0] if rasters else None

    def rank(name: str) -> tuple[bool, ...]:
        field = fields[name]
        return name != "video", field.axis is None, field.kind != Kind.PICTURE, name != "image", field.free

    return min(rasters, key=rank)
