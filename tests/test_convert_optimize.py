"""--optimize and --short-side, seen through the loader."""

import io
import json
from functools import reduce
from itertools import islice

import av
import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardflow.codecs import arrays, rle, video
from shardflow.codecs.nearest import nearest
from shardflow.convert import Encoded, Sample, convert
from shardflow.convert.optimize.pixels import scaled_size
from shardflow.errors import BadDataError, UsageError
from tests.sources import files_of, items_of, photo, picture_bytes, write_files
from tests.videos import make_video, remux, sequential_frames


def decibels(first, second):
    return 10 * np.log10(255**2 / np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2))


def members_of(dataset):
    (sample,) = webdataset.WebDataset(str(dataset / "shard-000000.tar"), shardshuffle=False)
    return sample


@pytest.fixture
def converted(tmp_path_factory):
    """Converts one sample, and returns its item and its members."""

    def run(fields, kinds, **options):
        folder = tmp_path_factory.mktemp("sample")
        convert(lambda *_: [Sample("a", fields, kinds=kinds)], folder, folder / "out", **options)
        return items_of(folder / "out")["a"], members_of(folder / "out")

    return run


def png(array):
    return Encoded("png", picture_bytes(array, "PNG"))


def npy(values):
    return Encoded("npy", arrays.encode(np.array(values)))


def footage(data, extension="mp4"):
    return {"video": Encoded(extension, data)}, {"video": "picture/time"}


def panning(count=40, height=48, width=64, **encoding):
    scene = photo(1, height, width + count)
    frames = (np.ascontiguousarray(scene[:, at : at + width]) for at in range(count))
    return video.encode(frames, fps=25, **{"options": {"crf": "8"}} | encoding)


def test_video_gets_short_groups_of_mostly_droppable_frames(converted):
    data = panning()
    item, members = converted(*footage(data), optimize=True)
    table = video.probe(members["video.mp4"])
    assert table.entry_frames.tolist() == [0, 33]
    assert table.packets["droppable"].mean() > 0.75
    assert decibels(item["video"], sequential_frames(data)) >= 38
    assert len(members["video.mp4"]) <= 2 * len(data)


def test_real_footage_keeps_both_bounds_and_repeats_its_bytes(corpus, tmp_path):
    with av.open(corpus / "videos/sam2/02_cups.mp4") as container:
        frames = zip(range(32), container.decode(video=0), strict=False)
        data = video.encode((f.to_ndarray(width=426, height=240, format="rgb24") for _, f in frames), fps=24)
    source = write_files(tmp_path / "source", {"cups.mp4": data})
    for name in ("first", "second"):
        convert("videos", source, tmp_path / name, optimize=True)
    stored = members_of(tmp_path / "first")["video.mp4"]
    assert stored != data and len(stored) <= 2 * len(data)
    assert decibels(sequential_frames(stored), sequential_frames(data)) >= 38
    assert files_of(tmp_path / "first") == files_of(tmp_path / "second")


def test_a_video_that_cannot_keep_both_bounds_stays_as_it_is(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 1), np.uint8).repeat(3, 2)
    data = video.encode([noise] * 200, fps=25)  # one costly keyframe, and then nothing changes
    report = convert("videos", write_files(tmp_path / "in", {"a.mp4": data}), tmp_path / "out", optimize=True)
    assert (members_of(tmp_path / "out")["video.mp4"], report.misfit_videos) == (data, 1)


def test_scaled_real_footage_keeps_both_bounds_in_the_quick_pixel_format(corpus, converted):
    def frames(data, *steps):
        with av.open(io.BytesIO(data)) as container:
            return [reduce(lambda f, step: f.reformat(**step), steps, f) for f in container.decode(video=0)]

    with av.open(corpus / "videos/sam2/03_blocks.mp4") as container:
        real = islice(container.decode(video=0), 40)
        data = video.encode((f.to_ndarray(width=640, height=360, format="rgb24") for f in real), fps=24)
    stored = converted(*footage(data), short_side=256)[1]["video.mp4"]
    assert len(stored) <= 2 * len(data) and frames(stored)[0].format.name == "yuv420p"
    pair = (
        frames(data, {"width": 456, "height": 256}, {"format": "rgb24"}),
        frames(stored, {"format": "rgb24"}),
    )
    assert decibels(*([frame.to_ndarray() for frame in each] for each in pair)) >= 38


