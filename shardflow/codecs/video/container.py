"""Open a video file that is held in memory, and nothing else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from shardflow.codecs.video.table import MAX_PIXELS
from shardflow.errors import BadDataError

# Only demuxers of self-contained files: a playlist would make FFmpeg open whatever it names.
DEMUXERS = {
    "mov": ("mp4", "m4v", "mov", "3gp"),
    "matroska": ("mkv", "webm"),
    "avi": ("avi",),
    "flv": ("flv",),
    "mpegts": ("ts", "mts", "m2ts"),
    "mpeg": ("mpg", "mpeg"),
    "asf": ("wmv",),
    "mxf": ("mxf",),
    "ogg": ("ogv",),
    "gif": (),
}
EXTENSIONS = frozenset(extension for extensions in DEMUXERS.values() for extension in extensions)

DECODER_OPTIONS: dict[str, Any] = {"threads": "1", "max_pixels": str(MAX_PIXELS)}
_CONFINED = {"format_whitelist": ",".join(DEMUXERS), "protocol_whitelist": "none"}
# With no decoder allowed, FFmpeg reports what the headers say instead of decoding frames to find out.
_HEADERS_ONLY: dict[str, Any] = {
    "codec_whitelist": "none",
    "probesize": "32",
    "fpsprobesize": "0",
    "fflags": "+noparse+nofillin",
}


class _MemoryFile:
    """A file over a buffer. BytesIO would copy it."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0

    def read(self, size: int) -> bytes:
        part = bytes(self.data[self.position : self.position + size])
        self.position += len(part)
        return part

    def seek(self, offset: int, whence: int) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: len(self.data)}[whence]
        if position < 0:
            return -1
        self.position = position
        return position

    def tell(self) -> int:
        return self.position


@contextmanager
def open_container(data: memoryview, *, headers_only: bool = False) -> Iterator[InputContainer]:
    with av.open(
        _MemoryFile(data),
        "r",
        options=DECODER_OPTIONS | (_HEADERS_ONLY if headers_only else {}),
        container_options=_CONFINED,
    ) as container:
        yield container


def demuxer_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def best_stream(container: InputContainer) -> av.VideoStream:
    """The video stream that FFmpeg prefers, cover art aside."""
    videos = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not videos:
        raise BadDataError("The file has no video stream.")
    best = container.streams.best("video")
    stream = next((each for each in videos if each is best), videos[0])
    codec = stream.codec_context
    if codec is None:
        raise BadDataError("FFmpeg has no decoder for the video's codec; re-encode it as H.264.")
    if codec.width * codec.height > MAX_PIXELS:
        raise BadDataError(
            f"The video declares {codec.width} x {codec.height} pixels; the limit is {MAX_PIXELS:,} a frame."
        )
    return stream


def demux(stream: av.VideoStream) -> Iterator[av.Packet]:
    """The stream's packets that hold data."""
    container = stream.container
    assert isinstance(container, InputContainer)
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    return (packet for packet in container.demux(stream) if packet.size)
