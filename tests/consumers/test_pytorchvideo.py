from fractions import Fraction
from math import ceil

import pytest

from shardflow.recipes.clips import frame_clips
from tests.datasets import frame_folders, write_dataset

clip_sampling = pytest.importorskip("pytorchvideo.data.clip_sampling")

LENGTHS, FPS, SECONDS = [1, 7, 14, 30, 39], 25, Fraction(7, 25)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clips"), frame_folders(LENGTHS, 8, 8, fps=FPS))


def their_clips(sampler, frames):
    end, duration = 0, Fraction(frames, FPS)
    while True:
        clip = sampler(end, duration, {})
        end = clip.clip_end_sec
        yield clip.clip_index, list(range(ceil(FPS * clip.clip_start_sec), ceil(FPS * min(end, duration))))
        if clip.is_last_clip:
            return


def our_clips(url, **options):
    pipeline = frame_clips(url, seconds=float(SECONDS), **options)
    return [(item["clip_index"], item["frame_indices"].tolist()) for item in pipeline]


@pytest.mark.parametrize("backpad", [False, True])
@pytest.mark.parametrize("step", [None, Fraction(1, 10), Fraction(1, 5)])
def test_uniform(url, step, backpad):
    sampler = clip_sampling.UniformClipSampler(SECONDS, step, backpad_last=backpad)
    expected = [clip for frames in LENGTHS for clip in their_clips(sampler, frames)]
    assert our_clips(url, sampler="uniform", step=step and float(step), backpad=backpad) == expected


def test_constant_has_one_more_clip_at_the_end(url):
    """Release 0.1.5 divides the spare time by n and so never reaches the end; eztorch divides by n - 1."""
    sampler = clip_sampling.ConstantClipsPerVideoSampler(SECONDS, 3)
    expected = [clip for frames in LENGTHS for clip in their_clips(sampler, frames)]
    assert [clip for clip in our_clips(url, sampler="constant", clips=4) if clip[0] < 3] == expected


def test_random_clips_come_from_the_same_set(url):
    sampler = clip_sampling.RandomClipSampler(SECONDS)
    theirs = {tuple(clip) for _ in range(2000) for _, clip in their_clips(sampler, 14)}
    ours = our_clips(url, clips=200, exclude=["f0000", "f0001", "f0003", "f0004"])
    assert {tuple(clip) for _, clip in ours} == theirs
