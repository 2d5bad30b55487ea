"""Makes one sample of a video or image, its annotations and its phrases."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardflow.codecs import arrays, rle
from shardflow.codecs.registry import INDICES
from shardflow.convert.grounding.document import Annotation, Entry, Pair, category_order, parse, plain_id
from shardflow.convert.grounding.footage import Footage, Frame, Turn, open_footage
from shardflow.errors import BadDataError
from shardflow.sample import Kinds, Size
from shardflow.shards.writer import Encoded, Sample

_ANNOTATIONS = {
    "boxes": "boxes",
    "masks": "masks",
    "prompt_boxes": "boxes",
    "prompt_labels": "value",
    "prompt_points": "points",
}


class Listed(NamedTuple):
    entry: bytes
    annotations: list[bytes]
    pairs: list[bytes]
    names: dict[int | str, str]  # of the categories that those use
    root: Path
    frames: list[Frame]
    still: bool
    annotated: str | None
    has_targets: bool  # a test set names its phrases, and withholds the annotations


def kinds_of(still: bool) -> Kinds:
    if still:
        return {"image": "picture", **_ANNOTATIONS}
    per_frame = {name: f"{kind}/time" for name, kind in _ANNOTATIONS.items()}
    return {"video": "picture/time", **per_frame, "annotated_frames": "opaque"}


def build(listed: Listed) -> Sample:
    entry = parse(listed.entry, Entry)
    annotations = [parse(raw, Annotation) for raw in listed.annotations]
    annotations.sort(key=lambda annotation: category_order(plain_id(annotation.category_id)))
    footage = open_footage(listed.root, listed.frames, still=listed.still)
    declared = (entry.height, entry.width) if entry.height and entry.width else _mask_size(annotations)
    turn = footage.turn(declared, listed.annotated)
    pairs = _pairs(entry, annotations, listed)
    prompted = [pair for pair in pairs if any(pair.input_box or ()) or any(pair.input_points or ())]
    values = _targets(annotations, turn, listed) | (_prompts(prompted, turn, listed) if prompted else {})
    fields: dict[str, Any] = {name: _encoded(value, footage, listed.still) for name, value in values.items()}
    if listed.still:
        assert isinstance(footage.content, list)
        fields["image"] = footage.content[0]
    else:
        fields["video"] = footage.content
        if footage.listed != list(range(footage.frames)):
            fields["annotated_frames"] = Encoded(INDICES, json.dumps(footage.listed).encode())
    metadata = _extras(listed.entry) | _metadata(annotations, pairs, prompted, listed)
    metadata |= {"id": plain_id(entry.id), "original_size": footage.size}
    return Sample("", fields, metadata, kinds_of(listed.still))


def _mask_size(annotations: list[Annotation]) -> Size | None:
    masks = (mask for each in annotations for mask in each.segmentations or [each.segmentation])
    size = next((mask.get("size") for mask in masks if isinstance(mask, dict)), None)
    return (size[0], size[1]) if isinstance(size, list) and len(size) == 2 else None


def _extras(entry: bytes) -> dict[str, Any]:
    """The entry's other plain values, for filters to use."""
    taken = {*Entry.__struct_fields__, *kinds_of(True), *kinds_of(False), "length"}
    values = parse(entry, dict).items()
    return {
        name: value for name, value in values if name not in taken and isinstance(value, str | int | float)
    }


def _pairs(entry: Entry, annotations: list[Annotation], listed: Listed) -> list[Pair]:
    """Those of the file, and one for each annotated category that has none."""
    if entry.text_input is not None:
        prompts = {name: getattr(entry, name) for name in ("input_box", "input_box_label", "input_points")}
        return [Pair(entry.queried_category, entry.text_input, **prompts)]
    pairs = [parse(raw, Pair) for raw in listed.pairs]
    paired = {plain_id(pair.category_id) for pair in pairs}
    categories = dict.fromkeys(plain_id(annotation.category_id) for annotation in annotations)
    return pairs + [Pair(category) for category in categories if category not in paired]


