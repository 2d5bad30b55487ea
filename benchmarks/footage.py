"""Real frames and photos from the folder that the user names, cut to the sizes that the workloads need."""

import io
import sys
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps


def largest(corpus: Path, suffix: str, count: int) -> list[Path]:
    files = sorted(corpus.rglob(f"*{suffix}"), key=lambda path: (-path.stat().st_size, path))[:count]
    return files or sys.exit(f"{corpus} holds no {suffix} files.")


def videos(corpus: Path) -> list[Path]:
    """The three largest MP4 files."""
    return largest(corpus, ".mp4", 3)


def frames_of(path: Path, size: tuple[int, int]) -> Iterator[np.ndarray]:
    with av.open(path) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(height=size[0], width=size[1], format="rgb24")


def footage(corpus: Path, size: tuple[int, int], frames: int, start: int = 0) -> Iterator[np.ndarray]:
    """Consecutive frames of the videos played one after another, in a loop."""
    endless = (frame for path in cycle(videos(corpus)) for frame in frames_of(path, size))
    return islice(endless, start, start + frames)


def photos(corpus: Path, size: tuple[int, int], count: int = 40) -> Iterator[Image.Image]:
    for path in largest(corpus, ".jpg", count):
        with Image.open(path) as photo:
            yield ImageOps.fit(photo.convert("RGB"), size[::-1])


def jpeg(picture: Image.Image | np.ndarray, quality: int = 90) -> bytes:
    file = io.BytesIO()
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write_h264(path: Path, frames: Iterable[np.ndarray], fps: int = 30) -> None:
    """With x264's defaults, as `ffmpeg -i in out.mp4` would write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"thread_type": "frame"})
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
