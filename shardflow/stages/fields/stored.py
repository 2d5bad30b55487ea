"""The three ways a field is stored: as a blob, as pictures, or as an encoded video."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from shardflow.codecs import arrays, jpeg, picture, video
from shardflow.codecs.pool import pooled
from shardflow.codecs.registry import Codec, guarded, inflate
from shardflow.errors import BadDataError, UsageError
from shardflow.sample import COORDINATES, RASTERS, Box, Field, Kind, Size, Span
from shardflow.shards.columns import array_size
from shardflow.shards.record import Member
from shardflow.stages.fields.pending import Allocate, Pending, Read, take_entries
from shardflow.stages.fields.warp import Warp

# A reduced JPEG keeps this much more resolution than the result needs. With less, fine detail
# would differ visibly from that of a full decode and resize.
_HEADROOM = 1.35
_RUN_BYTES = 4 << 20

Decoded = Iterator[tuple[int, np.ndarray, jpeg.Part]]  # frame number, [C, H, W], and where that lies


def check_matches(what: str, own: Any, expected: Any) -> None:
    if own is not None and expected is not None and own != expected:
        own, expected = (f"{v[1]}x{v[0]}" if isinstance(v, tuple) else v for v in (own, expected))
        raise BadDataError(
            f"its {what} is {own}, but that of the sample's main picture or video is {expected}"
        )


class Blob(NamedTuple):
    """A member that is read whole, and is checked against the frame count and size that it should have."""

    member: Member
    codec: Codec
    compression: str | None = None
    frames: int | None = None
    size: Size | None = None

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return [self.member.span]

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        data = inflate(self.member.checked(read(*self.member.span)), self.compression)
        if not (self.compression and self.codec.decode is arrays.decode and len(requests) == 1):
            data = bytes(data)  # otherwise the array can keep the memory that it was inflated into
        return [self._decode(data, request) for request in requests]

    def _decode(self, data: bytes, request: Pending) -> Any:
        field, indices = request.field, request.indices
        if field.axis != "time":
            value = guarded(self.codec.decode, data)
        elif self.codec.pick and indices is not None:
            value, frames = guarded(self.codec.pick, data, indices.tolist())
            check_matches("frame count", frames, self.frames)
        else:
            value = guarded(self.codec.decode, data)
            check_matches("frame count", guarded(len, value), self.frames)
            value = value if indices is None else take_entries(value, indices)
        if field.kind in RASTERS:
            value = _raster_tensor(guarded(np.asarray, value), field, request.as_stored)
            check_matches("size", tuple(value.shape[-2:]), self.size)
        elif field.kind in COORDINATES:
            value = guarded(torch.as_tensor, value)
        return value


def _raster_tensor(array: np.ndarray, field: Field, as_stored: bool) -> torch.Tensor:
    """Channels first, in a type that torch can compute with."""
    entry = array.shape[field.axis == "time" :]
    if len(entry) == 2:
        array = array[..., None, :, :]
    elif array_size(entry) != entry[-2:]:
        array = np.moveaxis(array, -1, -3)
    return _tensor(array, as_stored)


def _tensor(array: np.ndarray, as_stored: bool) -> torch.Tensor:
    if as_stored and array.dtype.isnative:
        return torch.from_numpy(array)
    return torch.from_numpy(np.ascontiguousarray(array, _computable(array.dtype)))


def _computable(dtype: np.dtype) -> np.dtype:
    return np.dtype({"u2": np.int32, "u4": np.int64}.get(dtype.str[1:], dtype.newbyteorder("=")))


class Frames(ABC):
    """Footage or a still. Each frame is decoded once, and painted wherever a request wants it."""

    frames: int
    size: Size

    @abstractmethod
    def spans(self, requests: Sequence[Pending]) -> list[Span]: ...

    @abstractmethod
    def _decode(
        self, wanted: list[int], read: Read, kind: Kind, warps: list[Warp], packed: bool = False
    ) -> Decoded: ...

    def indices(self, request: Pending) -> Sequence[int]:
        return range(self.frames) if request.indices is None else request.indices.tolist()

    def _warps(self, requests: Sequence[Pending]) -> list[Warp]:
        return [request.warp or Warp.resize(self.size, self.size) for request in requests]

    def wanted(self, requests: Sequence[Pending]) -> list[int]:
        return sorted({index for request in requests for index in self.indices(request)})

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        field, warps = requests[0].field, self._warps(requests)
        if all(request.as_stored for request in requests):
            return [_tensor(next(self._decode([0], read, field.kind, warps))[1], True)] * len(requests)
        uses: dict[int, list[tuple[int, int]]] = {}
        for number, request in enumerate(requests):
            for position, index in enumerate(self.indices(request)):
                uses.setdefault(index, []).append((number, position))
        outs: list[np.ndarray] = []
        for index, pixels, part in _in_runs(self._decode(sorted(uses), read, field.kind, warps)):
            outs = outs or [self._room(*pair, pixels, allocate) for pair in zip(requests, warps, strict=True)]
            if field.kind != Kind.PICTURE and not (
                len(pixels) == outs[0].shape[-3] and np.can_cast(pixels.dtype, outs[0].dtype)
            ):
                raise BadDataError(f"frame {index} has other channels or more bits than the frames before it")
            for number, position in uses[index]:
                warps[number].paint(pixels, outs[number][position] if field.axis else outs[number], part)
        return [torch.from_numpy(out) for out in outs]

    def stream(self, request: Pending, read: Read, packed: bool) -> Iterator[np.ndarray]:
        """The frames of a request whose indices ascend, each as [C, H, W] in the decoder's own layout."""
        kind, warp, uses = request.field.kind, request.warp, Counter(self.indices(request))
        warps = self._warps([request])
        for index, pixels, part in self._decode(list(uses), read, kind, warps, packed and not warp):
            if warp:
                warp.paint(pixels, frame := np.empty((3, *warp.canvas), np.uint8), part)
            else:
                frame = pixels[:3] if pixels.itemsize == 1 else pixels[:3].astype(_computable(pixels.dtype))
            yield from repeat(frame, uses[index])

    def _room(
        self, request: Pending, warp: Warp, pixels: np.ndarray, allocate: Allocate | None
    ) -> np.ndarray:
        frames = (len(self.indices(request)),) if request.field.axis else ()
        if request.field.kind != Kind.PICTURE:
            return pooled((*frames, len(pixels), *warp.canvas), _computable(pixels.dtype))
        return picture_room((*frames, 3, *warp.canvas), allocate)


