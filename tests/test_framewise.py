"""The stages that work a frame at a time, planned and eager, against plain arithmetic."""

from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import shardflow as sf
from shardflow.codecs.rgb_image import rgb_image
from shardflow.errors import UsageError
from shardflow.sample import FIELDS, FRAME_INDICES, parse_kinds
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import plain, write_dataset
from tests.vace_sources import COLOURS, ids, lossless
from tests.videos import make_video


def applied(op, value, kind="id_map/time", seed=0):
    item = {"x": torch.from_numpy(value), FIELDS: parse_kinds({"x": kind})}
    (part,) = sf.Augment(op, fields="x").parts()
    return part.apply(item, Random(seed))["x"].numpy()


LAYOUTS = [
    lambda a: a.transpose(2, 0, 1)[:3],
    lambda a: a.transpose(2, 0, 1)[1:],
    lambda a: a[..., :3].copy().transpose(2, 0, 1),
    lambda a: a.transpose(2, 0, 1)[:3].copy(),
    lambda a: a.transpose(2, 1, 0)[:3, ::-1],
    lambda a: a.transpose(2, 0, 1)[:1],
]


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(LAYOUTS))
def test_rgb_image_takes_any_layout(height, width, layout):
    planes = layout(np.random.default_rng(0).integers(0, 2, (height, width, 4), np.uint8) * 201)
    expected = np.broadcast_to(planes.transpose(1, 2, 0), (*planes.shape[1:], 3)).copy()
    image = rgb_image(planes)
    planes[...] = 7
    assert image.mode == "RGB" and np.array_equal(image, expected)
    assert len(image.getcolors()) == len(np.unique(expected.reshape(-1, 3), axis=0))
    image.putpixel((0, 0), (1, 2, 3))
    assert image.getpixel((0, 0)) == (1, 2, 3)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 9), st.integers(0, 99))
def test_erosion_and_dilation_are_square_windows(height, width, most, seed):
    values = np.random.default_rng(seed).integers(0, 256, (2, 1, height, width), np.uint8)

    def grown(values, radius):
        padded = np.pad(values, [(0, 0), (0, 0), (radius, radius), (radius, radius)])
        return sliding_window_view(padded, (2 * radius + 1,) * 2, (2, 3)).max((-2, -1))

    dilated, eroded = (applied(sf.ErodeDilate(*sizes), values, seed=seed) for sizes in [(0, most), (most, 0)])
    assert any(np.array_equal(dilated, grown(values, radius)) for radius in range(most + 1))
    assert any(np.array_equal(eroded, 255 - grown(255 - values, radius)) for radius in range(most + 1))


def test_every_radius_is_drawn():
    square = np.pad(np.ones((1, 1, 7, 7), np.uint8), [(0, 0), (0, 0), (4, 4), (4, 4)])
    areas = {applied(sf.ErodeDilate(2, 3), square, seed=seed).sum() for seed in range(60)}
    assert areas == {side**2 for side in (3, 5, 7, 9, 11, 13)}


def test_jitter_shifts_each_frame_within_its_bound():
    dots = np.ones((200, 1, 9, 9), np.uint8)
    dots[..., 4, 4] = 9
    moved = applied(sf.Jitter(2), dots)
    assert {tuple(np.argwhere(frame[0] == 9)[0]) for frame in moved} == {
        (y + 2, x + 2) for y, x in np.ndindex(5, 5)
    }
    assert moved.sum() == dots.sum()


def test_noise_has_its_deviation_is_new_in_each_frame_and_does_not_wrap():
    noise = applied(sf.GaussianNoise(10), np.full((2, 3, 99, 101), 128, np.uint8), "picture/time") - 128.0
    assert abs(noise.mean()) < 0.2 and abs(noise.std() - 10) < 0.2
    assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.03
    assert abs(np.corrcoef(noise.ravel()[1:], noise.ravel()[:-1])[0, 1]) < 0.03
    assert applied(sf.GaussianNoise(10), np.zeros((3, 50, 50), np.uint8), "picture").max() < 40
    with pytest.raises(UsageError, match="cannot change the id_map 'x'"):
        applied(sf.GaussianNoise(10), np.zeros((1, 1, 5, 5), np.uint8))


@given(st.integers(1, 200), st.none() | st.integers(1, 200))
def test_cap_frames_keeps_the_longest_4k_plus_1(total, limit):
    item = {FRAME_INDICES: np.arange(total), FIELDS: parse_kinds({FRAME_INDICES: "value/time"})}
    kept = sf.CapFrames(limit, group=4).apply(item, None)[FRAME_INDICES]
    assert kept.tolist() == list(range(max(range(1, min(total, limit or total) + 1, 4))))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    fields = {"video": make_video(9), "a": lossless(COLOURS[ids(9)]), "b": lossless(COLOURS[ids(9, 1)])}
    kinds = {"video": "picture/time", "a": "id_map/time", "b": "id_map/time"}
    sample = Sample("one", {name: Encoded("mp4", data) for name, data in fields.items()}, {}, kinds)
    return write_dataset(tmp_path_factory.mktemp("layers"), [sample])


@pytest.mark.parametrize(
    "before, after",
    [
        ([], []),
        ([], [sf.ToPIL()]),
        ([sf.StrideSample(4, 2, reverse=1)], [sf.ToPIL()]),
        ([sf.Augment(sf.HorizontalFlip(p=1))], [sf.StrideSample(3, 2), sf.Resize(24, 32), sf.ToPIL()]),
        ([sf.Crops(3, 32)], [sf.ToPIL()]),
    ],
)
def test_planned_equals_eager(dataset, before, after):
    def item(*barrier):
        noisy = sf.Augment(sf.Jitter(2), sf.GaussianNoise(3), sf.FrameDropout(0.3), fields=["ab", "video"])
        stages = [*before, sf.Composite(["a", "b"], "ab"), noisy, sf.Threshold("ab", level=9), *after]
        return plain(next(iter(sf.Pipeline(sf.Shards(dataset), sf.Decode(exact=True), *barrier, *stages))))

    planned = item()
    assert planned == item(sf.Map(dict)) and {"ab", "video"} == planned.keys() & {"a", "b", "ab", "video"}
