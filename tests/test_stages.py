import io
import threading
from fractions import Fraction
from math import ceil, floor

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

import shardflow as sf
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import frame_folders, images, npy, picture, plain, psnr, videos, write_dataset
from tests.videos import make_video, moving_frames, sequential_frames

BARRIER = sf.Map(lambda item: item)


def items(url, *stages, **options):
    return list(sf.Pipeline(sf.Shards(url), sf.Decode(), *stages, **options))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clips"), videos([40, 25, 5]))


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """A white square that moves, with its mask, depth, box and centre, and a camera that sees it."""
    frames, masks = np.zeros((12, 60, 80, 3), np.uint8), np.zeros((12, 60, 80), np.uint8)
    boxes = np.array([[[24 + t, 20, 44 + t, 40]] for t in range(12)], np.float32)
    for t, (x0, y0, x1, y1) in enumerate(boxes[:, 0].astype(int)):
        frames[t, y0:y1, x0:x1], masks[t, y0:y1, x0:x1] = 255, 7
    fields = {
        "video": ([*map(picture, frames)], "picture/time"),
        "mask": ([*map(picture, masks)], "id_map/time"),
        "depth": (npy(masks.astype(np.uint16) * 9000), "depth/time"),
        "boxes": (npy(boxes), "boxes/time"),
        "centre": (npy((boxes[..., :2] + boxes[..., 2:]) / 2), "points/time"),
        "camera": (npy([[10.0, 0, 34], [0, 10, 30], [0, 0, 1]]), "intrinsics"),
        "tick": (npy(np.arange(12)), "value/time"),
    }
    sample = Sample("a", {n: f[0] for n, f in fields.items()}, {}, {n: f[1] for n, f in fields.items()})
    return write_dataset(tmp_path_factory.mktemp("annotated"), [sample])


def test_a_batch_holds_the_frames_that_it_names(clips):
    (batch,) = items(clips, sf.StrideSample(4, stride=(1, 5), reverse=0.5), batch_size=3)
    assert batch["video"].shape == (3, 4, 3, 48, 64)
    assert batch["video"].is_contiguous()
    assert batch["frame_indices"].dtype == torch.int64
    assert batch["number"].tolist() == [0, 1, 2]
    for n, length in enumerate([40, 25, 5]):
        frames = np.stack(sequential_frames(make_video(length, seed=n)))
        assert np.array_equal(batch["video"][n], frames[batch["frame_indices"][n]])


@pytest.mark.parametrize(
    "stages",
    [
        [sf.StrideSample(4, stride=(1, 3), reverse=0.5), sf.Letterbox(40, 40, fill=(1, 2, 3))],
        [sf.Augment(sf.HorizontalFlip(1), sf.RandomResizedCrop(24)), sf.StrideSample(3, 2)],
        [sf.Resize(32), sf.Augment(sf.HorizontalFlip(1), sf.RandomCrop(20), sf.ColorJitter(0.4, 0.4))],
        [sf.Letterbox(64, 48), sf.Crops(5, 40), sf.StrideSample(2)],
        [sf.Views(2, sf.StrideSample(3), sf.Augment(sf.RandomResizedCrop(16))), sf.Resize(8, 12)],
        [sf.Augment(sf.RandomAffine(20, 0.1), sf.GaussianBlur(), sf.Grayscale(1)), sf.StrideSample(2, 4)],
    ],
)
def test_the_planned_path_gives_what_the_eager_one_does(annotated, stages):
    for seed in range(4):
        (planned,), (eager,) = (
            items(annotated, *stages, seed=seed),
            items(annotated, BARRIER, *stages, seed=seed),
        )
        assert (planned.pop("video").int() - eager.pop("video").int()).abs().max() <= 2
        assert plain(planned) == plain(eager)


@pytest.mark.parametrize(
    "stage",
    [
        sf.Letterbox(100, 90),
        sf.Resize(45, 100),
        sf.Resize(50, 50, crop=True),
        sf.Augment(sf.RandomResizedCrop(64, scale=(0.7, 1)), sf.HorizontalFlip(1)),
        sf.Augment(sf.RandomAffine(translate=0.1, scale=(0.8, 1.2))),
        sf.Augment(v2.RandomResizedCrop(64, scale=(0.7, 1)), v2.RandomHorizontalFlip(1), v2.ColorJitter(0.1)),
    ],
)
def test_every_kind_of_field_follows_its_frames(annotated, stage):
    (item,) = items(annotated, sf.StrideSample(4, stride=2, reverse=1), stage)
    assert item["tick"].tolist() == item["frame_indices"].tolist()
    assert set(item["mask"].unique().tolist()) == {0, 7}
    assert torch.equal(item["depth"], item["mask"].int() * 9000)
    for t, source in enumerate(item["frame_indices"].tolist()):
        for shape in (item["video"][t, 0] > 128, item["mask"][t, 0] > 0):
            rows, columns = shape.nonzero().T
            seen = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (seen - item["boxes"][t, 0]).abs().max() <= 1
        assert torch.allclose(item["centre"][t, 0], item["boxes"][t, 0].view(2, 2).mean(0), atol=0.01)
        projected = item["camera"] @ torch.tensor([source / 10, 0, 1], dtype=torch.float64)
        assert torch.allclose(projected[:2].float(), item["centre"][t, 0], atol=0.01)