def _metadata(
    annotations: list[Annotation], pairs: list[Pair], prompted: list[Pair], listed: Listed
) -> dict[str, Any]:
    members: dict[int | str, list[int]] = {}
    for position, annotation in enumerate(annotations):
        members.setdefault(plain_id(annotation.category_id), []).append(position)
    slots = {id(pair): slot for slot, pair in enumerate(prompted)}
    queries = []
    for pair in pairs:
        category = plain_id(pair.category_id)
        if (text := listed.names.get(category) if pair.noun_phrase is None else pair.noun_phrase) is None:
            raise BadDataError(f"category {category!r} is not among the file's categories")
        own = members.get(category, [])
        if listed.has_targets and pair.num_masklets not in (None, len(own)):
            raise BadDataError(f"{text!r} should have {pair.num_masklets} masklets, and has {len(own)}")
        query = {"text": text, "category_id": category, "masklets": own, "is_exhaustive": pair.is_exhaustive}
        queries.append(query | {"prompt": slots.get(id(pair))})
    return {
        "queries": queries,
        "masklets": [
            {"id": each.id, "category_id": plain_id(each.category_id), "is_crowd": bool(each.iscrowd)}
            for each in annotations
        ],
        "num_annotated_frames": len(listed.frames),
        "num_masklets": len(annotations),
        "num_queries": len(queries),
        "num_geometric_queries": len(prompted),
        "num_negative_queries": sum(not query["masklets"] and query["prompt"] is None for query in queries),
    }


def _each_frame(values: Any, name: str, listed: Listed) -> Sequence[Any]:
    if listed.still or not values:
        return [values] * len(listed.frames)
    if len(values) != len(listed.frames):
        raise BadDataError(f"a list of {name} has {len(values)} entries for {len(listed.frames)} frames")
    return values


def _targets(annotations: list[Annotation], turn: Turn, listed: Listed) -> dict[str, Any]:
    """Boxes [T, N, 4], which are NaN where an object is absent, and masks as T lists of N."""
    boxes = np.full((len(listed.frames), len(annotations), 4), np.nan, np.float32)
    masks: list[list[rle.Mask | None]] = [[] for _ in listed.frames]
    for position, each in enumerate(annotations):
        try:
            given = _each_frame(each.bbox if listed.still else each.bboxes, "bboxes", listed)
            shapes = _each_frame(each.segmentation if listed.still else each.segmentations, "masks", listed)
            for frame, (box, segmentation) in enumerate(zip(given, shapes, strict=True)):
                mask = rle.from_segmentation(segmentation, turn.size)
                masks[frame].append(mask and turn.mask(mask))
                if box := box or (mask and mask.box()):
                    if len(box) != 4 or min(box[2:]) < 0:
                        raise BadDataError(f"the box {box} is not x, y, width and height")
                    boxes[frame, position] = box
        except BadDataError as error:
            raise BadDataError(f"annotation {each.id!r}: {error}") from None
    return {"boxes": turn.boxes(boxes), "masks": masks}


def _prompts(pairs: list[Pair], turn: Turn, listed: Listed) -> dict[str, Any]:
    """Boxes [T, Q, K, 4] with labels [T, Q, K], and points [T, Q, K, 3], for the Q geometric queries."""

    def padded(name: str, width: int, least: int = 0) -> np.ndarray:
        lists = [_each_frame(getattr(pair, name), name, listed) for pair in pairs]
        try:
            given = [[np.array(entry or (), np.float32).reshape(-1, width) for entry in own] for own in lists]
        except (TypeError, ValueError):
            raise BadDataError(f"{name} does not hold lists of {width} numbers") from None
        most = max(least, *(len(rows) for own in given for rows in own))
        values = np.full((len(listed.frames), len(pairs), most, width), np.nan, np.float32)
        for slot, own in enumerate(given):
            for frame, rows in enumerate(own):
                values[frame, slot, : len(rows)] = rows
        return values

    boxes, points = padded("input_box", 4), padded("input_points", 3)
    labels = np.nan_to_num(padded("input_box_label", 1, boxes.shape[2])[..., : boxes.shape[2], 0], nan=1)
    points[..., :2] = turn.points(points[..., :2])
    return {"prompt_boxes": turn.boxes(boxes), "prompt_labels": labels, "prompt_points": points}


def _encoded(values: np.ndarray | list[list[Any]], footage: Footage, still: bool) -> Encoded:
    """With an entry for every frame that is stored, so that selecting frames selects these too."""
    if isinstance(values, list):
        by_frame, nothing = dict(zip(footage.listed, values, strict=True)), [None] * len(values[0])
        masks = [by_frame.get(frame, nothing) for frame in range(footage.frames)]
        return Encoded(rle.EXTENSION, rle.encode(masks[0] if still else masks))
    spread = np.full((footage.frames, *values.shape[1:]), np.nan, np.float32)
    spread[footage.listed] = values
    return Encoded("npy", arrays.encode(spread[0] if still else spread))
