import json

import numpy as np
import pytest
from PIL import Image

import shardflow as sf
from shardflow.convert import convert
from tests.datasets import psnr
from tests.examples import run_examples
from tests.videos import moving_frames

RECORDS = [
    {"image_path": "p/0.jpg", "task": "t", "prompt": "what?", "label": "cat", "split": "train", "id": "007"},
    {"image_path": "p/0.jpg", "task": "t", "prompt": "how many?", "label": 2, "split": "train"},
    {"image_path": "p/grey.png", "task": "u", "prompt": "é", "label": {"a": [1]}, "split": "validation"},
    {"frame_paths": ["p/2.jpg", "p/1.jpg", "p/2.jpg"], "task": "v", "prompt": "p", "label": "l"},
    {"frame_paths": ["p/1.jpg", "p/alpha.png"], "task": "v", "prompt": "q", "label": None, "split": "train"},
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "p").mkdir()
    for number, pixels in enumerate(moving_frames(3, 24, 32)):
        Image.fromarray(pixels).save(tmp_path / f"p/{number}.jpg")
    Image.fromarray(pixels[:10]).convert("L").save(tmp_path / "p/grey.png")
    Image.fromarray(pixels[:, :9]).convert("RGBA").save(tmp_path / "p/alpha.png")
    return tmp_path


def converted(folder, records=RECORDS, **options):
    (folder / "manifest.json").write_text(json.dumps(records))
    return convert("manifest", folder / "manifest.json", folder / "out", workers=1, **options)


@pytest.mark.parametrize("optimize", [False, True])
def test_items_equal_a_plain_reading(folder, optimize):
    report = converted(folder, optimize=optimize)
    items = list(sf.recipes.frame_manifest(folder / "out"))
    assert [item["__key__"] for item in items] == ["p/0", "p/0#2", "p/grey", "p/2-2", "p/1-alpha"]
    for item, record in zip(items, map(dict, RECORDS), strict=True):
        paths = record.pop("frame_paths", None) or [record.pop("image_path")]
        for frame, path in zip(item.pop("frames"), paths, strict=True):
            expected = Image.open(folder / path).convert("RGB")
            assert (frame.mode, frame.size) == ("RGB", expected.size)
            assert psnr(frame, expected) >= 38 if optimize else np.array_equal(frame, expected)
        assert {name: item[name] for name in item if not name.startswith("__")} == {"split": "train"} | record
    assert len(report.warnings) == 1 and "no split" in report.warnings[0]


def test_batches_are_lists_and_splits_are_apart(folder):
    report = converted(folder, settings={"split": "test"})
    (batch,) = sf.recipes.frame_manifest(folder / "out", split="train", batch_size=4)
    assert [len(frames) for frames in batch["frames"]] == [1, 1, 2]
    assert (batch["labels"], batch["tasks"]) == (["cat", 2, None], ["t", "t", "v"])
    assert (batch["prompts"], batch["id"]) == (["what?", "how many?", "q"], ["007", None, None])
    assert "more than one split, such as p/1.jpg" in report.warnings[1]
    with pytest.raises(sf.UsageError, match="no split 'val'; its splits are: test, train, validation"):
        sf.recipes.frame_manifest(folder / "out", split="val")


def test_fields_named_like_the_pictures_are_kept(folder):
    converted(folder, [RECORDS[0] | {"video": "v7", "labels": [1]}, RECORDS[3] | {"frame_indices": [9]}])
    (batch,) = sf.recipes.frame_manifest(folder / "out", batch_size=2, stages=[sf.Resize(8, 12)])
    assert (batch["source_video"], batch["source_frame_indices"]) == (["v7", None], [None, [9]])
    assert (batch["labels"], batch["source_labels"]) == (["cat", "l"], [[1], None])
    assert {frame.size for frames in batch["frames"] for frame in frames} == {(12, 8)}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"frame_paths": ["p/0.jpg", "p/gone.jpg"]}, "gone.jpg"),
        ({"frame_paths": ["p/0.jpg", "p/cut.jpg"]}, "cut.jpg"),
        ({"frame_paths": []}, "record 2 .* neither"),
        ({"frame_paths": "p/0.jpg"}, "not a JSON list"),
    ],
)
def test_a_bad_record_fails_or_is_left_out_whole(folder, record, message):
    (folder / "p/cut.jpg").write_bytes((folder / "p/0.jpg").read_bytes()[:-40])
    with pytest.raises(sf.BadDataError, match=message):
        converted(folder, [RECORDS[0], record])
    report = converted(folder, [RECORDS[0], record], skip_bad=True)
    assert (report.samples, len(report.skipped)) == (1, 1)


def test_an_empty_manifest(folder):
    with pytest.raises(sf.UsageError, match="no record"):
        converted(folder, [])


def test_paths_start_at_the_working_directory_or_the_root(folder, monkeypatch):
    (folder / "lists").mkdir()
    (folder / "lists/m.csv").write_text('Image Path,Frame Paths,Prompt\np\\0.jpg,,1\n,"[""p/1.jpg""]",2\n')
    convert("manifest", folder / "lists/m.csv", folder / "a", root=folder, workers=1)
    monkeypatch.chdir(folder)
    convert("manifest", "lists/m.csv", "b", workers=1)
    for dataset in "ab":
        assert [item["prompt"] for item in sf.recipes.frame_manifest(dataset)] == ["1", "2"]


def test_the_docs(folder):
    (folder / "manifest.json").write_text(json.dumps(RECORDS))
    assert run_examples("docs/frame-manifests.md", folder)["batch"]["prompts"]
