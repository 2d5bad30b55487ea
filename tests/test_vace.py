"""`vace_windows` against a plain reading of the source files."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import shardflow as sf
from shardflow.convert import convert
from shardflow.errors import UsageError
from shardflow.recipes.vace import vace_windows
from tests.datasets import psnr
from tests.examples import run_examples
from tests.vace_sources import COLOURS, ids, pixels, read_video, write_bundle, write_bundles, write_frames

ALL_ON = {"mask": True, "erode": 2, "dilate": 2, "jitter": True, "dropout": 0.3, "noise": True}
IMAGES = ("video", "vace_video", "vace_video_mask", "vace_reference_image")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_bundles(tmp_path_factory.mktemp("bundles"), [9, 8, 22])


@pytest.fixture(scope="module")
def dataset(source, tmp_path_factory):
    convert("vace", source, folder := tmp_path_factory.mktemp("plain"), workers=1)
    return folder


@pytest.fixture(scope="module")
def optimized(source, tmp_path_factory):
    convert("vace", source, folder := tmp_path_factory.mktemp("optimized"), optimize=True, workers=1)
    return folder


def wan_letterbox(path, height, width):
    image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1).float()
    scale = min(height / image.shape[1], width / image.shape[2])
    rows, columns = int(image.shape[1] * scale), int(image.shape[2] * scale)
    canvas, top, left = torch.full((3, height, width), 255.0), (height - rows) // 2, (width - columns) // 2
    scaled = torch.nn.functional.interpolate(image[None], (rows, columns), mode="bilinear")
    canvas[:, top : top + rows, left : left + columns] = scaled[0]
    return canvas.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("stored", ["dataset", "optimized"])
def test_items_equal_the_source_files(source, stored, request):
    items = list(vace_windows(request.getfixturevalue(stored), train=False, mask=True))
    assert [item["_window_name"] for item in items] == [f"vace/window_00{n}" for n in range(3)]
    for number, (item, count) in enumerate(zip(items, [9, 5, 21], strict=True)):
        bundle = source / item["_window_name"]
        target = read_video(bundle / "target.mp4")[:count]
        if stored == "dataset":
            assert np.array_equal(pixels(item["video"]), target)
        assert psnr(pixels(item["video"]), target) > 36
        assert np.array_equal(pixels(item["vace_video"]), COLOURS[ids(count, number)])
        mask = (read_video(bundle / "fg_mask.mp4")[:count] > 127) * 255
        assert np.array_equal(pixels(item["vace_video_mask"]), mask)
        (reference,) = pixels(item["vace_reference_image"])
        expected = wan_letterbox(bundle / "ref_plate.png", 48, 64)
        assert (
            np.abs(reference - expected).max() <= 1.5
            if stored == "dataset"
            else psnr(reference, expected) > 36
        )
        assert (reference[:, :13] == 255).all()
        assert (item["prompt"], item["score"]) == (f"caption é {number}", number / 10)


def test_the_mask_is_optional_and_can_be_inverted(dataset):
    assert "vace_video_mask" not in vace_windows(dataset).as_map()[0]
    masks = [vace_windows(dataset, mask=True, invert_mask=flag).as_map()[0] for flag in (False, True)]
    assert np.array_equal(pixels(masks[0]["vace_video_mask"]), 255 - pixels(masks[1]["vace_video_mask"]))


def test_long_videos_are_cut_into_windows(source, dataset):
    items = list(vace_windows(dataset, train=False, frames=9, step=6, short="drop"))
    names = ["window_000", "window_002", "window_002@6", "window_002@12"]
    assert [item["_window_name"] for item in items] == [f"vace/{name}" for name in names]
    assert np.array_equal(pixels(items[3]["video"]), read_video(source / "vace/window_002/target.mp4")[12:21])
    assert np.array_equal(pixels(items[3]["vace_video"]), COLOURS[ids(22, 2)][12:21])


@pytest.mark.parametrize(
    "options, counts",
    [
        ({"max_frames": 8}, [5, 5, 5]),
        ({"max_frames": 13}, [9, 5, 13]),
        ({"short": "pad", "frames": 25}, [25] * 3),
    ],
)
def test_frames_are_4k_plus_1(dataset, options, counts):
    for item, count in zip(vace_windows(dataset, train=False, mask=True, **options), counts, strict=True):
        assert [len(item[name]) for name in IMAGES] == [count, count, count, 1]


def test_resizing_crops_all_streams_alike_and_invents_no_ids(source, dataset):
    item = vace_windows(dataset, height=96, width=96, mask=True).as_map()[0]
    assert {image.size for name in IMAGES for image in item[name]} == {(96, 96)}
    assert np.array_equal(pixels(item["vace_video"]), COLOURS[ids(9).repeat(2, 1).repeat(2, 2)[:, :, 16:112]])
    target = Image.fromarray(read_video(source / "vace/window_000/target.mp4")[0])
    assert psnr(item["video"][0], target.resize((128, 96), Image.BILINEAR).crop((16, 0, 112, 96))) > 30


def test_sizes_that_the_trainer_cannot_take_are_refused(tmp_path, dataset):
    with pytest.raises(UsageError, match="830x480"):
        vace_windows(dataset, height=480, width=830)
    write_bundle(tmp_path / "window_0", size=(40, 64))
    convert("vace", tmp_path / "window_0", tmp_path / "out", workers=1)
    with pytest.raises(UsageError, match=r"window_0.*64x40.*multiples of 16"):
        next(iter(vace_windows(tmp_path / "out")))


@pytest.mark.parametrize("optimize", [False, True])
def test_channels_are_composited_at_load_time(tmp_path, optimize):
    bundle = write_bundle(tmp_path / "in/window_0", 5)
    (bundle / "control.mp4").rename(bundle / "control_pose.mp4")
    pose, depth, parts = COLOURS[ids(5)], ids(5, 1) * 60 + 1, ids(5, 2).astype(np.uint16) * 300
    write_frames(bundle / "control_depth", depth)
    np.save(bundle / "control_parts.npy", parts)
    convert("vace", tmp_path / "in", tmp_path / "out", optimize=optimize, workers=1)

    def control(*names, **options):
        windows = vace_windows(tmp_path / "out", controls=[f"control_{name}" for name in names], **options)
        return pixels(windows.as_map()[0]["vace_video"])

    grey = depth[..., None].repeat(3, -1)
    assert np.array_equal(control("depth"), grey)
    assert np.array_equal(control("depth", "pose"), np.where(pose.any(-1, keepdims=True), pose, grey))
    assert np.array_equal(control("depth", "pose", composite="max"), np.maximum(pose, grey))
    assert np.array_equal(control("depth", composite="channels"), grey * [1, 0, 0])
    palette = np.random.default_rng(0).integers(0, 256, (901, 3))
    assert np.array_equal(control("parts", palettes={"control_parts": palette}), palette[parts])
    with pytest.raises(UsageError, match=r"control_parts.*palette"):
        control("parts")


@pytest.mark.parametrize(
    "option, changed",
    [
        ("erode", {"vace_video_mask"}),
        ("dilate", {"vace_video_mask"}),
        ("jitter", {"vace_video", "vace_video_mask"}),
        ("dropout", {"vace_video", "vace_video_mask"}),
        ("noise", {"vace_video"}),
    ],
)
def test_each_augmentation_changes_only_its_own_fields(dataset, option, changed):
    plain = vace_windows(dataset, mask=True, shuffle=False)
    pairs = list(zip(plain, vace_windows(dataset, mask=True, shuffle=False, **{option: True}), strict=True))
    assert {name for name in IMAGES for first, second in pairs if first[name] != second[name]} == changed


def test_augmentation_is_seeded_and_off_for_evaluation(dataset, optimized):
    def epoch(windows):
        return {item["_window_name"]: (item["vace_video"], item["vace_video_mask"]) for item in windows}

    windows = vace_windows(dataset, **ALL_ON)
    first, second = epoch(windows), epoch(windows)
    assert all(first[name] != second[name] for name in first)
    assert epoch(sf.Loader(vace_windows(dataset, **ALL_ON), threads=3)) == first
    assert epoch(vace_windows(optimized, **ALL_ON)) == first
    assert epoch(vace_windows(dataset, seed=1, **ALL_ON)) != first
    assert epoch(vace_windows(dataset, train=False, **ALL_ON)) == epoch(vace_windows(dataset, mask=True))


def test_a_dropped_control_frame_is_wholly_generated(dataset):
    item = vace_windows(dataset, mask=True, dropout=0.5).as_map()[2]
    blank = ~pixels(item["vace_video"]).any((1, 2, 3))
    assert 0 < blank.sum() < 21
    assert np.array_equal(blank, pixels(item["vace_video_mask"]).all((1, 2, 3)))


def test_as_map_ends_and_its_items_pickle(dataset):
    view = vace_windows(dataset).as_map()
    items = list(view)
    assert len(items) == len(view) == 3 and view.load_from_cache is False
    assert pickle.loads(pickle.dumps(items[0]))["video"] == items[0]["video"]


def test_real_diffsynth_files(corpus, tmp_path):
    folder = corpus / "annotations/diffsynth-roll"
    convert("vace", folder / "metadata.csv", tmp_path, workers=1)
    (item,) = vace_windows(tmp_path, max_frames=5)
    assert item["prompt"] == "A woman is smiling and looking at the laptop on the table."
    assert np.array_equal(pixels(item["video"]), read_video(folder / "video1.mp4")[:5])
    assert "vace_video" not in item


def test_real_vace_files(corpus, tmp_path):
    rows = (
        "video,vace_video,vace_reference_image,prompt\nvideos/test2.mp4,videos/test2.mp4,images/test.jpg,x\n"
    )
    (tmp_path / "rows.csv").write_text(rows)
    convert("vace", tmp_path / "rows.csv", tmp_path / "out", root=corpus / "videos/vace", workers=1)
    (item,) = vace_windows(tmp_path / "out", height=240, width=416, max_frames=1)
    frame = Image.fromarray(read_video(corpus / "videos/vace/videos/test2.mp4")[0])
    expected = frame.resize((416, 624), Image.BILINEAR).crop((0, 192, 416, 432))
    assert psnr(item["video"][0], expected) > 35 and item["vace_video"] == item["video"]
    reference = wan_letterbox(corpus / "videos/vace/images/test.jpg", 240, 416)
    assert np.abs(pixels(item["vace_reference_image"])[0] - reference).max() <= 1.5


def test_docs(tmp_path):
    write_bundles(tmp_path / "data", [9] * 7)
    names = run_examples("docs/vace.md", tmp_path)
    assert names["item"]["vace_video_mask"][0].size == (832, 480)