@pytest.mark.parametrize(
    "changes",
    [
        {"retime": lambda seconds: seconds + max(seconds - 1, 0) / 2},
        {"retime": lambda seconds: seconds + 3},
        {"display": (90, False)},
        {"audio": True},
        {"audio": True, "container": "matroska"},
        {"audio": True, "container": "mpegts"},
    ],
    ids=["uneven", "late", "turned", "audio", "audio-mkv", "audio-ts"],
)
def test_scaling_keeps_timing_rotation_and_audio(converted, changes):
    data = remux(panning(), **changes)
    before, _ = converted(*footage(data))
    after, members = converted(*footage(data), short_side=24)
    assert np.allclose(after["frame_times"], before["frame_times"], atol=1e-4)
    expected = torch.nn.functional.avg_pool2d(before["video"].float(), 2)
    assert after["video"].shape == expected.shape and decibels(after["video"], expected) > 35

    def sound(data):
        with av.open(io.BytesIO(data)) as container:
            return sum(f.samples for f in container.decode(audio=0)) if container.streams.audio else 0

    assert abs(sound(members["video.mp4"]) - sound(data)) <= 1024  # the encoder's lead-in may be trimmed


@pytest.mark.parametrize("pix_fmt", ["yuvj420p", "yuv444p", "yuv420p10le", "gray"])
def test_every_pixel_format_keeps_its_colours(converted, pix_fmt):
    data = panning(8, pix_fmt=pix_fmt)
    item, members = converted(*footage(data), optimize=True)
    assert members["video.mp4"] != data
    assert decibels(item["video"], sequential_frames(data)) >= 38


def test_pictures_become_baseline_jpeg_and_never_grow_in_size(converted):
    pixels = photo(0, 200, 300)
    progressive = {
        "image": Encoded("jpg", picture_bytes(pixels, quality=98, progressive=True, subsampling=0))
    }
    item, members = converted(progressive, {"image": "picture"}, short_side=100)
    stored = Image.open(io.BytesIO(members["image.jpg"]))
    assert "progressive" not in stored.info and stored.layer[0][1:3] == (2, 2)
    expected = Image.fromarray(pixels).resize((150, 100), Image.Resampling.BILINEAR)
    assert decibels(item["image"].permute(1, 2, 0), expected) >= 38

    plain = {"image": Encoded("jpg", picture_bytes(pixels))}
    _, members = converted(plain, {"image": "picture"}, optimize=True, short_side=500)
    assert members["image.jpg"] == plain["image"].data


