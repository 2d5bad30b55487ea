"""The folder readers, users' readers, and what a conversion promises about its result."""

import json
import os
import subprocess
from functools import partial

import numpy as np
import pytest
import webdataset

from shardflow.convert import Deferred, Encoded, Sample, convert
from shardflow.errors import BadDataError, StorageError, UsageError
from shardflow.shards import writer
from tests.sources import files_of, info_of, items_of, numbered_images, photo, picture_bytes, write_files
from tests.videos import make_video, sequential_frames


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def test_class_folders_give_labels_by_sorted_name(source, dest):
    write_files(source, ["dog/a.jpg", "cat/deeper/b.JPG", "cat/.hidden.jpg", "__MACOSX/c.jpg", "notes/x.md"])
    convert("images", source, dest)
    labels = {key: (item["label"], item["class_name"]) for key, item in items_of(dest).items()}
    assert labels == {"cat/deeper/b": (0, "cat"), "dog/a": (1, "dog")}
    assert info_of(dest)["classes"] == ["cat", "dog"]


def test_flat_videos_have_no_label_and_decode_exactly(source, dest):
    data = make_video(10)
    convert("videos", write_files(source, {"clip.MP4": data}), dest)
    item = items_of(dest)["clip"]
    assert "label" not in item
    assert np.array_equal(item["video"], sequential_frames(data))


def test_awkward_names_stay_distinct_for_us_webdataset_and_tar(source, dest, tmp_path):
    stems = ["clip.v1", "clip.v2", "__x__/b", "é" * 100, "100%", os.fsdecode(b"\xff")]
    names = ["a.jpg", "a.png", "a.jpg.png", *(f"{stem}.jpg" for stem in stems)]
    before = files_of(write_files(source, names))
    convert("images", source, dest)
    assert set(items_of(dest)) == {"a.jpg", "a.png", "a.jpg.png", *stems}

    stock = webdataset.WebDataset(str(dest / "shard-000000.tar"), shardshuffle=False)
    assert sorted(each.get("image.jpg") or each["image.png"] for each in stock) == sorted(before.values())
    (out := tmp_path / "out").mkdir()
    subprocess.run(["tar", "xf", dest / "shard-000000.tar", "-C", out], check=True)
    assert set(files_of(out).values()) > set(before.values())
    assert files_of(source) == before


def test_sidecars_give_a_caption_and_metadata(source, dest):
    write_files(source, ["a.jpg", "b.jpg"])
    write_files(source, {"a.txt": "\ufeffa [b]café\n".encode(), "a.json": b'{"score": 0.5}'})
    convert("images", source, dest)
    items = items_of(dest)
    assert (items["a"]["caption"], items["a"]["score"]) == ("a [b]café", 0.5)
    assert "caption" not in items["b"]


def test_frames_are_in_natural_order_with_their_rate_and_gaps_reported(source, dest):
    frames = {f"run/v/{n}.png": picture_bytes(photo(n), "PNG") for n in (1, 2, 10)}
    write_files(source, frames | {"run/v/Thumbs.db": b"junk"})
    write_files(source, ["walk/w/0.jpg", "walk/w/5.jpg", "walk/w/10.jpg"])
    report = convert("frames", source, dest, fps="30000/1001")
    item = items_of(dest)["run/v"]
    assert np.array_equal(item["video"].permute(0, 2, 3, 1), [photo(1), photo(2), photo(10)])
    assert (item["class_name"], item["fps"]) == ("run", 30000 / 1001)
    assert report.warnings == [f"{source}/run/v has a gap in its frame numbers, between 2.png and 10.png."]


@pytest.mark.parametrize("other", ["flow_x_{}.jpg", "img_{}.png"])
def test_two_sequences_in_one_folder_are_not_joined_into_one_video(source, dest, other):
    write_files(source, [f"v/{name.format(n)}" for name in ("img_{}.jpg", other) for n in (1, 2, 3)])
    with pytest.raises(BadDataError, match=r"one frame of two sequences.*--set frames="):
        convert("frames", source, dest)
    convert("frames", source, dest, settings={"frames": "img_*.jpg"})
    assert len(items_of(dest)["v"]["video"]) == 3


def test_links_are_followed_but_not_in_loops_nor_into_the_destination(source, tmp_path):
    write_files(source, ["a/1.jpg", "out/preview.jpg"])
    (source / "b").symlink_to(write_files(tmp_path / "elsewhere", ["2.jpg"]))
    (source / "a/loop").symlink_to(source)
    convert("images", source, source / "out")
    assert list(items_of(source / "out")) == ["a/1", "b/2"]


def test_the_bytes_depend_on_neither_workers_nor_the_sources_place(tmp_path):
    for name, workers in [("one", 1), ("three", 3)]:
        source = numbered_images(tmp_path / f"{name}-source", 30)
        report = convert("images", source, tmp_path / name, workers=workers, shard_size="16KB", shuffle=True)
    assert report.shards > 3
    assert files_of(tmp_path / "one") == files_of(tmp_path / "three")
    keys = list(items_of(tmp_path / "one"))
    assert len(keys) == 30 and keys != sorted(keys)


def test_a_sample_too_long_to_hold_is_stored_alike(source, tmp_path, monkeypatch):
    write_files(source, [f"v/{number}.jpg" for number in range(5)])
    convert("frames", source, tmp_path / "held")
    monkeypatch.setattr(writer, "_HELD_BYTES", 1000)
    monkeypatch.setattr(writer, "_MAP_FROM_BYTES", 1)
    convert("frames", source, tmp_path / "reread")
    assert files_of(tmp_path / "held") == files_of(tmp_path / "reread")