def _in_runs(frames: Decoded) -> Decoded:
    """Decode several small frames, then paint them. Each half's code then stays in the processor's cache."""
    run, size = [], 0
    for frame in frames:
        run.append(frame)
        if (size := size + frame[1].nbytes) >= _RUN_BYTES:
            yield from run
            run, size = [], 0
    yield from run


def picture_room(shape: tuple[int, ...], allocate: Allocate | None) -> np.ndarray:
    return allocate(shape) if allocate else pooled(shape, np.uint8)


class Pictures(Frames):
    """One member per frame, all of one size."""

    def __init__(
        self, members: Sequence[Member] | np.ndarray, size: Size, compression: str | None, rgb: bool = False
    ) -> None:
        self._members, self._compression, self._rgb = members, compression, rgb
        self.frames, self.size = len(members), size

    def _member(self, index: int) -> Member:
        members = self._members
        return Member._make(members.item(index)) if isinstance(members, np.ndarray) else members[index]

    def file(self, index: int, read: Read) -> bytes | memoryview:
        member = self._member(index)
        return inflate(member.checked(read(*member.span)), self._compression)

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        return [self._member(index).span for index in (self.wanted(requests) if self.frames > 1 else (0,))]

    def load(self, requests: Sequence[Pending], read: Read, allocate: Allocate | None) -> list[Any]:
        field, warp = requests[0].field, requests[0].warp
        if warp is None or field.axis or len(requests) > 1:
            return super().load(requests, read, allocate)
        # A small still decodes so quickly that matching frames to requests would add a tenth.
        pixels, part = picture.decode_rgb(self.file(0, read), reduction=reduction_for(warp), box=warp.box)
        out = picture_room((3, *warp.canvas), allocate)
        warp.paint(pixels.transpose(2, 0, 1), out, part)
        return [torch.from_numpy(out)]

    def _decode(
        self, wanted: list[int], read: Read, kind: Kind, warps: list[Warp], packed: bool = False
    ) -> Decoded:
        reduction, box = min(map(reduction_for, warps)), _around([warp.box for warp in warps])
        for index in wanted:
            data = self.file(index, read)
            if kind == Kind.PICTURE:
                pixels, part = picture.decode_rgb(data, reduction=reduction, box=box, for_pil=packed)
            else:
                pixels, part = np.atleast_3d(picture.decode_values(data, rgb=self._rgb)), jpeg.WHOLE
            yield index, pixels.transpose(2, 0, 1), part


