"""The clip that the video and frame workloads both load: 8 frames at stride 4, letterboxed to 224."""

import random

import torch
from torchvision.transforms.v2 import functional

import shardflow as sf
from benchmarks.labelled import SIDE

FRAMES, STRIDE, BATCH = 8, 4, 4
CONTENT = (126, SIDE)  # of 16:9 footage
MARGIN = (SIDE - CONTENT[0]) // 2
FFMPEG_LETTERBOX = f"scale={SIDE}:{CONTENT[0]}:flags=bilinear,format=rgb24,pad={SIDE}:{SIDE}:0:{MARGIN}"


def stages(fixed: bool) -> list[sf.Stage]:
    sample = sf.StrideSample(FRAMES, STRIDE, start="center" if fixed else "random")
    return [sf.Decode(), sample, sf.Letterbox(height=SIDE, width=SIDE)]


def draw(frames: int, fixed: bool) -> list[int]:
    latest = frames - 1 - (FRAMES - 1) * STRIDE
    start = latest // 2 if fixed else random.randint(0, latest)
    return list(range(start, start + FRAMES * STRIDE, STRIDE))


def resized(frames: torch.Tensor) -> torch.Tensor:
    return functional.resize(frames, CONTENT, antialias=True)


def padded(frames: torch.Tensor) -> torch.Tensor:
    return functional.pad(frames, [0, MARGIN])
