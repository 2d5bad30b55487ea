import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from shardflow.codecs.pool import pooled
from shardflow.codecs.rle import Mask
from shardflow.sample import KEY, NOTES, PADDING, Item, Size
from shardflow.stages.fields.edits import fields_of
from shardflow.stages.grounding.datapoint import Datapoint, FindQueryLoaded, Image, InferenceMetadata, Object
from shardflow.stages.grounding.frames import POSITIONS
from shardflow.stages.grounding.queries import Query
from shardflow.stages.stage import Stage, require
from shardflow.stages.to_pil import ToPIL
from shardflow.stages.torch_random import PrivateRandom

_PER_FRAME = ("boxes", "masks", "prompt_boxes", "prompt_labels", "prompt_points")
_GLOBAL_DRAWS = threading.Lock()


@dataclass
class ToDatapoint(Stage):
    """Turn an item into SAM 3's `Datapoint`, with the objects that its queries ask for. It comes last.

    By default it holds PIL images, RLE and boxes in pixels, and goes through `transforms`, SAM 3's own.
    With `normalized` it is as SAM 3's `DecodeRle`, `ToTensorAPI` and `NormalizeAPI` would leave it, for a
    mean and deviation of 0.5. Only evaluation gets the sample's id and, if normalised, `raw_images`.
    """

    _: KW_ONLY
    train: bool = True
    normalized: bool = False
    transforms: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        self.draws = bool(self.transforms)

    def apply(self, item: Item, rng: Random) -> Any:
        main = "video" if "video" in item else "image"
        field, pixels = fields_of(item).get(main), item.get(main)
        require(
            field and not field.stacked, "ToDatapoint needs one clip or still; leave out Views and Crops."
        )
        floats = _normalized(pixels) if self.normalized else None
        keeps_raw = not (self.normalized and self.train)
        if keeps_raw:
            item = ToPIL(main).apply(item, rng)
        frames = {name: item[name] for name in (main, *_PER_FRAME) if name in item}
        if main == "image":
            frames = {name: [value] for name, value in frames.items()}
        pictures, raw_images = floats or frames[main], list(frames[main]) if keeps_raw else None
        height, width = floats[0].shape[1:] if floats else frames[main][0].size[::-1]
        size = height, width
        datapoint = Datapoint([], [], raw_images, item[KEY], bool(item.get(PADDING)))
        used = sorted({masklet for query in item["queries"] for masklet in query["masklets"]})
        for number, data in enumerate(pictures):
            frame = {name: frames[name][number] for name in _PER_FRAME if name in frames}
            objects = self._objects(item, frame, used, size, number if main == "video" else -1)
            source_index = int(item[POSITIONS][number]) if POSITIONS in item else 0
            datapoint.images.append(Image(data, list(objects.values()), size, source_index=source_index))
            datapoint.find_queries += self._queries(item, frame, objects, size, number)
        if self.transforms:
            with _seeded(rng):
                for transform in self.transforms:
                    datapoint = transform(datapoint, epoch=item[NOTES].get("epoch", 0))
        return datapoint

    def _objects(self, item: Item, frame: Item, used: list[int], size: Size, index: int) -> dict[int, Object]:
        """By masklet. One whose box has no area is absent, or has been cropped away."""
        boxes = frame["boxes"].numpy()[used]
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / (size[0] * size[1])
        # SAM 3 starts from the share of the picture, and scales that as it would scale pixels.
        scale = size[0] * size[1] / np.prod(item["original_size"]) if self.normalized else 1
        shown = _centred(boxes, size)[:, None] if self.normalized else boxes
        objects = {}
        for number in np.flatnonzero(areas > 0).tolist():
            mask: Mask | None = frame["masks"][used[number]] if "masks" in frame else None
            segment = (_pixels(mask, boxes[number]) if self.normalized else mask.rle()) if mask else None
            is_crowd = item["masklets"][used[number]]["is_crowd"]
            box, area = torch.from_numpy(shown[number]), float(areas[number] * scale)
            objects[used[number]] = Object(box, area, number, index, segment, is_crowd, "")
        return objects

    def _queries(
        self, item: Item, frame: Item, objects: dict[int, Object], size: Size, number: int
    ) -> Iterator[FindQueryLoaded]:
        positions = {masklet: position for position, masklet in enumerate(objects)}
        sample_id = -1 if self.train else _whole(item["id"])
        for query in item["queries"]:
            shown = [masklet for masklet in query["masklets"] if masklet in objects]
            first = (objects[shown[0]].object_id, objects[shown[0]].frame_index) if shown else (-1, -1)
            category, original_size = _whole(query["category_id"]), tuple(item["original_size"])
            boxes, labels, points = self._prompts(query, frame, size)
            yield FindQueryLoaded(
                query["text"],
                number,
                [positions[masklet] for masklet in shown],
                query["is_exhaustive"],
                number,
                boxes,
                labels,
                points,
                is_pixel_exhaustive=query["is_exhaustive"] or None,
                inference_metadata=InferenceMetadata(sample_id, sample_id, category, original_size, *first),
            )

    def _prompts(self, query: Query, frame: Item, size: Size) -> tuple[Any, ...]:
        """Boxes, their labels and points, without the padding and without what has left the picture."""
        if (slot := query["prompt"]) is None:
            return None, None, None
        boxes, labels, points = (np.asarray(frame[name][slot]) for name in _PER_FRAME[2:])
        extent = np.array(size[::-1], np.float32)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        boxes, labels = boxes[kept], labels[kept].astype(np.int64)
        points = points[((points[:, :2] >= 0) & (points[:, :2] <= extent)).all(axis=1)][None]
        if self.normalized:
            boxes = _centred(boxes, size)
            points[..., :2] /= extent
        return tuple(torch.from_numpy(values) if values.size else None for values in (boxes, labels, points))


def _whole(id: int | str) -> int:
    """The collator puts ids in a tensor."""
    return id if isinstance(id, int) else -1


def _centred(boxes: np.ndarray, size: Size) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    return np.hstack([(first + second) / 2, second - first]) / np.array(size[::-1] * 2, np.float32)


def _pixels(mask: Mask, box: np.ndarray) -> torch.Tensor:
    pixels = mask.decode()
    if not mask.stored_area:  # SAM 3 takes the box for an empty mask
        left, top, right, bottom = box.astype(int)
        pixels[top : max(bottom, top + 1), left : max(right, left + 1)] = 1
    return torch.from_numpy(pixels)


def _normalized(frames: Any) -> list[torch.Tensor]:
    """From -1 to 1. One plane at a time, so that the second pass finds it in the cache."""
    require(isinstance(frames, torch.Tensor), "ToDatapoint(normalized=True) needs tensors; leave out ToPIL.")
    frames = frames.reshape(-1, *frames.shape[-3:])
    floats, lowest = torch.from_numpy(pooled(frames.shape, np.float32)), torch.tensor(-1.0)
    for plane, out in zip(frames.flatten(0, 1), floats.flatten(0, 1), strict=True):
        torch.add(lowest, out.copy_(plane), alpha=2 / 255, out=out)
    return list(floats)


@contextmanager
def _seeded(rng: Random) -> Iterator[None]:
    """SAM 3's transforms draw from Python's and NumPy's global generators, so threads must take turns."""
    with _GLOBAL_DRAWS, PrivateRandom(rng.getrandbits(63)):
        states = random.getstate(), np.random.get_state()
        random.seed(rng.getrandbits(64))
        np.random.seed(rng.getrandbits(32))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
