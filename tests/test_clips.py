from fractions import Fraction
from itertools import pairwise
from math import ceil, floor
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

import shardflow as sf
from shardflow.codecs import picture as picture_codec
from shardflow.convert import convert
from shardflow.recipes.clips import ClipReader, frame_clips
from shardflow.shards.writer import Encoded, Sample
from shardflow.stages.window import exact
from tests.datasets import plain, psnr, write_dataset
from tests.examples import run_examples
from tests.videos import make_video, moving_frames, remux, sequential_frames

LENGTHS = {"dance/a": 30, "dance/b": 3, "run/c": 17}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for key, length in LENGTHS.items():
        (folder / "frames" / key).mkdir(parents=True)
        for number, pixels in enumerate(moving_frames(length, 24, 32, seed=length), 1):
            image = Image.fromarray(pixels).convert("L" if key == "dance/b" else "RGB")
            image.save(folder / "frames" / key / f"{number:08d}.jpg")
    convert("frames", folder / "frames", folder / "data", fps=25, workers=1)
    return folder


def read(folder, key, indices):
    """(C, T, H, W), straight from the files."""
    images = [
        Image.open(folder / "frames" / key / f"{index + 1:08d}.jpg").convert("RGB") for index in indices
    ]
    return torch.from_numpy(np.stack(images)).permute(3, 0, 1, 2)


def difference(video, indices):
    """Of a whole video (C, T, H, W)."""
    grey, last = (
        (0.2989 * video[0] + 0.587 * video[1] + 0.114 * video[2]).to(torch.uint8).float(),
        len(video[0]) - 1,
    )
    pairs = [(i, min(i + 1, last)) for i in indices[:-1]] + [(max(indices[-1] - 1, 0), indices[-1])]
    return (
        torch.stack([((grey[a] - grey[b] + 255) / 2).round() for a, b in pairs]).byte().expand(3, -1, -1, -1)
    )


def starts(sampler, duration, length, count=None, step=None, backpad=False):
    spare = max(duration - length, 0)
    if sampler in ("constant", "coverage"):
        count = count or ceil(duration / length)
        return [Fraction(i * spare, max(count - 1, 1)) for i in range(count)]
    if sampler == "half_overlap":
        return [i * length / 2 for i in range(max(2 * floor(duration / length) - 1, 1))]
    found = [i * (step or length) for i in range(floor(spare / (step or length)) + 1)]
    return found + [spare] * (backpad and found[-1] < spare)


SAMPLERS = [
    ("constant", {"count": 1}),
    ("constant", {"count": 4}),
    ("coverage", {}),
    ("half_overlap", {}),
    ("uniform", {}),
    ("uniform", {"step": Fraction(7, 25)}),
    ("uniform", {"step": Fraction(1, 5), "backpad": True}),
]


@given(
    sampler=st.sampled_from(SAMPLERS),
    fps=st.sampled_from([Fraction(25), Fraction(30000, 1001), Fraction(2997, 100), Fraction(12)]),
    frames=st.integers(1, 3000),
    hundredths=st.integers(10, 400),
)
def test_samplers_are_exact_given_floats(sampler, fps, frames, hundredths):
    name, options = sampler
    floats = {key: float(value) if key == "step" else value for key, value in options.items()}
    clips, duration = sf.Clips(hundredths / 100, name, **floats), frames / float(fps)
    count = clips.windows_in(np.array([duration]))[0]
    found = [clips.bounds(number, exact(duration), Random(0))[0] for number in range(count)]
    assert found == starts(name, frames / fps, Fraction(hundredths, 100), **options)


