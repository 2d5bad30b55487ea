"""Labelled videos made from nothing. The class is the way they move, so no single frame gives it away."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardflow.codecs.video import encode

_DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
_SIDE, _FRAMES, _DISCS = 64, 48, 6


def write_toy_videos(folder: Path, per_class: int = 12) -> int:
    """Write `folder/<direction>/<number>.mp4`, the same files each time. Returns how many."""
    rng = np.random.default_rng(0)
    for name, direction in _DIRECTIONS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            video = encode(_drifting_discs(direction, rng), fps=24, options={"preset": "veryfast"})
            (folder / name / f"{number:02d}.mp4").write_bytes(video)
    return per_class * len(_DIRECTIONS)


def _drifting_discs(direction: tuple[int, int], rng: np.random.Generator) -> Iterator[np.ndarray]:
    picture = np.full((_SIDE, _SIDE, 3), rng.integers(0, 80, 3), np.uint8)
    rows, columns = np.ogrid[:_SIDE, :_SIDE]
    for row, column in rng.integers(8, _SIDE - 8, (_DISCS, 2)):
        picture[np.hypot(rows - row, columns - column) < rng.uniform(4, 8)] = rng.integers(120, 256, 3)
    velocity = np.array(direction) * rng.integers(1, 3)
    return (np.roll(picture, velocity * frame, (0, 1)) for frame in range(_FRAMES))
