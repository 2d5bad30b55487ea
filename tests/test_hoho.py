import random

import numpy as np
import pytest
from PIL import Image

import shardflow as sf
from shardflow.convert import convert
from shardflow.convert.indexing import index
from shardflow.errors import BadDataError, UsageError
from shardflow.recipes import hoho_scenes
from shardflow.storage import Storage
from tests.examples import run_examples
from tests.scenes import (
    IDS,
    MAPS,
    POINT,
    cameras_of,
    comparable,
    named,
    plain_entry,
    publish,
    scene,
    write_tar,
    zipped,
)

MIXED_SIZES = [(24, 32), (64, 48), (48, 96), (24, 32)]


def converted(source, name="converted", **options):
    return convert("hoho", source, dest := source.parent / name, workers=1, **options), dest


@pytest.fixture(params=["published", "converted", "optimised"])
def stored(request, tmp_path):
    """Takes the scenes of each split, and gives their location in one of the three forms."""

    def store(**splits):
        source = publish(tmp_path / "published", **splits)
        if request.param == "published":
            return source
        return converted(source, optimize=request.param == "optimised")[1]

    return store


def test_entries_equal_a_plain_reading_split_by_split(stored):
    unlabelled = {name: data for name, data in scene(2).items() if not name.startswith("wf_")}
    splits = {"train": {"ab12": scene(0), "0012": scene(1, MIXED_SIZES)}, "validation": {"cd34": unlabelled}}
    url = stored(**splits)
    for split, scenes in splits.items():
        entries = list(hoho_scenes(url, split=split))
        assert comparable(entries) == comparable([plain_entry(*pair) for pair in scenes.items()])
    assert len(hoho_scenes(url)) == 3
    with pytest.raises(UsageError, match="no split 'val'; its splits are: train, validation"):
        hoho_scenes(url, split="val")


def test_a_missing_member_never_shifts_a_list(stored):
    members = scene(0)
    del members[f"K_{IDS[0]}.npy"], members[f"ade_{IDS[2]}.png"]
    url = stored(train={"a": members})
    (dropped,), (kept,) = hoho_scenes(url), hoho_scenes(url, incomplete="keep")
    assert comparable(dropped) == comparable(plain_entry("a", members, [IDS[1], IDS[3]]))
    assert comparable(kept) == comparable(plain_entry("a", members))
    (chosen,) = hoho_scenes(url, fields=["depth", "ade"])
    assert chosen["image_ids"] == [IDS[0], IDS[1], IDS[3]]
    assert comparable(chosen).keys() == {"order_id", "image_ids", "depth", "ade"}
    assert [entry["image_ids"] for entry in hoho_scenes(url, fields=["colmap"])] == [IDS]


def test_a_scene_without_a_complete_view_is_a_bad_sample(stored):
    flat = {name: data for name, data in scene(0).items() if not name.startswith("depth")}
    url = stored(train={"flat": flat, **{f"good{n}": scene(n) for n in range(3)}})
    with pytest.raises(BadDataError, match=r"'flat'.*none of its 4 views is complete.*lacks depth"):
        list(hoho_scenes(url))
    scenes = hoho_scenes(url, on_error="replace")
    assert all(entry["order_id"].startswith("good") for entry in scenes)
    assert [bad.key for bad in scenes.bad_samples] == ["flat"]


def test_drawn_views_stay_aligned_and_change_with_the_epoch(stored):
    scenes = hoho_scenes(stored(train={"a": (members := scene(0))}), views=2)
    entries = [entry for _ in range(6) for entry in scenes]
    assert len({tuple(entry["image_ids"]) for entry in entries}) > 1
    for entry in entries:
        assert len(entry["image_ids"]) == 2
        assert comparable(entry) == comparable(plain_entry("a", members, entry["image_ids"]))


def assert_resized(entry, members, sizes):
    original, cameras = plain_entry("a", members), cameras_of(entry["colmap"])
    for at, (view, old, (height, width)) in enumerate(zip(IDS, MIXED_SIZES, sizes, strict=True)):
        for name in MAPS:
            source = original[name][at]
            expected = source and source.resize((width, height), Image.Resampling.NEAREST)
            assert comparable(entry[name][at]) == comparable(expected)
        scale = np.diag([width / old[1], height / old[0], 1])
        assert entry["K"][at] == pytest.approx(scale @ original["K"][at])
        size, matrix, point = cameras[view]
        assert size == (height, width)
        assert matrix == pytest.approx(scale @ cameras_of(members["colmap.zip"])[view][1])
        assert point == pytest.approx((matrix @ POINT)[:2], abs=1e-3)


@pytest.mark.parametrize(
    "size, sizes", [(12, [(12, 16), (16, 12), (12, 24), (12, 16)]), ((8, 16), [(8, 16)] * 4)]
)
def test_resizing_takes_every_camera_along(stored, size, sizes):
    members = scene(0, MIXED_SIZES)
    del members[f"depth_{IDS[1]}.png"]
    (entry,) = hoho_scenes(stored(train={"a": members}), size=size, incomplete="keep")
    assert_resized(entry, members, sizes)


def test_extra_stages_move_maps_and_cameras(tmp_path):
    url = publish(tmp_path, train={"a": (members := scene(0))})
    (entry,) = hoho_scenes(url, stages=[sf.Augment(sf.HorizontalFlip(1))])
    assert np.array_equal(entry["depth"][0], np.fliplr(plain_entry("a", members)["depth"][0]))
    assert entry["K"][0][0].tolist() == cameras_of(entry["colmap"])[IDS[0]][1][0].tolist() == [-50, 0, 16]


