"""Encode frames as a video file, giving the same bytes each time."""

import io
from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import chain

import av
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)

from shardflow.errors import UsageError

# FFmpeg's AVColorSpace numbers.
_RGB, _BT709, _BT601 = 0, 1, 6
_MATRICES = {_BT709: Colorspace.ITU709, _BT601: Colorspace.ITU601}
# Only these state their colour matrix in the stream itself. Others get BT.601, which untagged video means.
_TAGGED_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg2video")
_REPEATABLE = {
    "libx264": ("x264-params", "cpu-independent=1"),
    "libx264rgb": ("x264-params", "cpu-independent=1"),
    "libx265": ("x265-params", "pools=none:frame-threads=1:info=0:log-level=error"),
    "libsvtav1": ("svtav1-params", "lp=1"),
}
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_MUXERS = {"mkv": "matroska", "ts": "mpegts"}


def encode(
    frames: Iterable[np.ndarray],
    *,
    fps: float | Fraction,
    codec: str = "libx264",
    container: str = "mp4",
    pix_fmt: str = "yuv420p",
    options: Mapping[str, str] | None = None,
) -> bytes:
    """Encode uint8 RGB [H, W, 3] or grey [H, W] frames of one size. `options` go to FFmpeg's encoder."""
    pictures = (av.VideoFrame.from_ndarray(each, "gray" if each.ndim == 2 else "rgb24") for each in frames)
    first = next(pictures, None)
    if first is None:
        raise UsageError("There are no frames to encode; pass at least one.")
    file = io.BytesIO()
    try:
        with av.open(
            file, "w", _MUXERS.get(container, container), container_options={"fflags": "+bitexact"}
        ) as output:
            rate = Fraction(fps).limit_denominator(1001)
            try:
                stream = output.add_stream(codec, rate, _options(codec, options))
            except ValueError:
                raise UsageError(
                    f"FFmpeg cannot write {codec} into {container}; change one of them."
                ) from None
            assert isinstance(stream, av.VideoStream)
            encoder = stream.codec_context
            encoder.width, encoder.height, encoder.pix_fmt = first.width, first.height, pix_fmt
            _tag_colours(encoder)
            reformatter = VideoReformatter()
            for number, picture in enumerate(chain([first], pictures)):
                if (picture.width, picture.height) != (first.width, first.height):
                    raise UsageError(
                        f"Frame {number} is {picture.width} x {picture.height} but the first is "
                        f"{first.width} x {first.height}; resize them to one size."
                    )
                frame = reformatter.reformat(
                    picture,
                    format=pix_fmt,
                    dst_colorspace=_MATRICES.get(encoder.colorspace),
                    dst_color_range=encoder.color_range,
                    interpolation=_EXACT,
                    threads=1,
                )
                frame.pts = number
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise UsageError(
            f"{codec} cannot write {first.width} x {first.height} {pix_fmt} frames into {container} "
            f"({error.strerror}); check the options, and use even sides for 4:2:0."
        ) from None
    return file.getvalue()


def _options(codec: str, options: Mapping[str, str] | None) -> dict[str, str]:
    merged = {"threads": "1", **(options or {})}
    merged["flags"] = merged.get("flags", "") + "+bitexact"
    if codec in _REPEATABLE:
        name, value = _REPEATABLE[codec]
        merged[name] = f"{value}:{merged[name]}" if name in merged else value
    return merged


def _tag_colours(encoder: av.VideoCodecContext) -> None:
    layout = encoder.format
    assert layout is not None
    is_full = layout.is_rgb or layout.name.startswith(("gray", "yuvj"))
    encoder.color_range = ColorRange.JPEG if is_full else ColorRange.MPEG
    if layout.is_rgb:
        encoder.colorspace = _RGB
    elif encoder.codec.canonical_name in _TAGGED_CODECS:
        encoder.colorspace = _BT709
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    else:
        encoder.colorspace = _BT601
