"""The parts of a COCO or YouTube-VIS file.

As Python objects, a file would take several times its size. So its entries stay `Raw`, which are views of
its bytes, and each is parsed when its turn comes.
"""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from shardflow.errors import BadDataError, UsageError

Id = int | float | str
T = TypeVar("T")


class Category(Struct):
    id: Id
    name: str


class Document(Struct):
    videos: list[Raw] | None = None
    images: list[Raw] | None = None
    categories: list[Category] | None = None
    annotations: list[Raw] | None = None
    video_np_pairs: list[Raw] | None = None
    image_np_pairs: list[Raw] | None = None


class Prompted(Struct, kw_only=True):
    """For a video, each of these has an entry for every frame."""

    input_box: list[Any] | None = None
    input_box_label: list[Any] | None = None
    input_points: list[Any] | None = None


class Entry(Prompted):
    """A video or an image."""

    id: Id
    file_name: str | None = None
    file_names: list[str] | None = None
    height: int | None = None
    width: int | None = None
    text_input: str | None = None
    queried_category: Id = -1


class Link(Struct):
    """As much of an annotation or a pair as says where it belongs."""

    category_id: Id
    video_id: Id | None = None
    image_id: Id | None = None


class Pair(Prompted):
    category_id: Id
    noun_phrase: str | None = None
    num_masklets: int | None = None
    is_exhaustive: bool = True


class Annotation(Struct):
    category_id: Id
    id: Id | None = None
    iscrowd: bool | float | None = None
    bbox: list[float] | None = None
    segmentation: Any = None
    bboxes: list[list[float] | None] | None = None
    segmentations: list[Any] | None = None


def plain_id(value: Id) -> int | str:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() and str(int(value)) == value else value
    return int(value) if value == int(value) else str(value)


def category_order(category: int | str) -> tuple[bool, int | str]:
    return isinstance(category, str), category


def parse(data: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        found = place and bytes(memoryview(data)[int(place[1]) : int(place[1]) + 20]).decode(errors="replace")
        raise BadDataError(f"{error}, at {found!r}" if found else str(error)) from None


def read_document(path: Path) -> Document:
    if not path.is_file():
        raise UsageError(f"{path} is not a file; name the JSON file, and its pictures' folder with --root.")
    data = path.read_bytes()
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            text = data.decode(encoding)
            del data  # two copies at a time, and not three
            data = text.encode()
            del text
        return parse(data, Document)
    except (BadDataError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as a JSON file of annotations ({error}); mend it.") from None