@pytest.mark.parametrize(("sampler", "options"), SAMPLERS)
def test_items_equal_a_plain_reading(folder, sampler, options):
    given = {"clips" if name == "count" else name: value for name, value in options.items()}
    pipeline, length = frame_clips(folder / "data", seconds=0.28, sampler=sampler, **given), Fraction(7, 25)
    expected = [
        (key, idx, number, range(ceil(25 * start), min(ceil(25 * (start + length)), total)))
        for idx, (key, total) in enumerate(LENGTHS.items())
        for number, start in enumerate(starts(sampler, Fraction(total, 25), length, **options))
    ]
    assert len(pipeline) == len(expected)
    for item, (key, idx, number, indices) in zip(pipeline, expected, strict=True):
        names = "video_name", "idx", "clip_index", "aug_index", "label", "num_frames"
        assert [item[name] for name in names] == [key, idx, number, 0, int(key == "run/c"), LENGTHS[key]]
        assert item["frame_indices"].tolist() == list(indices)
        assert torch.equal(item["input"], read(folder, key, indices))


def test_random_clips_vary_in_start_and_speed(folder):
    options = {"seconds": 0.2, "clips": 200, "exclude": ["dance/b", "run/c"]}
    clips = [item["frame_indices"] for item in frame_clips(folder / "data", speeds=(1, 2), **options)]
    assert {len(clip) for clip in clips} == {5, 10} and {clip[0] for clip in clips} >= set(range(2, 20))
    jittered = frame_clips(folder / "data", jitter=0.4, **options)
    assert {len(item["frame_indices"]) for item in jittered} == {3, 4, 5, 6, 7}


@pytest.mark.parametrize(
    ("options", "indices", "decodes"),
    [
        ({"frames": 3}, [0, 4, 8], 3),
        ({"frames": 12}, [0, 0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8], 9),
        ({"frame_filter": lambda count: [-1, 0]}, [8, 0], 2),
        ({"frame_filter": sf.StrideSample(2, 3, start="first")}, [0, 3], 2),
        ({"frames": 3, "time_difference": 1}, [0, 4, 8], 6),
    ],
)
def test_only_the_kept_frames_are_decoded_and_each_once(folder, monkeypatch, options, indices, decodes):
    calls, decode = [], picture_codec.decode_rgb
    monkeypatch.setattr(picture_codec, "decode_rgb", lambda *a, **k: calls.append(1) or decode(*a, **k))
    clip = ClipReader(folder / "data", **options).clip("dance/a", 0, 0.36)
    assert clip["frame_indices"].tolist() == indices and len(calls) == decodes


def test_the_random_filter_keeps_order_and_repeats_only_when_it_must(folder):
    a, b, _ = frame_clips(folder / "data", seconds=9, frames=7, frame_filter="random")
    assert all(i < j for i, j in pairwise(a["frame_indices"])) and len(set(np.diff(a["frame_indices"]))) > 1
    assert sorted(np.bincount(b["frame_indices"])) == [2, 2, 3]


@pytest.mark.parametrize("indices", [[0, 4, 8], [0], [3, 15, 16], [16, 16, 16]])
def test_temporal_difference_uses_the_sources_neighbours(folder, indices):
    reader = ClipReader(folder / "data", frame_filter=lambda _: indices, time_difference=1, decode_float=True)
    clip = reader.clip("run/c", 0, 1)
    assert clip["time_difference"] and clip["video"].dtype == torch.float32
    assert torch.equal(clip["video"], difference(read(folder, "run/c", range(17)), indices).float())


@pytest.mark.parametrize(
    "after",
    [
        [],
        [sf.Augment(sf.RandomResizedCrop(16), sf.HorizontalFlip()), sf.StrideSample(2)],
        [sf.Letterbox(40, 40, fill=(1, 2, 3))],
        [sf.Views(2, sf.Augment(sf.RandomCrop(9)))],
    ],
)
def test_temporal_difference_is_the_same_on_decoded_frames(folder, after):
    stages = sf.Decode(), sf.Window(3, step=9)
    planned, eager = (
        list(sf.Pipeline(sf.Shards(folder / "data"), *stages, *barrier, sf.TemporalDifference(), *after))
        for barrier in ([], [sf.Map(dict)])
    )
    assert plain(planned) == plain(eager)


