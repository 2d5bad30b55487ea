"""Leaves JPEG encoded until the batch reaches its device, where nvJPEG decodes all of it in one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from shardflow.codecs.jpeg_header import plain_header
from shardflow.errors import BadDataError
from shardflow.sample import KEY, Item, Kind, Span
from shardflow.stages.fields.pending import Allocate, Pending, Read, after_steps, each_leaf, leaves
from shardflow.stages.fields.stored import Pictures


@dataclass
class _Encoded:
    files: list[torch.Tensor]  # one for each frame
    request: Pending


@dataclass
class _Undecoded:
    request: Pending
    pictures: Pictures

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return self.pictures.spans([self.request])

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        files = [self.pictures.file(index, read) for index in self.pictures.indices(self.request)]
        if all(map(plain_header, files)):
            return [
                _Encoded([torch.frombuffer(bytearray(f), dtype=torch.uint8) for f in files], self.request)
            ]
        return [after_steps(self.request, self.pictures.load([self.request], read, None)[0])]


def leave_encoded(item: Item) -> None:
    for name, value in item.items():
        item[name] = _left_encoded(value)


def _left_encoded(value: Any) -> Any:
    if type(value) is list:
        return [_left_encoded(entry) for entry in value]
    is_picture = type(value) is Pending and value.field.kind == Kind.PICTURE and value.size
    if is_picture and isinstance(value.stored, Pictures):
        return Pending(_Undecoded(value, value.stored), value.field)
    return value


def decode_batch(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = {name: found for name, value in batch.items() if (found := list(_encoded_in(value)))}
    files = [file for found in encoded.values() for each in found for file in each.files]
    try:
        pictures = iter(decode_jpeg(files, ImageReadMode.RGB, device) if files else ())
    except RuntimeError as error:
        raise BadDataError(
            f"the device cannot decode a JPEG among {batch.get(KEY)} ({error}); "
            "without decode_on_device, the sample is named, and can be replaced."
        ) from error

    def finished(value: Any) -> Any:
        if type(value) is not _Encoded:
            return value.to(device) if isinstance(value, torch.Tensor) else value
        request, frames = value.request, torch.stack(list(islice(pictures, len(value.files))))
        frames = request.warp.with_torch(frames) if request.warp else frames
        return after_steps(request, frames if request.field.axis else frames[0])

    return batch | {name: each_leaf(batch[name], finished) for name in encoded}


def _encoded_in(value: Any) -> Iterator[_Encoded]:
    return (leaf for leaf in leaves(value) if type(leaf) is _Encoded)
