"""Small generated videos, and a plain sequential decode to compare with."""

import io
from fractions import Fraction

import av
import numpy as np

from shardflow.codecs.video import decode, encode


def moving_frames(count, height=48, width=64, seed=0):
    """RGB [count, height, width, 3] of a drifting texture, so that no two frames are alike."""
    blocks = np.random.default_rng(seed).integers(30, 226, (8, 8, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(blocks).to_ndarray(width=width, height=height, threads=1)
    frames = np.stack([np.roll(texture, (i // 2, i), (0, 1)) for i in range(count)])
    frames[:, :8, :8] = (np.arange(count) * 5 % 256)[:, None, None, None]
    return frames


def make_video(count=24, height=48, width=64, *, seed=0, fps=25, gop=8, options=None, **encoding):
    """A video file's bytes: H.264 in MP4 unless `encoding` tells `encode` otherwise."""
    frames = moving_frames(count, height, width, seed)
    return encode(frames, fps=fps, options={"g": str(gop), **(options or {})}, **encoding)


def remux(data, container="mp4", *, options=None, audio=False, retime=None, skip=0, display=None, tags=None):
    """The same packets in another file.

    `retime` maps seconds to seconds, `skip` drops leading packets, `display` is (degrees anticlockwise,
    mirrored), and `tags` are codec attributes that only the container will state.
    """
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container, container_options=options) as out:
        video = out.add_stream_from_template(source.streams.video[0], opaque=True)
        if display:
            video.set_display_rotation(display[0], hflip=display[1])
        for name, value in (tags or {}).items():
            setattr(video.codec_context, name, value)
        if audio:
            sound = out.add_stream("libopus" if container == "webm" else "aac", 48000, layout="mono")
        for number, packet in enumerate([each for each in source.demux(video=0) if each.size][skip:]):
            if retime:
                base = packet.time_base
                packet.pts, packet.dts = (round(retime(t * base) / base) for t in (packet.pts, packet.dts))
            packet.stream = video
            out.mux(packet)
            if audio:
                out.mux(sound.encode(_silence(number)))
    return file.getvalue()


def _silence(number):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 1920), np.float32), "fltp", "mono")
    frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), number * 1920
    return frame


def sequential_frames(data):
    """Every frame as RGB [3, H, W], turned upright, by PyAV alone."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        return [
            np.rot90(frame.to_ndarray(format="rgb24", threads=1), frame.rotation // 90).transpose(2, 0, 1)
            for frame in container.decode(stream)
        ]


def chunks_of(table, frames, data):
    ranges = table.ranges(frames)
    return [data] if ranges is None else [data[start:stop] for start, stop in ranges]


def read_frames(table, frames, data, size=None):
    """The frames as RGB [3, H, W], decoded from only the bytes that the table asks for."""
    frames = np.array(frames, np.int64)
    numbers, pictures = zip(*decode(table, frames, chunks_of(table, frames, data), size), strict=True)
    assert list(numbers) == frames.tolist()
    return list(pictures)
