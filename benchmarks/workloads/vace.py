"""VACE windows: target, control and mask of 81 frames of 832x480 and a reference, as RGB PIL images.

The target is real footage in default H.264. The control holds exact ids, so it is lossless RGB H.264: regions
of the footage in flat colours. The mask is one of those regions, in default H.264. Nothing is augmented.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

import shardflow as sf
from benchmarks.footage import footage, jpeg, write, write_h264
from benchmarks.peers import data_loader
from shardflow.codecs import video
from shardflow.convert import convert

TITLE = "VACE windows, 81 frames of 832x480"
TARGETS = {"shardflow": 1.5, "shardflow --optimize": 2.0}

HEIGHT, WIDTH, FRAMES = 480, 832, 81
_DISTINCT, _WINDOWS = 2, 8
_COLOURS = np.array([[0, 0, 0], [230, 25, 75], [60, 180, 75], [0, 130, 200]], np.uint8)
_PILLOW_BLOCKS = 1024  # enough for every image in flight


def _regions(frame: np.ndarray) -> np.ndarray:
    brightness = Image.fromarray(frame).convert("L").filter(ImageFilter.BoxBlur(8))
    return np.asarray(brightness) // 64


def prepare(corpus: Path, folder: Path) -> None:
    for number in range(_DISTINCT):
        bundle = folder / f"source/vace/window_{number:03d}"
        frames = list(footage(corpus, (HEIGHT, WIDTH), FRAMES, start=number * 400))
        ids = [_regions(frame) for frame in frames]
        write_h264(bundle / "target.mp4", frames)
        write_h264(bundle / "fg_mask.mp4", (np.dstack([(each == 2) * np.uint8(255)] * 3) for each in ids))
        lossless: dict[str, Any] = {"codec": "libx264rgb", "pix_fmt": "rgb24", "options": {"qp": "0"}}
        write(bundle / "control.mp4", video.encode((_COLOURS[each] for each in ids), fps=30, **lossless))
        write(bundle / "ref_plate.jpg", jpeg(frames[0][:, 100:700]))
        write(bundle / "caption.txt", f"window {number}".encode())
    # An epoch takes each window several times, which keeps the re-encoding short.
    convert("vace", folder / "source", folder / "plain")
    convert("vace", folder / "source", folder / "optimized", optimize=True)


def _ours(name: str, folder: Path, cores: int) -> Iterable[Any]:
    windows = sf.recipes.vace_windows(folder / name, mask=True)
    return sf.Loader(sf.Pipeline(sf.Mix([windows], epoch_size=_WINDOWS), shuffle=True))


def _pyav(path: Path) -> Iterator[np.ndarray]:
    import av
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for frame in container.decode(video=0):
            yield reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()


def _torchcodec(path: Path) -> Iterator[np.ndarray]:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", seek_mode="approximate", num_ffmpeg_threads=1)
    for number in range(FRAMES):  # a frame at a time stays in the cache, and is faster than one batch
        yield decoder[number].numpy()


class _Bundles(torch.utils.data.Dataset):
    def __init__(self, folder: Path, decode: Callable[[Path], Iterator[np.ndarray]]) -> None:
        self.bundles, self.decode = sorted(folder.glob("source/vace/window_*")), decode

    def __len__(self) -> int:
        return _WINDOWS

    def __getitem__(self, index: int) -> dict[str, Any]:
        bundle = self.bundles[index % len(self.bundles)]
        masks = (
            (frame[..., 0].copy() > 127).view(np.uint8) * np.uint8(255)
            for frame in self.decode(bundle / "fg_mask.mp4")
        )
        return {
            "video": [Image.fromarray(frame) for frame in self.decode(bundle / "target.mp4")],
            "vace_video": [Image.fromarray(frame) for frame in self.decode(bundle / "control.mp4")],
            "vace_video_mask": [Image.merge("RGB", [Image.fromarray(frame)] * 3) for frame in masks],
            "vace_reference_image": [_letterboxed(Image.open(bundle / "ref_plate.jpg").convert("RGB"))],
            "prompt": (bundle / "caption.txt").read_text(),
            "_window_name": f"vace/{bundle.name}",
        }


def _letterboxed(image: Image.Image) -> Image.Image:
    scale = min(HEIGHT / image.height, WIDTH / image.width)
    image = image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (WIDTH, HEIGHT), "white")
    canvas.paste(image, ((WIDTH - image.width) // 2, (HEIGHT - image.height) // 2))
    return canvas


def _first(items: list[Any]) -> Any:
    return items[0]


def _peer(decode: Any, pooled: bool, folder: Path, cores: int) -> Iterable[Any]:
    if pooled:  # Pillow then keeps freed images for reuse, as PILLOW_BLOCKS_MAX makes it
        Image.core.set_blocks_max(_PILLOW_BLOCKS)
    return data_loader(_Bundles(folder, decode), cores, shuffle=True, collate_fn=_first)


CONTENDERS: dict[str, Callable[[Path, int], Iterable[Any]]] = {
    "shardflow": partial(_ours, "plain"),
    "shardflow --optimize": partial(_ours, "optimized"),
    "PyAV": partial(_peer, _pyav, False),
    "torchcodec": partial(_peer, _torchcodec, False),
    "hand-tuned: PyAV, Pillow's block pool": partial(_peer, _pyav, True),
}


def count(batch: Any) -> int:
    return 1


def check(folder: Path) -> None:
    expected = _Bundles(folder, _pyav)[0]

    def ours(name: str) -> Any:
        return sf.recipes.vace_windows(folder / name, mask=True).as_map()[0]

    _compare(ours("plain"), expected, most_error=0)
    _compare(ours("optimized"), expected, most_error=3)
    _compare(_Bundles(folder, _torchcodec)[0], expected, most_error=1)


def _compare(item: dict[str, Any], expected: dict[str, Any], most_error: float) -> None:
    """Errors are means in levels. Masks may differ where a lossy edge lies just at the threshold."""
    limits = {"video": most_error, "vace_video": 0, "vace_video_mask": 0.05, "vace_reference_image": 1}
    for name, limit in limits.items():
        pairs = zip(item[name], expected[name], strict=True)
        error = np.mean(
            [np.abs(np.asarray(own, np.int16) - np.asarray(other)).mean() for own, other in pairs]
        )
        if error > limit:
            raise AssertionError(f"{name} differs by {error:.3f} levels, and may by {limit}")
    if any(item[name] != expected[name] for name in ("prompt", "_window_name")):
        raise AssertionError("the prompts or names differ")
