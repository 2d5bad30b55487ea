"""Re-encodes a video as H.264, keeping its frames' times, its rotation, its colour tags and its audio."""

import io
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.sidedata.sidedata import Type as SideDataType

from shardflow.codecs.video import VideoTable
from shardflow.codecs.video.container import DECODER_OPTIONS, open_container
from shardflow.errors import BadDataError
from shardflow.shards.writer import Encoded

_UNEVEN_TICK = Fraction(1, 90_000)
_MP4_AUDIO = frozenset(["aac", "mp3", "mp2", "ac3", "eac3", "opus", "flac", "alac"])
# Closed groups of 33, in which only every eighth frame is referred to: a reader passes over the others, and
# decodes at most six frames to get one. Shorter groups read slower, since keyframes cost the most.
_LAYOUT = "keyint=33:scenecut=0:open-gop=0:bframes=7:b-adapt=0:b-pyramid=none:ref=2:cpu-independent=1"

Repaint = Callable[[av.VideoFrame], av.VideoFrame]


def transcode(
    data: memoryview, table: VideoTable, repaint: Repaint, codec: str, options: Mapping[str, str]
) -> Encoded:
    """`repaint` gives each frame its new size and pixel format, without turning it."""
    file = io.BytesIO()
    try:
        with open_container(data) as source:
            sounds = [stream for stream in source.streams.audio if stream.codec_context]
            fits_mp4 = all(stream.codec_context.codec.canonical_name in _MP4_AUDIO for stream in sounds)
            muxer, extension = ("mp4", "mp4") if fits_mp4 else ("matroska", "mkv")
            with av.open(file, "w", muxer, container_options={"fflags": "+bitexact"}) as output:
                settings = {"threads": "1", "tune": "psnr,fastdecode", "x264-params": _LAYOUT, **options}
                encoder = _Encoder(output, table, codec, settings | {"flags": "+bitexact"})
                _copy(source, sounds, table, encoder, repaint)
    except av.FFmpegError as error:
        raise BadDataError(f"the video cannot be re-encoded ({error.strerror})") from None
    return Encoded(extension, file.getvalue())


class _Encoder:
    """Gives frames the times in `table`."""

    def __init__(
        self, output: OutputContainer, table: VideoTable, codec: str, options: dict[str, str]
    ) -> None:
        rate = Fraction(table.fps).limit_denominator(100_000)
        stream = output.add_stream(codec, rate, options)
        assert isinstance(stream, av.VideoStream)
        self.output, self.stream, self.count = output, stream, 0
        self._tick = stream.codec_context.time_base = _UNEVEN_TICK if len(table.uneven_times) else 1 / rate
        ticks = np.rint(np.append(table.times, table.duration) / float(self._tick)).astype(np.int64)
        numbers = np.arange(len(ticks))
        self._ticks = np.maximum.accumulate(ticks - numbers) + numbers  # no two frames may share a time

    def encode(self, frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        if frame is not None:
            if self.count == len(self._ticks) - 1:
                raise BadDataError("the video gives more frames than its index lists")
            frame.pts, frame.time_base = int(self._ticks[self.count]), self._tick
            frame.pict_type = av.video.frame.PictureType.NONE  # or the source's frame types are kept
            self.count += 1
        for packet in self.stream.encode(frame):
            number = int(self._ticks.searchsorted(packet.pts or 0))
            packet.duration = int(self._ticks[number + 1] - self._ticks[number])
            yield packet

    def describe(self, original: av.VideoFrame, repainted: av.VideoFrame, source: av.VideoStream) -> None:
        context = self.stream.codec_context
        context.width, context.height = repainted.width, repainted.height
        context.pix_fmt = repainted.format.name
        context.colorspace, context.color_range = repainted.colorspace, repainted.color_range
        context.color_primaries, context.color_trc = original.color_primaries, original.color_trc
        if aspect := source.sample_aspect_ratio:
            context.sample_aspect_ratio = aspect
        if (matrix := original.side_data.get(SideDataType.DISPLAYMATRIX)) is not None:
            self.stream.set_display_matrix(memoryview(matrix).cast("i").tolist())


def _copy(
    source: InputContainer,
    sounds: list[av.AudioStream],
    table: VideoTable,
    encoder: _Encoder,
    repaint: Repaint,
) -> None:
    video, output = source.streams[table.stream], encoder.output
    assert isinstance(video, av.VideoStream)
    video.codec_context.options = dict(DECODER_OPTIONS)
    copies = {sound.index: output.add_stream_from_template(sound, opaque=True) for sound in sounds}
    start = (video.start_time or 0) * (video.time_base or 0)  # the new video starts at zero
    waiting: list[av.Packet] = []  # muxing can begin only once the first frame has told its size
    for packet in source.demux(video, *sounds):
        if packet.stream is video:
            for frame in video.decode(packet):
                repainted = repaint(frame)
                if not encoder.count:
                    encoder.describe(frame, repainted, video)
                waiting += encoder.encode(repainted)
        elif packet.size and packet.pts is not None:
            packet.pts = packet.dts = packet.pts - round(start / packet.time_base)
            packet.stream = copies[packet.stream_index]
            waiting.append(packet)
        if encoder.count:
            output.mux(waiting)
            waiting.clear()
    output.mux(list(encoder.encode(None)))
    if encoder.count != table.num_frames:
        raise BadDataError(f"the video gives {encoder.count} of the {table.num_frames} frames in its index")