def test_a_bad_file_stops_the_run_and_skip_bad_lists_it(source, dest):
    write_files(source, ["a.jpg", "c.jpg"])
    write_files(source, {"b.jpg": picture_bytes(photo())[:-40], "d.jpg": b""})
    with pytest.raises(BadDataError, match=rf"{source}/b\.jpg.*--skip-bad"):
        convert("images", source, dest)
    with pytest.raises(UsageError, match="unfinished"):
        items_of(dest)
    (source / "e.jpg").symlink_to("nowhere")
    os.mkfifo(source / "f.jpg")
    convert("images", source, dest, skip_bad=True)
    assert list(items_of(dest)) == ["a", "c"]
    skipped = [json.loads(line) for line in (dest / "skipped.jsonl").read_text().splitlines()]
    assert sorted(each["name"] for each in skipped) == ["b", "d", "e", "f"]
    assert all(f"{each['name']}.jpg: " in each["reason"] for each in skipped)


def test_a_file_that_a_worker_cannot_see_is_not_skipped_as_bad(source, dest):
    def unmount(phase, done, total):
        if phase == "Writing":
            (source / "b.jpg").unlink(missing_ok=True)

    with pytest.raises(StorageError, match=r"b\.jpg is gone"):
        convert("images", write_files(source, ["a.jpg", "b.jpg"]), dest, skip_bad=True, progress=unmount)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("videos", {}, "has no samples"),
        ("pictures", {}, "is not a format; use videos, frames, images"),
        ("no_such_module:read", {}, "cannot import"),
        ("images", {"settings": {"colour": "red"}}, "'colour' is not a setting"),
        ("frames", {"fps": "1/0"}, "not a frame rate"),
        ("images", {"short_side": 0}, "--short-side 0"),
        ("images", {"workers": 0}, "0 workers"),
        ("images", {"append": True, "overwrite": True}, "only one"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_written(source, dest, format, options, message):
    with pytest.raises(UsageError, match=message):
        convert(format, write_files(source, ["a.jpg"]), dest, **options)
    assert not dest.exists()


def square(number):
    if number == 3:
        raise BadDataError("three is bad")
    return Sample("", {"square": Encoded("cls", b"%d" % number**2)}, {"made": "late"})


def test_a_users_reader_can_defer_drop_and_describe(source, dest):
    def read(source, options):
        options.info["origin"] = "sums"
        options.drop("9", "too large")
        for number in range(int(options.settings.get("count", 0))):
            yield Deferred(str(number), partial(square, number), [], {}, size=10, metadata={"n": number})

    source.mkdir()
    report = convert(read, source, dest, settings={"count": "5"}, skip_bad=True)
    values = [(item["n"], item["square"], item["made"]) for item in items_of(dest).values()]
    assert values == [(n, n * n, "late") for n in (0, 1, 2, 4)]
    assert report.skipped == [("9", "too large", False), ("3", "three is bad", True)]
    assert info_of(dest)["origin"] == "sums"


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([Sample("a", {}), Sample("b", {}), Sample("a", {})], "two samples have the key 'a'"),
        ([Sample("a", {}, kinds={"x": "depth"}), Sample("b", {}, kinds={"x": "boxes"})], "one kind"),
        ([Sample("a", {"x": "a.jpg"})], "holds a str"),
        ([Sample("a", {"x": 3})], "holds a int"),
        ([{"__key__": "a"}], "gave a dict"),
    ],
)
def test_a_readers_mistakes_are_explained(tmp_path, dest, samples, message):
    with pytest.raises(UsageError, match=message):
        convert(lambda source, options: samples, tmp_path, dest)


def test_only_overwrite_replaces_a_dataset_and_it_spares_other_files(source, dest, tmp_path):
    convert("images", numbered_images(source, 6), dest, shard_size="4KB", workers=1)
    before = files_of(write_files(dest, {"README.md": b"mine", "index/mine.txt": b"too", "my.tar": b"!"}))
    other = write_files(tmp_path / "other", ["x.jpg"])
    with pytest.raises(UsageError, match="already holds a dataset"):
        convert("images", other, dest)
    with pytest.raises(UsageError, match="has no samples"):
        convert("videos", other, dest, overwrite=True)
    with pytest.raises(UsageError, match="lies in the destination"):
        convert(lambda *_: [Sample("a", {"x": dest / "shard-000000.tar"})], other, dest, overwrite=True)
    assert files_of(dest) == before

    convert("images", other, dest, overwrite=True)
    convert("images", other, tmp_path / "fresh")
    mine = {name: before[name] for name in ("README.md", "index/mine.txt", "my.tar")}
    assert files_of(dest) == files_of(tmp_path / "fresh") | mine


def test_shards_that_lost_their_manifest_are_not_overwritten(source, dest):
    convert("images", numbered_images(source, 2), dest)
    (dest / "shardflow.json").unlink()
    with pytest.raises(UsageError, match="without a manifest"):
        convert("images", source, dest)


def test_every_real_picture_converts_and_loads(corpus, dest):
    report = convert("images", corpus / "images", dest, workers=1, short_side=32)
    items = items_of(dest)
    assert len(items) == report.samples > 200
    assert all(item["image"].shape[0] == 3 and min(item["image"].shape[1:]) <= 32 for item in items.values())
