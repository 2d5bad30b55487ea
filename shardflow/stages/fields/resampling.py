"""Resizing one uint8 picture, and copying it into planes, by the routes that have vector code."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional

from shardflow.sample import Size

# What `interpolate` calls, by `antialias`. Its checks add a tenth to a small resize, and hold the GIL.
_BILINEAR: dict[bool, Any] = {
    True: torch._C._nn._upsample_bilinear2d_aa,
    False: torch._C._nn.upsample_bilinear2d,
}
_WORD = np.dtype("<u4")


def _words(memory: np.ndarray, size: Size) -> np.ndarray:
    """[3, H, W] over pixels of four bytes: the word that starts at each channel, so that is its low byte.

    NumPy narrows words three times as fast as it gathers bytes. `memory` must go on after the last pixel.
    """
    return np.ndarray((3, *size), _WORD, memory, 0, (1, 4 * size[1], 4))


def _scratch_for(size: Size) -> tuple[torch.Tensor, np.ndarray]:
    memory = np.empty(4 * size[0] * size[1] + 4, np.uint8)
    return torch.from_numpy(memory[:-4].reshape(1, *size, 4).transpose(0, 3, 1, 2)), _words(memory, size)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.get = lru_cache(2)(_scratch_for)


_scratch = _Scratch()


def resized(pixels: np.ndarray, size: Size, antialias: bool) -> np.ndarray:
    """[C, H, W] at this size, in a form for `copy_pixels`, and only until this thread's next call."""
    tensor = _as_batch(pixels)
    if len(pixels) != 4 or pixels.strides[0] != 1:
        return _BILINEAR[antialias](tensor, size, False, None).numpy()[0]
    out, words = _scratch.get(size)
    _BILINEAR[antialias](tensor, size, False, out=out)
    return words


def scaled(pixels: np.ndarray, scales: list[float]) -> np.ndarray:
    tensor = functional.interpolate(_as_batch(pixels), scale_factor=scales, mode="bilinear", antialias=True)
    return tensor.numpy()[0]


def _as_batch(pixels: np.ndarray) -> torch.Tensor:
    if pixels.strides[0] >= pixels.strides[2]:
        return torch.from_numpy(np.ascontiguousarray(pixels)[None])
    channels, height, width = pixels.shape  # torch is twice as fast when it sees interleaved channels
    batch = np.ascontiguousarray(pixels.transpose(1, 2, 0)).reshape(1, height, width, channels)
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


def copy_pixels(content: np.ndarray, out: np.ndarray) -> None:
    """Drops a decoder's unused fourth channel. `out` may be a mirrored view."""
    if content.shape != out.shape and content.strides[::2] == (1, 4) and len(content) == 4:
        pixels = content.transpose(1, 2, 0).view(_WORD)[..., 0]
        if pixels.flags.c_contiguous and out.strides[2] > 0:
            # The last row's words would end outside the array.
            np.copyto(out[:, :-1], _words(pixels, (len(pixels) - 1, pixels.shape[1])), "unsafe")
            out[:, -1] = content[:3, -1]
        else:
            _copy_repacked(pixels, out)
    elif content.itemsize > out.itemsize and out.strides[2] < 0:
        _copy_repacked(content[0], out)
    else:
        np.copyto(out, content if content.shape == out.shape else content[: len(out)], "unsafe")


def _copy_repacked(pixels: np.ndarray, out: np.ndarray) -> None:
    """From a word for each pixel. Mirroring those is far quicker than mirroring the bytes of each plane."""
    if out.strides[2] < 0:
        pixels, out = pixels[:, ::-1], out[..., ::-1]
    memory = np.empty(pixels.size + 1, _WORD)
    memory[:-1].reshape(pixels.shape)[...] = pixels
    np.copyto(out, _words(memory, (pixels.shape[0], pixels.shape[1])), "unsafe")
