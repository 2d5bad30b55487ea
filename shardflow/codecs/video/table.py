"""What is known about one encoded video, and which of its bytes a set of frames needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from shardflow.errors import UsageError

MAX_PIXELS = 2**28

# These layouts are stored in indexes. Packets are in decoding order; frames are in display order.
PACKET = np.dtype([("offset", "<i8"), ("size", "<u4"), ("checksum", "<u4"), ("droppable", "?")])
NUMBER = np.dtype("<u4")
SECONDS = np.dtype("<f8")


def checksum(payload: Any) -> int:
    return xxh3_64_intdigest(payload) & 0xFFFFFFFF


class Codec(NamedTuple):
    """All that a decoder is told before its first packet."""

    name: str
    tag: str
    extradata: bytes
    width: int
    height: int
    pix_fmt: str
    bits_per_sample: int
    colorspace: int
    color_range: int
    reorder_depth: int


class Orientation(NamedTuple):
    """How a decoded picture is made upright: transposed first, then flipped."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


class Run(NamedTuple):
    """Packets [start, stop) from an entry point, and the frame number that each wanted packet gives."""

    start: int
    stop: int
    wanted: dict[int, int]


@dataclass(eq=False, repr=False)
class VideoTable:
    """The index of one video stream."""

    size: tuple[int, int]  # upright height and width
    fps: float
    duration: float
    stream: int
    codec: Codec
    orientation: Orientation
    direct: bool  # packets can be cut from the file and decoded without a demuxer
    closed: bool  # an entry point resets the decoder wholly, so a used one is as good as new
    overrun: int  # packets that a frame may need after its own, such as a second field
    packets: np.ndarray  # PACKET; no other frame depends on a droppable one
    frame_packets: np.ndarray  # NUMBER: the packet that gives each frame
    entry_packets: np.ndarray  # NUMBER: where decoding can start ...
    entry_frames: np.ndarray  # NUMBER: ... and the frame from which it is then exact
    uneven_times: np.ndarray  # SECONDS; empty at a constant rate

    @property
    def num_frames(self) -> int:
        return len(self.frame_packets)

    @cached_property
    def times(self) -> np.ndarray:
        """When each frame appears, in seconds after the first."""
        return self.uneven_times if len(self.uneven_times) else np.arange(self.num_frames) / self.fps

    def runs(self, frames: np.ndarray) -> list[Run]:
        """The packets to decode for sorted, unique frame numbers."""
        numbers = frames.tolist()
        if numbers and not 0 <= numbers[0] <= numbers[-1] < self.num_frames:
            raise UsageError(
                f"Frames {numbers[0]} to {numbers[-1]} were asked for; use 0 to {self.num_frames - 1}."
            )
        # A search for another integer type would first convert the whole table.
        entries = self.entry_frames.searchsorted(frames.astype(NUMBER), "right") - 1
        starts, packets = self.entry_packets[entries].tolist(), self.frame_packets[frames].tolist()
        groups: dict[int, dict[int, int]] = {}
        for start, packet, number in zip(starts, packets, numbers, strict=True):
            groups.setdefault(start, {})[packet] = number
        return [
            Run(start, min(max(wanted) + 1 + self.overrun, len(self.packets)), wanted)
            for start, wanted in groups.items()
        ]

    def spans(self, runs: list[Run]) -> list[tuple[int, int, list[Run]]]:
        """Byte ranges with the runs inside each. Runs that touch or overlap share a range."""
        spans: list[tuple[int, int, list[Run]]] = []
        reached = -1
        for run in runs:
            offset, size, _, _ = self.packets.item(run.stop - 1)
            if run.start <= reached:
                start, stop, inside = spans[-1]
                spans[-1] = start, max(stop, offset + size), inside
                inside.append(run)
            else:
                spans.append((self.packets.item(run.start)[0], offset + size, [run]))
            reached = max(reached, run.stop)
        return spans

    def ranges(self, frames: np.ndarray) -> list[tuple[int, int]] | None:
        """The [start, stop) bytes that sorted, unique frame numbers need, or None for the whole file."""
        if not self.direct:
            return None
        return [(start, stop) for start, stop, _ in self.spans(self.runs(frames))]

    def pack(self) -> list[Any]:
        """The table as values that msgpack can store."""
        arrays = self.packets, self.frame_packets, self.entry_packets, self.entry_frames, self.uneven_times
        return [
            list(self.size),
            self.fps,
            self.duration,
            self.stream,
            list(self.codec),
            list(self.orientation),
            self.direct,
            self.closed,
            self.overrun,
            *(array.tobytes() for array in arrays),
        ]

    @classmethod
    def unpack(cls, packed: list[Any]) -> Self:
        size, fps, duration, stream, codec, orientation, direct, closed, overrun, *arrays = packed
        return cls(
            tuple(size),
            fps,
            duration,
            stream,
            Codec._make(codec),
            Orientation._make(orientation),
            direct,
            closed,
            overrun,
            *map(np.frombuffer, arrays, (PACKET, NUMBER, NUMBER, NUMBER, SECONDS)),
        )

    def __repr__(self) -> str:
        height, width = self.size
        return f"VideoTable({self.codec.name}, {width}x{height}, {self.num_frames} frames, {self.fps:g} fps)"