def test_each_view_has_its_own_clip_and_draws(folder):
    options = {"seconds": 0.4, "frames": 4, "views": 8, "time_difference": 0.5, "batch_size": 3}
    (views,) = frame_clips(folder / "data", **options)
    assert [view["clip_index"].tolist() for view in views] == [[n] * 3 for n in range(8)]
    assert len({view["frame_indices"][0, 0].item() for view in views}) > 3
    assert {view["time_difference"][0].item() for view in views} == {True, False}
    for view in views:
        for at, (key, total) in enumerate(LENGTHS.items()):
            video, indices = read(folder, key, range(total)), view["frame_indices"][at].tolist()
            expected = difference(video, indices) if view["time_difference"][at] else video[:, indices]
            assert torch.equal(view["input"][at], expected)


def test_the_frame_transform_comes_first_and_may_resize(folder):
    options = {
        "frame_transform": lambda frame: frame[:, :12].flip(-1),
        "stages": [sf.Resize(12, 16, crop=True)],
    }
    clip = ClipReader(folder / "data", time_difference=1, frames=2, **options).clip("run/c", 0.04, 0.28)
    expected = difference(read(folder, "run/c", range(17))[:, :, :12].flip(-1), [1, 6])
    assert torch.equal(clip["video"], expected[..., 8:24])
    cropped = ClipReader(folder / "data", frame_filter=lambda _: [0] * 5, frame_transform=v2.RandomCrop(8))
    video = cropped.clip("run/c", 0, 1)["video"]
    assert video.shape == (3, 5, 8, 8) and (video == video[:, :1]).all()


def test_clips_on_demand(folder):
    reader = ClipReader(folder / "data")
    assert reader.duration("dance/a") == 1.2
    clip = reader.clip("dance/a", 0.28, 99)
    assert clip["audio"] is None and torch.equal(clip["video"], read(folder, "dance/a", range(7, 30)))
    for start, end in [(1.2, 2), (0.01, 0.02)]:
        with pytest.raises(sf.BadDataError, match="holds no frame"):
            reader.clip("dance/a", start, end)
    with pytest.raises(sf.UsageError, match="no video 'dance/z'"):
        reader.clip("dance/z", 0, 1)


@pytest.mark.parametrize("optimize", [False, True])
def test_encoded_video(tmp_path, optimize):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/v.mp4").write_bytes(data := make_video(40, fps=Fraction(30000, 1001)))
    convert("videos", tmp_path / "in", tmp_path / "out", optimize=optimize, workers=1)
    items = list(frame_clips(tmp_path / "out", seconds=0.5005, sampler="uniform", frames=3))
    assert [item["frame_indices"].tolist() for item in items] == [[0, 7, 14], [15, 22, 29]]
    expected = np.stack(sequential_frames(data), 1)[:, [15, 22, 29]]
    assert items[1]["label"] == -1 and psnr(items[1]["input"], expected) > (33 if optimize else 99)


def test_uneven_timestamps_give_the_frames_shown(tmp_path):
    data = remux(make_video(10, options={"bf": "0"}), retime=lambda time: time + (time > 0.1))
    url = write_dataset(
        tmp_path, [Sample("v", {"video": Encoded("mp4", data)}, kinds={"video": "picture/time"})]
    )
    assert ClipReader(url).clip("v", 0.5, 1.17)["frame_indices"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "every"}, "use random, constant"),
        ({"sampler": "uniform", "views": 2}, "number of clips itself"),
        ({"step": 1}, "for the uniform sampler"),
        ({"frame_filter": "uniform"}, "give a number"),
        ({"clips": 0}, "1 or more"),
        ({"views": 0}, "1 or more"),
        ({"split": "val"}, "splits are: none"),
    ],
)
def test_unusable_options(folder, options, message):
    with pytest.raises(sf.UsageError, match=message):
        frame_clips(folder / "data", seconds=1, **options)


def test_the_docs(folder):
    assert run_examples("docs/frame-clips.md", folder)["batch"]["input"].shape[1:] == (3, 8, 112, 112)
