"""Items in the shape that SAM 3's transforms and collator expect. Neither looks at an item's class."""

from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch

from shardflow.sample import Size


@dataclass
class InferenceMetadata:
    """The collator copies every field of this one, so it can have no others."""

    coco_image_id: int
    original_image_id: int
    original_category_id: int
    original_size: Size
    object_id: int
    frame_index: int
    is_conditioning_only: bool = False


@dataclass
class FindQueryLoaded:
    query_text: str
    image_id: int  # a position in `images`
    object_ids_output: list[int]  # positions in that image's `objects`
    is_exhaustive: bool
    query_processing_order: int = 0
    input_bbox: torch.Tensor | None = None  # [N, 4]
    input_bbox_label: torch.Tensor | None = None  # int64 [N]
    input_points: torch.Tensor | None = None  # [1, N, 3]: x, y, label
    semantic_target: torch.Tensor | None = None
    is_pixel_exhaustive: bool | None = None
    inference_metadata: InferenceMetadata | None = None


@dataclass
class Object:
    bbox: torch.Tensor  # corners in pixels; once normalised, [1, 4] as centre and size from 0 to 1
    area: float
    object_id: int = -1  # the same in every frame of a masklet
    frame_index: int = -1  # in the clip
    segment: torch.Tensor | dict[str, Any] | None = None
    is_crowd: bool = False
    source: str | None = None


@dataclass
class Image:
    data: torch.Tensor | PIL.Image.Image
    objects: list[Object]
    size: Size
    blurring_mask: dict[str, Any] | None = None
    source_index: int = 0  # the frame's position in the annotation file's list


@dataclass
class Datapoint:
    find_queries: list[FindQueryLoaded]
    images: list[Image]
    raw_images: list[PIL.Image.Image] | None = None
    key: str = ""
    padding: bool = False  # a repeat that fills a slot; leave it out of metrics
