"""Turn a decoded frame into upright RGB, scaling it during the colour conversion."""

import threading
from collections.abc import Callable
from functools import lru_cache

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from shardflow.codecs.rgb_image import image_memory, interleaved
from shardflow.codecs.video.table import Orientation


class _Reformatters(threading.local):
    """One reformatter for each recent conversion, since changing one's settings rebuilds its filters."""

    def __init__(self) -> None:
        self.get: Callable[..., VideoReformatter] = lru_cache(16)(lambda *conversion: VideoReformatter())


_reformatters = _Reformatters()


def plane_rows(plane: VideoPlane, row_bytes: int) -> np.ndarray:
    """A view of a plane without the padding after each row."""
    step = plane.line_size
    first = 0 if step > 0 else plane.buffer_size + step  # bottom-up pictures
    return np.ndarray((plane.height, row_bytes), np.uint8, plane, first, (step, 1))  # type: ignore[arg-type]


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """The quarter turn and mirroring nearest to the frame's display matrix."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return Orientation()
    a, b, _, c, d, *_ = memoryview(matrix).cast("i")  # (x, y) is shown at (ax + cy, bx + dy)
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)


def to_rgb(
    frame: av.VideoFrame, size: tuple[int, int], orientation: Orientation, *, packed: bool = False
) -> np.ndarray:
    """uint8 [3, H, W] of the given upright size. `packed` prefers four bytes to a pixel, as PIL has."""
    height, width = size[::-1] if orientation.transpose else size
    source = frame.width, frame.height, (pix_fmt := frame.format.name)
    reformatter = _reformatters.get(source, width, height, frame.colorspace, frame.color_range, packed)
    scaled, direct = source[:2] != (width, height), _has_exact_planar_route(*source)
    if pix_fmt == "gray" and not scaled:  # FFmpeg would only repeat each level, and slowly
        pixels = np.repeat(plane_rows(frame.planes[0], width)[None], 3, axis=0)
    elif direct and not scaled and pix_fmt != "gbrp":
        pixels = _converted_in_place(reformatter, frame, packed)
    elif scaled or direct:
        green, blue, red = reformatter.reformat(frame, width, height, "gbrp", threads=1).planes
        planes = [plane_rows(plane, width) for plane in (red, green, blue)]
        pixels = interleaved(*planes) if packed else np.array(planes)
    else:
        triples = reformatter.reformat(frame, format="rgb24", threads=1).planes[0]
        pixels = plane_rows(triples, 3 * width).reshape(height, width, 3).transpose(2, 0, 1)
    if orientation.transpose:
        pixels = pixels.transpose(0, 2, 1)
    if orientation.flip_rows:
        pixels = pixels[:, ::-1]
    if orientation.flip_columns:
        pixels = pixels[:, :, ::-1]
    return pixels


def _converted_in_place(reformatter: VideoReformatter, frame: av.VideoFrame, packed: bool) -> np.ndarray:
    """Straight into an array, which PyAV allows where the width is a multiple of 16."""
    if packed:
        words = image_memory(frame.height, frame.width)
        out, pixels = av.VideoFrame.from_numpy_buffer(words, "rgba"), words.transpose(2, 0, 1)[:3]
    else:
        pixels = np.empty((3, frame.height, frame.width), np.uint8)
        out = av.VideoFrame.from_dlpack((pixels[1], pixels[2], pixels[0]), format="gbrp")
    reformatter.reformat_to(frame, out, threads=1)
    return pixels


def _has_exact_planar_route(width: int, height: int, pix_fmt: str) -> bool:
    """Whether unscaled planar RGB, which is quicker, equals FFmpeg's usual packed RGB.

    Its vector code leaves the columns after the last multiple of 16 unwritten.
    """
    return pix_fmt == "gbrp" or (pix_fmt in ("yuv420p", "yuvj420p") and width % 16 == 0 and height % 2 == 0)
