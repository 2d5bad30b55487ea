"""Small VACE bundles, and a plain reading of them."""

import json

import numpy as np
from PIL import Image

from shardflow.codecs.video import encode
from tests.videos import make_video, moving_frames, sequential_frames

HEIGHT, WIDTH = 48, 64
COLOURS = np.array([[0, 0, 0], [1, 2, 3], [255, 0, 254], [7, 200, 9]], np.uint8)


def ids(frames, seed=0, size=(HEIGHT, WIDTH)):
    """Drifting regions numbered 0 to 3."""
    return moving_frames(frames, *size, seed=seed + 100)[..., 0] // 20 % 4


def lossless(frames):
    return encode(frames, fps=25, codec="libx264rgb", pix_fmt="rgb24", options={"qp": "0"})


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames, 1):
        (frame if isinstance(frame, Image.Image) else Image.fromarray(frame)).save(folder / f"{number}.png")


def write_bundle(folder, frames=9, seed=0, size=(HEIGHT, WIDTH), **metadata):
    folder.mkdir(parents=True)
    regions = ids(frames, seed, size)
    (folder / "target.mp4").write_bytes(make_video(frames, *size, seed=seed))
    (folder / "control.mp4").write_bytes(lossless(COLOURS[regions]))
    (folder / "fg_mask.mp4").write_bytes(encode((regions > 1) * np.uint8(255), fps=25))
    Image.fromarray(moving_frames(1, 90, 70, seed)[0]).save(folder / "ref_plate.png")
    (folder / "caption.txt").write_text(f"caption é {seed}\n", "utf-8")
    (folder / "meta.json").write_text(json.dumps(metadata))
    return folder


def write_bundles(source, lengths):
    for number, frames in enumerate(lengths):
        write_bundle(source / f"vace/window_{number:03d}", frames, number, score=number / 10)
    return source


def read_video(path):
    return np.stack(sequential_frames(path.read_bytes())).transpose(0, 2, 3, 1)


def pixels(images):
    assert type(images) is list and all(
        type(image) is Image.Image and image.mode == "RGB" for image in images
    )
    return np.stack([np.asarray(image) for image in images])
