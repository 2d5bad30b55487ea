"""`convert vace`: bundles, tables, gates and bad sources."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shardflow.codecs.video import encode
from shardflow.convert import convert
from shardflow.errors import BadDataError, UsageError
from shardflow.recipes.vace import vace_windows
from tests.vace_sources import COLOURS, ids, lossless, pixels, read_video, write_bundle, write_frames
from tests.videos import moving_frames


def converted(source, dest, settings=None, *, mask=False, **options):
    convert("vace", source, dest, settings=settings, workers=1, **options)
    return list(vace_windows(dest, train=False, mask=mask))


def paletted(frame):
    image = Image.fromarray(frame)
    image.putpalette(COLOURS.tobytes())
    return image


def test_source_bytes_are_stored_unchanged(tmp_path):
    bundle = write_bundle(tmp_path / "in/window_0")
    convert("vace", tmp_path / "in", tmp_path / "out", workers=1)
    with tarfile.open(next((tmp_path / "out").glob("*.tar"))) as tar:
        stored = {tar.extractfile(member).read() for member in tar}
    assert {path.read_bytes() for path in bundle.iterdir() if path.suffix in (".mp4", ".png")} <= stored


@pytest.mark.parametrize("optimize", [False, True])
def test_a_remapped_layout(tmp_path, optimize):
    bundle, target, regions = tmp_path / "in/scene/clip7", moving_frames(13), ids(13)
    write_frames(bundle / "rgb/left", target)
    (bundle / "rgb/left/Thumbs.db").touch()
    np.savez_compressed(bundle / "maps.npz", ids=COLOURS[regions], fg=regions == 1)
    (bundle / "info.json").write_text('\ufeff{"caption": "from the metadata", "take": 2}', "utf-8")
    settings = {"bundles": "clip*", "target": "rgb/left", "control": "maps.npz:ids", "mask": "maps.npz:fg"}
    settings["metadata"] = "info.json"
    (item,) = converted(tmp_path / "in", tmp_path / "out", settings, mask=True, optimize=optimize)
    assert (item["_window_name"], item["prompt"], item["take"]) == ("scene/clip7", "from the metadata", 2)
    assert np.abs(pixels(item["video"]).astype(int) - target).mean() <= (3 if optimize else 0)
    assert np.array_equal(pixels(item["vace_video"]), COLOURS[regions])
    assert np.array_equal(pixels(item["vace_video_mask"])[..., 0], (regions == 1) * 255)
    assert "vace_reference_image" not in item


MASKS = {
    "zero and one": lambda folder, mask: np.save(folder / "fg_mask.npy", mask.astype(np.uint8)),
    "levels": lambda folder, mask: np.save(folder / "fg_mask.npy", mask * np.uint8(255)),
    "floats": lambda folder, mask: np.save(folder / "fg_mask.npy", mask * 0.8 + 0.1),
    "ids": lambda folder, mask: write_frames(folder / "fg_mask", ids(9) * mask),
    "one bit": lambda folder, mask: write_frames(folder / "fg_mask", mask),
    "palette": lambda folder, mask: write_frames(folder / "fg_mask", map(paletted, ids(9) * mask)),
    "grey video": lambda folder, mask: (folder / "fg_mask.mkv").write_bytes(
        encode(mask.astype(np.uint8), fps=25, codec="ffv1", container="mkv", pix_fmt="gray")
    ),
}


@pytest.mark.parametrize("form", MASKS)
def test_every_form_of_mask_gives_0_and_255(tmp_path, form):
    bundle, mask = write_bundle(tmp_path / "window_0"), ids(9) > 1
    (bundle / "fg_mask.mp4").unlink()
    MASKS[form](bundle, mask)
    (item,) = converted(bundle, tmp_path / "out", mask=True)
    assert np.array_equal(pixels(item["vace_video_mask"]), (mask * 255)[..., None].repeat(3, -1))


@pytest.mark.parametrize("form", ["palette", "gif", "lossy"])
def test_control_keeps_its_colours_under_optimize(tmp_path, form):
    bundle, expected = write_bundle(tmp_path / "window_0"), COLOURS[ids(9)]
    (bundle / "control.mp4").unlink()
    first, *rest = map(paletted, ids(9))
    if form == "palette":
        write_frames(bundle / "control", [first, *rest])
    elif form == "gif":
        first.save(bundle / "control.gif", save_all=True, append_images=rest)
    else:
        (bundle / "control.mp4").write_bytes(encode(expected, fps=25))
        expected = read_video(bundle / "control.mp4")
    (item,) = converted(bundle, tmp_path / "out", optimize=True)
    assert np.array_equal(pixels(item["vace_video"]), expected)


def test_gates_report_what_they_drop_and_why(tmp_path):
    rows = [(0.9, 1, "ok"), (0.2, 9, "ok"), (0.8, "2", "OK"), (None, 1, "ok"), (float("nan"), 1, "failed")]
    for number, (iou, blur, status) in enumerate(rows):
        write_bundle(tmp_path / f"in/window_{number}", 1, quality={"iou": iou}, blur=blur, status=status)
    (tmp_path / "in/window_1/control.mp4").unlink()  # a dropped bundle need not be whole
    gates = {"min.quality.iou": "0.8", "max.blur": "3", "equal.status": "ok"}
    report = convert("vace", tmp_path / "in", tmp_path / "out", settings=gates, workers=1)
    assert report.skipped == [
        ("window_1", "quality.iou is 0.2, below 0.8; blur is 9, above 3", False),
        ("window_3", "its metadata has no quality.iou", False),
        ("window_4", "quality.iou is nan, not a number; status is failed, not ok", False),
    ]
    assert "below 0.8" in Path(report.skipped_list).read_text()
    assert sorted(item["_window_name"] for item in vace_windows(tmp_path / "out")) == ["window_0", "window_2"]


FAULTS = {
    "control has 8 frames of 64x48, but video has 9 frames of 64x48": (
        lambda bundle: (bundle / "control.mp4").write_bytes(lossless(COLOURS[ids(8)]))
    ),
    "mask has 9 frames of 63x48, but video has 9 frames of 64x48": (
        lambda bundle: (bundle / "fg_mask.mp4").write_bytes(lossless(COLOURS[ids(9)][:, :, 1:].copy()))
    ),
    "no control at control or control_": lambda bundle: (bundle / "control.mp4").unlink(),
    "no caption at caption.txt": lambda bundle: (bundle / "caption.txt").unlink(),
    "target in two forms": lambda bundle: (bundle / "target.mkv").touch(),
    "meta.json is not valid JSON": lambda bundle: (bundle / "meta.json").write_text("{"),
    "cannot read .*target.mp4": lambda bundle: (bundle / "target.mp4").write_bytes(b"not a video"),
    "channels are control, control_pose, but those of the others are control": (
        lambda bundle: (bundle / "control_pose.mp4").write_bytes((bundle / "control.mp4").read_bytes())
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_bundle_is_named(tmp_path, message):
    bundles = [write_bundle(tmp_path / f"in/window_{number}") for number in range(3)]
    FAULTS[message](bundles[1])
    with pytest.raises(BadDataError, match=f"window_1: .*{message}"):
        convert("vace", tmp_path / "in", tmp_path / "strict", workers=1)
    items = converted(tmp_path / "in", tmp_path / "out", skip_bad=True)
    assert [item["_window_name"] for item in items] == ["window_0", "window_2"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"bundles": "clip_*"}, "no folder named clip_"),
        ({"min.score": "high"}, "needs a number"),
        ({"min.scor": "0"}, "its metadata has no scor"),
        ({"traget": "rgb"}, "not a setting"),
        ({"target": "/rgb/../.."}, "within the bundle"),
    ],
)
def test_mistaken_settings(tmp_path, settings, message):
    write_bundle(tmp_path / "in/window_0", 1, score=1)
    with pytest.raises(UsageError, match=message):
        convert("vace", tmp_path / "in", tmp_path / "out", settings=settings, workers=1)


ROW = {
    "video": "a b/target.mp4",
    "vace_video": "a b/control.mp4",
    "vace_reference_image": "a b/ref_plate.png",
}
ROWS = [ROW | {"prompt": "an arm, lifting", "score": 1}, ROW | {"prompt": "007", "score": 2}]
PATHS = ",".join(ROW.values())
TABLES = {
    "plain.csv": f'{",".join(ROWS[0])}\n{PATHS},"an arm, lifting",1\n{PATHS},007,2\n',
    "excel.csv": "\ufeffVideo;vace_video;vace_reference_image;Prompt;score\r\n\r\n"
    + "".join(f"{';'.join(map(str, row.values()))}\r\n".replace("/", "\\") for row in ROWS),
    "list.json": json.dumps(ROWS, indent=1),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", TABLES)
def test_diffsynth_tables(tmp_path, name):
    bundle = write_bundle(tmp_path / "a b")
    (tmp_path / name).write_bytes(TABLES[name].encode())
    items = converted(tmp_path / name, tmp_path / "out")
    assert [(item["_window_name"], item["prompt"], item["score"]) for item in items] == [
        ("a b/target", "an arm, lifting", 1),
        ("a b/target#2", "007", 2),
    ]
    assert np.array_equal(pixels(items[1]["video"]), read_video(bundle / "target.mp4"))
    assert np.array_equal(pixels(items[1]["vace_video"]), COLOURS[ids(9)])
    assert items[1]["vace_reference_image"][0].size == (64, 48)


def test_table_columns_can_be_remapped_and_gated(tmp_path):
    write_bundle(tmp_path / "media/a")
    table = tmp_path / "rows.csv"
    table.write_text("clip,fg,text,Score\na/target.mp4,a/fg_mask.mp4,kept,0.9\ngone.mp4,,dropped,0.1\n")
    with pytest.raises(UsageError, match="no column 'video', but clip, fg"):
        convert("vace", table, tmp_path / "strict")
    settings = {"target": "clip", "mask": "fg", "caption": "text", "min.score": "0.5"}
    (item,) = converted(table, tmp_path / "out", settings, mask=True, root=tmp_path / "media")
    assert item["prompt"] == "kept" and len(item["vace_video_mask"]) == 9


def test_a_still_is_one_frame_and_a_video_as_reference_gives_its_first(tmp_path):
    bundle = write_bundle(tmp_path / "a")
    Image.fromarray(still := moving_frames(1, seed=5)[0]).save(tmp_path / "still.png")
    (tmp_path / "rows.csv").write_text("video,vace_reference_image,prompt\nstill.png,a/target.mp4,\n")
    (item,) = converted(tmp_path / "rows.csv", tmp_path / "out")
    assert np.array_equal(pixels(item["video"]), still[None]) and item["prompt"] == ""
    assert np.array_equal(pixels(item["vace_reference_image"]), read_video(bundle / "target.mp4")[:1])


def test_captions_can_come_from_a_joined_table(tmp_path):
    (write_bundle(tmp_path / "in/window_0") / "caption.txt").unlink()
    (tmp_path / "captions.csv").write_text("key,prompt\nwindow_0,joined\n")
    (item,) = converted(tmp_path / "in", tmp_path / "out", metadata=tmp_path / "captions.csv")
    assert item["prompt"] == "joined"
