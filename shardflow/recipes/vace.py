"""Windows of target, control, mask and reference, as DiffSynth's Wan VACE trainer takes them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from shardflow.errors import BadDataError
from shardflow.pipeline.pipeline import Pipeline
from shardflow.pipeline.shards import Shards
from shardflow.recipes.options import split_options
from shardflow.sample import FRAME_INDICES, KEY, Item
from shardflow.stages.augment import Augment
from shardflow.stages.augment.degrade import ErodeDilate, FrameDropout, GaussianNoise, Jitter
from shardflow.stages.cap_frames import CapFrames
from shardflow.stages.composite import Composite
from shardflow.stages.decode import Decode
from shardflow.stages.letterbox import Letterbox
from shardflow.stages.map import Map
from shardflow.stages.resize import Resize
from shardflow.stages.stage import Stage, require
from shardflow.stages.threshold import Threshold
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.window import Window

CONTROL, MASK, REFERENCE = "vace_video", "vace_video_mask", "vace_reference_image"
_SIDE_MULTIPLE = 16


def vace_windows(
    url: Any,
    *,
    train: bool = True,
    frames: int = 81,
    step: int | None = None,
    short: Literal["pad", "keep", "drop"] = "keep",
    max_frames: int | None = None,
    height: int | None = None,
    width: int | None = None,
    controls: Sequence[str] | None = None,
    composite: Literal["over", "max", "channels"] = "over",
    palettes: Mapping[str, Any] | None = None,
    smooth_control: bool | None = None,
    mask: bool = False,
    invert_mask: bool = False,
    erode: bool | int = False,
    dilate: bool | int = False,
    jitter: bool | int = False,
    dropout: bool | float = False,
    noise: bool | float = False,
    **options: Any,
) -> Pipeline:
    """Items with `prompt`, `_window_name` and lists of 4k+1 RGB PIL images, from `shardflow convert vace`.

    `height` and `width` scale and centre-crop the footage. Each augmentation, from `erode` to `noise`, is
    off, True for a mild one, or its magnitude. With `train=False` they are all off, and so is shuffling.
    """
    require((height is None) == (width is None), "give both height and width, or neither.")
    require(_fits(width or 0, height or 0), f"{width}x{height} is not in multiples of 16; try 832x480.")
    require(mask or not (erode or dilate or invert_mask), "erode, dilate and invert_mask need mask=True.")
    source, options = split_options(options)
    manifest = Shards(url, **source).dataset.manifest
    stored = manifest.fields or {}
    if controls is None:
        controls = sorted(name for name in stored if name.partition("_")[0] == "control")
    require(not isinstance(controls, str), f"controls takes a list, such as [{controls!r}].")
    require(controls or not (jitter or dropout or noise), "there is no control to augment; turn that off.")
    fields = {"video": "video", **{name: name for name in controls}}
    fields |= {MASK: "mask"} if mask else {}
    footage = list(fields)
    fields |= {REFERENCE: "reference"} if "reference" in stored else {}
    smooth = manifest.info.get("smooth_control") if smooth_control is None else smooth_control
    kinds = {name: "picture" for name in controls if smooth and name not in (palettes or {})}

    stages: list[Stage] = [Decode(), Window(frames, step=step, short=short), CapFrames(max_frames, group=4)]
    if mask:
        stages.append(Threshold(MASK, invert=invert_mask))
    if height:
        stages.append(Resize(height, width, crop=True, fields=footage))
    if REFERENCE in (source.get("fields", fields) or ()):
        stages.append(Letterbox(fill=255, antialias=False, fields=[REFERENCE]))
    if controls:
        stages.append(Composite(controls, CONTROL, mode=composite, palettes=palettes))
    if train:
        stages += _augmentations(erode, dilate, jitter, dropout, noise, mask)
    if mask:
        stages.append(Composite([MASK], MASK))  # the trainer wants it as RGB
    source, options = {"fields": fields, "kinds": kinds, **source}, {"shuffle": train, **options}
    return Pipeline(Shards(url, **source), *stages, ToPIL(), Map(_for_diffsynth), **options)


def _augmentations(
    erode: int, dilate: int, jitter: int, dropout: float, noise: float, mask: bool
) -> list[Stage]:
    def magnitude(value: Any, mild: float) -> Any:
        return mild if value is True else value or 0

    both = [CONTROL, MASK] if mask else [CONTROL]
    ops = [
        (erode or dilate, ErodeDilate(magnitude(erode, 4), magnitude(dilate, 4)), [MASK]),
        (jitter, Jitter(magnitude(jitter, 2)), both),
        (noise, GaussianNoise(magnitude(noise, 4.0)), [CONTROL]),
        # A frame without control is wholly the model's to generate.
        (dropout, FrameDropout(magnitude(dropout, 0.1), fill={MASK: 255}), both),
    ]
    return [Augment(op, fields=fields) for wanted, op, fields in ops if wanted]


def _fits(width: int, height: int) -> bool:
    return not (width % _SIDE_MULTIPLE or height % _SIDE_MULTIPLE)


def _for_diffsynth(item: Item) -> Item:
    width, height = item["video"][0].size
    require(
        _fits(width, height),
        f"it is {width}x{height}, but the trainer needs multiples of 16; pass height= and width=.",
    )
    if not isinstance(item.get("prompt"), str):
        raise BadDataError("it has no text named prompt")
    if REFERENCE in item:
        item[REFERENCE] = [item[REFERENCE]]
    start = int(item[FRAME_INDICES][0])
    item["_window_name"] = f"{item[KEY]}@{start}" if start else item[KEY]
    return item