def _around(boxes: list[Box]) -> Box:
    top, left = min(box.top for box in boxes), min(box.left for box in boxes)
    bottom, right = max(box.top + box.height for box in boxes), max(box.left + box.width for box in boxes)
    return Box(top, left, bottom - top, right - left)


def reduction_for(warp: Warp) -> int:
    """The most that a JPEG decoder may reduce the picture by."""
    box = warp.box
    spare = min(box.height / warp.size[0], box.width / warp.size[1]) / _HEADROOM if warp.antialias else 1
    if spare < 2:
        return 1
    return next(n for n in jpeg.REDUCTIONS if n <= spare and not box.top % n and not box.left % n)


class Video(Frames):
    def __init__(self, member: Member, table: video.VideoTable, compression: str | None) -> None:
        self._member, self._compression, self.table = member, compression, table
        self.frames, self.size = table.num_frames, (member.height, member.width)

    def spans(self, requests: Sequence[Pending]) -> list[Span]:
        ranges = self.table.ranges(np.array(self.wanted(requests)))
        if ranges is None or self._compression:
            return [self._member.span]
        return [(self._member.offset + start, self._member.offset + stop) for start, stop in ranges]

    def _decode(
        self, wanted: list[int], read: Read, kind: Kind, warps: list[Warp], packed: bool = False
    ) -> Decoded:
        if kind == Kind.DEPTH:
            raise UsageError("depth cannot be read from a video without loss; store it as PNG frames or npy.")
        member, frames = self._member, np.array(wanted)
        ranges = self.table.ranges(frames)
        if ranges is None or self._compression:
            whole = memoryview(inflate(member.checked(read(*member.span)), self._compression))
            chunks: list[Any] = [whole[start:stop] for start, stop in ranges or [(0, len(whole))]]
        else:
            chunks = [read(member.offset + start, member.offset + stop) for start, stop in ranges]
        for index, pixels in video.decode(self.table, frames, chunks, self._scaled(warps), packed=packed):
            yield index, pixels, jpeg.WHOLE

    def _scaled(self, warps: list[Warp]) -> Size | None:
        """The size that the colour conversion can scale to, if one suits every warp."""
        size = warps[0].size
        suits = size != self.size and all(w.keeps_whole and w.antialias and w.size == size for w in warps)
        return size if suits else None

    def decode_key(self, requests: Sequence[Pending]) -> tuple[int, Size | None]:
        """Requests with one key start at one entry point, and give the same pixels together as apart."""
        entry = self.table.entry_frames.searchsorted(min(self.wanted(requests), default=0), "right")
        return int(entry), self._scaled(self._warps(requests))