def maps():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 256, (4, 6, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    lossless = video.encode(ids, fps=25, codec="libx264rgb", pix_fmt="rgb24", options={"qp": "0"})
    fields = {
        "video": Encoded("mp4", make_video(4)),
        "control": Encoded("mp4", lossless),
        "mask": [png(frame[..., 0]) for frame in ids],
        "stack": npy(ids),
        "depth": png(rng.choice(np.array([0, 255, 256, 65535], np.uint16), (48, 64))),
    }
    kinds = dict.fromkeys(["control", "mask", "stack"], "id_map/time")
    return fields, kinds | {"video": "picture/time", "depth": "depth"}


@pytest.mark.parametrize("short_side", [None, 24])
def test_maps_keep_their_exact_values_and_types(converted, short_side):
    before, _ = converted(*maps())
    after, members = converted(*maps(), optimize=True, short_side=short_side)
    assert {"depth.npy.lz4", "stack.npy.lz4", "mask.000003.npy.lz4", "control.000003.npy.lz4"} < set(members)
    kept = slice(1, None, 2) if short_side else slice(None)
    for name in ("control", "mask", "stack", "depth"):
        assert after[name].dtype == before[name].dtype
        assert torch.equal(after[name], before[name][..., kept, kept])


def test_a_map_video_that_sets_the_timing_stays_a_lossless_video(converted):
    fields = {"control": maps()[0]["control"]}
    before, _ = converted(fields, {"control": "id_map/time"})
    after, _ = converted(fields, {"control": "id_map/time"}, short_side=24)
    assert torch.equal(after["control"], before["control"][..., 1::2, 1::2])
    assert np.array_equal(after["frame_times"], before["frame_times"])


def test_annotations_scale_with_the_main_picture(converted):
    fields = {
        "boxes": npy([[10, 20, 110, 60]]),
        "points": Encoded("json", json.dumps([[55, 30, 2]]).encode()),
        "image": png(photo(0, 60, 110)),  # becomes 20 x 36: the two factors differ
        "reference": png(photo(0, 200, 200)),
    }
    kinds = {"boxes": "boxes", "points": "points", "image": "picture", "reference": "picture/free"}
    item, _ = converted(fields, kinds, short_side=20)
    assert (item["image"].shape, item["reference"].shape) == ((3, 20, 36), (3, 20, 20))
    assert np.allclose(item["boxes"], [[36 / 11, 20 / 3, 36, 20]])
    assert np.allclose(item["points"], [[18, 10, 2]])


def test_intrinsics_scale_with_their_own_view(converted):
    camera = npy([[100.0, 0, 40], [0, 100, 20], [0, 0, 1]])
    depth = {"a": png(np.ones((40, 80), np.uint16)), "b": png(np.ones((80, 160), np.uint16))}
    fields = {"K": {"a": camera, "b": camera}, "depth": depth}
    item, _ = converted(fields, {"K": "intrinsics/view", "depth": "depth/view"}, short_side=20)
    assert item["K.a"].tolist() == [[50, 0, 20], [0, 50, 10], [0, 0, 1]]
    assert item["K.b"].tolist() == [[25, 0, 10], [0, 25, 5], [0, 0, 1]]


def test_noise_keeps_its_quality_by_keeping_its_colour_detail(converted):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    item, _ = converted({"image": png(pixels)}, {"image": "picture"}, short_side=48)
    expected = Image.fromarray(pixels).resize((48, 48), Image.Resampling.BILINEAR)
    assert decibels(item["image"].permute(1, 2, 0), expected) >= 38


def test_run_length_masks_scale_as_dense_ones_do(converted):
    dense = (photo(3, 60, 110)[..., 0] > 130).astype(np.uint8)
    masks = Encoded("rle", rle.encode([rle.Mask.from_pixels(dense), None]))
    fields = {"image": png(photo(0, 60, 110)), "dense": png(dense), "masks": masks}
    item, _ = converted(fields, {"image": "picture", "dense": "id_map", "masks": "masks"}, short_side=20)
    assert item["dense"].any() and item["masks"][1] is None
    assert np.array_equal(item["masks"][0].decode(), item["dense"][0])


@pytest.mark.parametrize(
    ("fields", "kinds", "metadata", "message"),
    [
        ({}, {}, {"objects": [{"bbox": [1, 2, 3, 4]}]}, "but not its 'bbox'"),
        ({"keypoints": npy([[1, 2]])}, {}, {}, "but not its 'keypoints'"),
        ({"range": Encoded("exr", b"...")}, {"range": "depth"}, {}, "depth stored as exr"),
        ({"where": Encoded("txt", b"1 2 3 4")}, {"where": "boxes"}, {}, "boxes stored as txt"),
    ],
)
def test_what_cannot_be_scaled_is_refused_even_with_skip_bad(tmp_path, fields, kinds, metadata, message):
    sample = Sample("a", {"image": png(photo())} | fields, metadata, {"image": "picture"} | kinds)
    with pytest.raises(UsageError, match=message):
        convert(lambda *_: [sample], tmp_path, tmp_path / "scaled", short_side=8, skip_bad=True)
    assert convert(lambda *_: [sample], tmp_path, tmp_path / "whole", optimize=True).samples == 1


def test_scaling_does_not_hide_a_mask_of_the_wrong_size(converted):
    fields = {"image": png(photo(0, 60, 120)), "mask": png(np.zeros((60, 119), np.uint8))}
    with pytest.raises(BadDataError, match="a: field 'mask' is 119x60, but the main picture is 120x60"):
        converted(fields, {"image": "picture", "mask": "id_map"}, short_side=20)


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(2, 600))
def test_a_scaled_size_keeps_its_shape_and_never_grows(height, width, short_side):
    new = scaled_size((height, width), short_side)
    assert min(new) == min(height, width, short_side)
    assert new[0] <= height and new[1] <= width
    assert abs(max(new) - max(height, width) * min(new) / min(height, width)) <= 1


@given(st.integers(1, 50), st.integers(1, 50))
def test_nearest_takes_the_value_under_each_centre(old, new):
    picked = nearest(np.arange(old)[:, None], (new, 1))[:, 0]
    assert (np.abs(picked + 0.5 - (np.arange(new) + 0.5) * old / new) <= 0.5 + 1e-9).all()