def test_one_draw_serves_a_whole_clip(tmp_path):
    frame = picture(moving_frames(1)[0])
    url = write_dataset(tmp_path, [Sample("a", {"video": [frame] * 4}, {}, {"video": "picture/time"})])
    ops = sf.RandomResizedCrop(20), sf.ColorJitter(0.5, 0.5, 0.5, 0.2), sf.GaussianBlur(), sf.RandomAffine(30)
    first, second = (items(url, sf.Augment(*ops), seed=seed)[0]["video"] for seed in (0, 1))
    assert all(torch.equal(frame, first[0]) for frame in first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    "stages",
    [
        [sf.Letterbox(224, 224)],
        [sf.Resize(256), sf.Crops(1, 224)],
        [sf.Augment(sf.RandomResizedCrop(160), sf.HorizontalFlip())],
        [sf.Resize(97, 131)],
    ],
)
def test_fused_resizing_stays_within_35_db_on_real_footage_and_photos(corpus, tmp_path, stages):
    footage = [
        Sample(path.stem, {"video": path}, {}, {"video": "picture/time"})
        for path in sorted(corpus.glob("videos/sam2/*.mp4"))[:2]
    ]
    photos = [
        Sample(path.stem, {"image": path}, {}, {"image": "picture"})
        for path in sorted(corpus.glob("images/dali-classes/*/*.jpg"))
    ]
    for name, samples, select in (
        ("video", footage, [sf.StrideSample(2, start="first")]),
        ("image", photos, []),
    ):
        source = sf.Shards(write_dataset(tmp_path / name, samples))
        fused, exact = (sf.Pipeline(source, sf.Decode(exact=e), *select, *stages) for e in (False, True))
        assert min(psnr(a[name], b[name]) for a, b in zip(fused, exact, strict=True)) >= 35


def test_exact_decoding_equals_pillow_and_torch(tmp_path):
    (sample,) = images(1, (300, 400), "jpg")
    source = sf.Shards(write_dataset(tmp_path, [sample]))
    (item,) = sf.Pipeline(source, sf.Decode(exact=True), sf.Resize(30, 40))
    whole = v2.functional.pil_to_tensor(Image.open(io.BytesIO(sample.fields["image"].data)))
    assert torch.equal(item["image"], v2.functional.resize(whole, [30, 40]))


@pytest.mark.parametrize(
    ("window", "starts", "lengths"),
    [
        (sf.Window(16, step=12), [0, 12, 24, 0, 0], [16] * 5),
        (sf.Window(16, short="keep"), [0, 16, 0, 0], [16, 16, 16, 5]),
        (sf.Window(16, count=2, short="drop"), [0, 24, 0, 9], [16] * 4),
        (sf.Window(20, count=1), [10, 2, 0], [20] * 3),
        (sf.Window(seconds=0.72, step=0.28), [0, 7, 14, 21, 0, 7, 0], [18] * 7),
    ],
)
def test_windows(clips, window, starts, lengths):
    pipeline = sf.Pipeline(sf.Shards(clips), window, sf.Decode())
    assert len(pipeline) == len(starts)
    found = [(item["frame_indices"][0], len(item["video"])) for item in pipeline]
    assert found == list(zip(starts, lengths, strict=True))


@given(
    fps=st.sampled_from([Fraction(25), Fraction(30000, 1001), Fraction(24), Fraction(60)]),
    start=st.integers(0, 400_000),
    length=st.integers(5, 500),
)
def test_seconds_become_frames_as_in_exact_arithmetic(fps, start, length):
    times = np.arange(250_000) / float(fps)
    found = sf.Window(seconds=1).frames_between(times, start / 100, start / 100 + length / 100)
    assert found == (floor(fps * start / 100), ceil(fps * (start + length) / 100))


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (sf.StrideSample(3, stride=4, start="first"), [[0, 4, 8], [0, 4, 8], [0, 2, 4]]),
        (sf.StrideSample(7, start="center"), [[*range(16, 23)], [*range(9, 16)], [0, 1, 2, 3, 4, 4, 4]]),
        (sf.StrideSample(4, "spread", reverse=1), [[39, 26, 13, 0], [24, 16, 8, 0], [4, 2, 1, 0]]),
        (sf.StrideSample(3, fps=10, start="first"), [[0, 2, 5], [0, 2, 5], [0, 2, 4]]),
    ],
)
def test_stride_sampling(clips, stage, expected):
    assert [item["frame_indices"].tolist() for item in items(clips, stage)] == expected


