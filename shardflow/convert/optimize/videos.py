"""Chooses how a video is stored: footage within bounds on quality and size, maps without loss."""

import math
from collections.abc import Iterator
from functools import partial

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from shardflow.codecs import video
from shardflow.codecs.nearest import nearest
from shardflow.codecs.video.container import DECODER_OPTIONS, open_container
from shardflow.codecs.video.pixels import to_rgb
from shardflow.codecs.video.table import Orientation
from shardflow.convert.optimize.pixels import MAX_GROWTH, MIN_PSNR, psnr
from shardflow.convert.optimize.stills import compressed
from shardflow.convert.optimize.transcode import Repaint, transcode
from shardflow.sample import Size
from shardflow.shards.writer import Encoded

_FIRST_CRF = 22
_DB_PER_CRF = 0.45  # on the low side, so that one correction is usually enough
_CRF_PER_HALVING = 6  # of the file's size
_ATTEMPTS = 4
_RGB, _BT601 = 0, 6  # FFmpeg's AVColorSpace numbers
_REPEATABLE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


def recode_footage(data: memoryview, table: video.VideoTable, size: Size) -> Encoded | None:
    """None if both bounds cannot be kept and the source will do. A scaled video keeps the one on quality."""
    limit, faithful = MAX_GROWTH * len(data), []
    # 4:2:0 decodes twice as fast, but needs even sides and cannot hold fine detail in colour.
    for pix_fmt in ["yuv444p"] if size[0] % 2 or size[1] % 2 else ["yuv420p", "yuv444p"]:
        for encoded, quality in _attempts(data, table, size, pix_fmt, limit):
            if quality >= MIN_PSNR:
                if len(encoded.data) <= limit:
                    return encoded
                faithful.append(encoded)
        if faithful:
            break
    if size == table.size:
        return None
    if faithful:
        return min(faithful, key=lambda each: len(each.data))
    return _lossless(data, table, size, smooth=True)


def _attempts(
    data: memoryview, table: video.VideoTable, size: Size, pix_fmt: str, limit: float
) -> Iterator[tuple[Encoded, float]]:
    """Encodings with their PSNR, each at a rate factor that corrects the one before."""
    height, width = size[::-1] if table.orientation.transpose else size
    repaint = partial(_as_yuv, VideoReformatter(), width, height, pix_fmt)
    crf, too_fine, too_coarse = _FIRST_CRF, 9, 52
    for _ in range(_ATTEMPTS):
        encoded = transcode(data, table, repaint, "libx264", {"crf": str(crf)})
        result = memoryview(encoded.data)
        source = _scaled_source(data, table, size, repaint)
        frames = zip(source, video.all_frames(result, video.probe(result), size), strict=True)
        yield encoded, (quality := psnr(frames))
        if quality < MIN_PSNR:
            if len(result) > limit and size == table.size:
                return
            too_coarse, crf = crf, crf - math.ceil((MIN_PSNR - quality) / _DB_PER_CRF)
        else:
            too_fine, crf = crf, crf + math.ceil(_CRF_PER_HALVING * math.log2(len(result) / limit)) + 1
        if too_coarse - too_fine < 2:
            return
        crf = min(max(crf, too_fine + 1), too_coarse - 1)


def _scaled_source(
    data: memoryview, table: video.VideoTable, size: Size, repaint: Repaint
) -> Iterator[np.ndarray]:
    """What quality is measured against. A 4:2:0 source is scaled as 4:2:0, as any transcoder scales it."""
    with open_container(data) as container:
        stream = container.streams[table.stream]
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.options = dict(DECODER_OPTIONS)
        for frame in container.decode(stream):
            subsampled = size != table.size and "420" in frame.format.name
            yield to_rgb(repaint(frame) if subsampled else frame, size, table.orientation)


def _as_yuv(
    reformatter: VideoReformatter, width: int, height: int, pix_fmt: str, frame: av.VideoFrame
) -> av.VideoFrame:
    is_yuv = frame.format.name.startswith(("yuv", "nv")) and frame.colorspace != _RGB
    is_full = is_yuv and frame.color_range == ColorRange.JPEG
    result = reformatter.reformat(
        frame,
        width,
        height,
        pix_fmt,
        dst_colorspace=None if is_yuv else _BT601,
        dst_color_range=ColorRange.JPEG if is_full else ColorRange.MPEG,
        interpolation=_REPEATABLE,
        threads=1,
    )
    result.colorspace = frame.colorspace if is_yuv else _BT601
    return result


def recode_maps(
    data: memoryview, table: video.VideoTable, size: Size, *, as_video: bool
) -> Encoded | list[Encoded] | None:
    """An array for each frame, which decodes fastest, if those are small enough. None keeps the source."""
    if not as_video:
        members, room = [], MAX_GROWTH * len(data)
        for pixels in video.all_frames(data, table, table.size):
            members.append(compressed(nearest(pixels.transpose(1, 2, 0), size)))
            if (room := room - len(members[-1].data)) < 0:
                break
        else:
            return members
    if size != table.size:
        return _lossless(data, table, size, smooth=False)
    with open_container(data) as container:
        if container.streams[table.stream].codec_context.pix_fmt.startswith("yuv"):  # type: ignore
            return None  # its exact RGB would be many times larger
    quicker = _lossless(data, table, size, smooth=False)
    return quicker if len(quicker.data) <= MAX_GROWTH * len(data) else None


def _lossless(data: memoryview, table: video.VideoTable, size: Size, *, smooth: bool) -> Encoded:
    stored = size[::-1] if table.orientation.transpose else size

    def repaint(frame: av.VideoFrame) -> av.VideoFrame:
        pixels = to_rgb(frame, stored if smooth else (frame.height, frame.width), Orientation())
        pixels = nearest(pixels.transpose(1, 2, 0), stored)
        result = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        result.colorspace, result.color_range = _RGB, ColorRange.JPEG
        return result

    return transcode(data, table, repaint, "libx264rgb", {"qp": "0"})