def test_short_side_takes_every_camera_along(tmp_path):
    members = scene(0, MIXED_SIZES)
    del members[f"depth_{IDS[1]}.png"]
    _, url = converted(publish(tmp_path / "published", train={"a": members}), short_side=12)
    (entry,) = hoho_scenes(url, incomplete="keep")
    assert_resized(entry, members, [(12, 16), (16, 12), (12, 24), (12, 16)])


def test_a_model_that_cannot_be_scaled_is_refused(tmp_path):
    binary = zipped({"cameras.bin": "", "images.bin": ""})
    source = publish(tmp_path / "published", train={"a": scene(0) | {"colmap_binary.zip": binary}})
    with pytest.raises(BadDataError, match="COLMAP text model"):
        converted(source, short_side=12)
    assert converted(source, "without", short_side=12, settings={"unknown": "drop"})[0].samples == 1


def test_members_are_regrouped_wherever_they_lie(tmp_path):
    scenes = {"a": scene(0), "b": scene(1)}
    members = [(f"./{name}", data) for name, data in named(scenes)] + [("README", b"no dot")]
    random.Random(0).shuffle(members)
    expected = comparable([plain_entry(*pair) for pair in scenes.items()])

    def read(url):
        return comparable(sorted(hoho_scenes(url, split="train"), key=lambda entry: entry["order_id"]))

    assert read(write_tar(tmp_path / "one/train/0.tar", members)) == expected
    write_tar(tmp_path / "two/train/0.tar", members[:30])
    write_tar(tmp_path / "two/train/1.tar", members[30:])
    with pytest.raises(BadDataError, match="lies in several tars; `shardflow convert hoho` regroups"):
        read(tmp_path / "two")
    assert read(converted(tmp_path / "two")[1]) == expected


def test_duplicates_are_reported(tmp_path):
    members, name = named({"same": scene(0), "differs": scene(1)}), f"depth_{IDS[0]}.png"
    again = [(f"{order}.{name}", scene(0)[name]) for order in ("same", "differs")]
    source = write_tar(tmp_path / "published/0.tar", members + again).parent
    with pytest.raises(BadDataError, match="has a member twice"):
        hoho_scenes(source)
    with pytest.raises(BadDataError, match=rf"differs: {name} is in 0\.tar twice, with different contents"):
        converted(source)
    report, url = converted(source, skip_bad=True, settings={"split": "mine"})
    assert report.warnings == ["Scene same repeats 1 member exactly; each is stored once."]
    assert [skipped.name for skipped in report.skipped] == ["differs"]
    assert comparable(list(hoho_scenes(url, split="mine"))) == comparable([plain_entry("same", scene(0))])


def test_a_scene_in_two_splits_is_refused(tmp_path):
    with pytest.raises(BadDataError, match="a: it is in several splits: train, validation"):
        converted(publish(tmp_path / "published", train={"a": scene(0)}, validation={"a": scene(0)}))


def test_unknown_fields_are_reported_and_kept_from_the_consumer(tmp_path, caplog):
    extra = {"colmap_log.txt": b"done"} | {f"score_{view}.json": b"%d" % n for n, view in enumerate(IDS)}
    source = publish(tmp_path / "published", train={"a": scene(0) | extra})
    report, url = converted(source)
    assert sorted(report.warnings) == [
        f"The unknown field {name!r} of 1 scene is kept." for name in ("colmap_log_txt", "score_json_views")
    ]
    (item,) = sf.Pipeline(sf.Shards(url), sf.Decode(), sf.AssembleScene())
    assert (item["colmap_log_txt"], item["score_json_views"]) == ("done", [0, 1, 2, 3])
    for location in (source, url):
        caplog.clear()
        assert comparable(list(hoho_scenes(location))) == comparable([plain_entry("a", scene(0))])
        assert "unknown member 'colmap_log" in caplog.text


def test_a_cut_tar_stops_the_conversion(tmp_path):
    tar = write_tar(tmp_path / "published/0.tar", named({"a": scene(0)}))
    tar.write_bytes(tar.read_bytes()[:5000])
    with pytest.raises(BadDataError, match=r"0\.tar: it is cut short"):
        converted(tar.parent)


def test_a_converted_dataset_is_read_from_s3(tmp_path, s3):
    source = publish(tmp_path / "published", train={"a": scene(0)})
    convert("hoho", source, s3.url, optimize=True, workers=1, storage_options=s3.options)
    entries = list(hoho_scenes(s3.url, split="train", storage_options=s3.options))
    assert comparable(entries) == comparable([plain_entry("a", scene(0))])


def test_published_tars_are_read_from_s3_with_an_index_elsewhere(tmp_path, s3):
    splits = {"train": {"a": scene(0)}, "validation": {"b": scene(1)}}
    for tar in publish(tmp_path, **splits).rglob("*.tar"):
        Storage(s3.options).write(f"{s3.url}/{tar.relative_to(tmp_path)}", tar.read_bytes())
    index(f"{s3.url}/data/*/*.tar", tmp_path / "index", workers=1, storage_options=s3.options)
    entries = hoho_scenes(s3.url, split="validation", index=tmp_path / "index", storage_options=s3.options)
    assert comparable(list(entries)) == comparable([plain_entry("b", scene(1))])


def test_the_page_runs(tmp_path):
    scenes = {f"order{n}": scene(n) for n in range(3)}
    publish(tmp_path / "hoho", train=scenes, validation={"held": scene(3)})
    names = run_examples("docs/scenes.md", tmp_path)
    assert names["batch"]["depth"].shape == (2, 3, 1, 96, 128)