def test_random_strides_and_starts_cover_their_range(clips):
    pipeline = sf.Pipeline(sf.Shards(clips), sf.StrideSample(3, stride=(1, 3)))
    seen = {tuple(item["frame_indices"][:2]) for _ in range(40) for item in pipeline if item["number"] == 2}
    assert seen == {(0, 1), (1, 2), (2, 3), (0, 2)}


def test_only_the_chosen_frames_are_read(tmp_path):
    (sample,) = frame_folders([50], 96, 128)
    pipeline = sf.Pipeline(sf.Shards(write_dataset(tmp_path, [sample])), sf.Decode(), sf.StrideSample(4, 8))
    list(loader := sf.Loader(pipeline))
    assert loader.stats.bytes < 0.12 * sum(len(frame.data) for frame in sample.fields["video"])


def test_views_draw_apart_and_crops_span_the_picture(clips):
    whole = items(clips)[0]["video"]
    item = items(clips, sf.Views(4, sf.StrideSample(2), BARRIER), sf.Crops(3, 48))[0]
    assert item["video"].shape == (3, 4, 2, 3, 48, 48)
    assert item["number"] == 0
    assert len({tuple(indices) for indices in item["frame_indices"][0].tolist()}) > 1
    for crop, left in enumerate([0, 8, 16]):
        assert torch.equal(item["video"][crop], whole[item["frame_indices"][crop]][..., left : left + 48])


@pytest.mark.parametrize(
    "condition",
    [
        (pc.field("num_frames") > 10) & (pc.field("number") < 5),
        lambda num_frames, fps: num_frames / fps >= 1,
        lambda __key__, width: __key__.endswith(("0", "1")) and width == 64,
    ],
)
def test_filters(clips, condition):
    assert [item["__key__"] for item in items(clips, sf.Filter(condition))] == ["v0000", "v0001"]


def test_foreign_transforms_repeat_on_threads_and_leave_the_trainers_generator_alone(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, images(60)))
    noise = sf.Map(lambda item, rng: item | {"noise": torch.rand(1) + rng.random()})
    stages = sf.Decode(), sf.Augment(v2.RandomResizedCrop(16), v2.ColorJitter(0.5), v2.RandAugment()), noise
    state = torch.get_rng_state()
    alone = plain(list(sf.Loader(sf.Pipeline(source, *stages), threads=1)))
    assert torch.equal(torch.get_rng_state(), state)
    stop = threading.Event()
    trainer = threading.Thread(target=lambda: [torch.rand(9) for _ in iter(lambda: stop.wait(0.001), True)])
    trainer.start()
    try:
        assert plain(list(sf.Loader(sf.Pipeline(source, *stages), threads=4))) == alone
    finally:
        stop.set()
    assert len({item["noise"] for item in alone}) == 60


def test_without_decode_members_stay_bytes(clips):
    item = next(iter(sf.Pipeline(sf.Shards(clips))))
    assert (item["video"], item["number"]) == (make_video(40), 0)


@pytest.mark.parametrize(
    ("other", "kind", "message"),
    [
        (Encoded("mp4", make_video(7)), "picture/time", "'other'.*frame count is 7.* is 8"),
        ([picture(np.zeros((48, 63), np.uint8))] * 8, "id_map/time", "'other'.*63x48.*64x48"),
        (npy(np.zeros((8, 48, 63), np.uint8)), "id_map/time", "'other'.*63x48.*64x48"),
        (npy(np.zeros((9, 1, 4))), "boxes/time", "'other'.*frame count is 9.* is 8"),
    ],
)
def test_a_field_that_does_not_match_its_footage_is_named(tmp_path, other, kind, message):
    fields = {"video": Encoded("mp4", make_video(8)), "other": other}
    url = write_dataset(tmp_path, [Sample("odd", fields, {}, {"video": "picture/time", "other": kind})])
    with pytest.raises(sf.BadDataError, match=f"'odd'.*00000.tar.*{message}"):
        items(url, sf.StrideSample(2))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([BARRIER, sf.Window(4)], r"Window .* cannot follow Map\(<lambda>\); move it"),
        ([sf.StrideSample(4), sf.Window(2)], "must come before StrideSample"),
        ([lambda item: item], "wrap a function of one item in Map"),
        ([sf.Filter(lambda heigth: heigth > 1)], "'heigth'.*height"),
        ([sf.Filter(pc.field("score") > 1)], "cannot evaluate.*score"),
        ([sf.Filter(pc.field("number") > 9)], "gives no items"),
    ],
)
def test_a_plan_that_cannot_work_fails_at_construction(clips, stages, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.Pipeline(sf.Shards(clips), sf.Decode(), *stages)
