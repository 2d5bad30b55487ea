"""`shardflow index`, `shardflow verify` and `shardflow convert tar`."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import shardflow as sf
from shardflow.convert import Sample, convert
from shardflow.convert.indexing import index
from shardflow.convert.verifying import verify
from shardflow.shards import tar_reader
from shardflow.storage import Storage
from tests.datasets import frame_folders, images, npy, picture, plain, videos
from tests.sources import files_of
from tests.tars import items, photo_tars, photos, tar_bytes, write_tar
from tests.videos import moving_frames


def assorted(source, options):
    options.labels(["cat", "dog"])
    yield from (*images(4), *videos([9]), *frame_folders([3]))
    views = {"AB": npy(np.eye(3)), "ab": npy(np.ones((3, 3)))}
    yield Sample("__x__/é.v1", {"K": views}, {"nested": {"a": 1.5}}, {"K": "intrinsics/view"})


@pytest.fixture
def dataset(tmp_path):
    convert(assorted, tmp_path, tmp_path / "ours", shard_size="12KB", workers=1)
    return tmp_path / "ours"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_lost_index_comes_back_byte_for_byte_and_states_still_load(dataset):
    def loader():
        return sf.Loader(sf.Pipeline(sf.Shards(dataset), shuffle=True))

    before, first = files_of(dataset), loader()
    batches = iter(first)
    next(batches), next(batches)
    state, rest = first.state_dict(), plain(list(batches))
    shutil.rmtree(dataset / "index")
    (dataset / "shardflow.json").write_text("{")
    assert index(dataset, workers=1).shards > 1
    assert files_of(dataset) == before
    (second := loader()).load_state_dict(state)
    assert plain(list(second)) == rest


@pytest.mark.parametrize("pattern", ["*0.tar.idx", "*.parquet"])
def test_a_damaged_index_is_found_and_mended(dataset, pattern):
    before, file = files_of(dataset), next((dataset / "index").glob(pattern))
    flip(file, 40)
    (problem,) = verify(dataset, workers=1).problems
    assert problem.url == str(file)
    report = index(dataset, workers=1)
    assert report.kept_shards >= report.shards - 1
    assert files_of(dataset) == before


def test_indexing_does_not_make_damage_look_right_or_shrink_a_dataset(dataset, tmp_path):
    manifest = (dataset / "shardflow.json").read_bytes()
    with pytest.raises(sf.UsageError, match="also covers"):
        index(dataset / "shard-000000.tar")
    with pytest.raises(sf.UsageError, match="another dataset"):
        index(photo_tars(tmp_path / "other", [1]), dataset)
    shutil.rmtree(dataset / "index")
    flip(dataset / "shard-000000.tar", inside_first_picture(dataset / "shard-000000.tar"))
    with pytest.raises(sf.BadDataError, match=r"shard-000000\.tar is not as it was converted"):
        index(dataset, workers=1)
    assert (dataset / "shardflow.json").read_bytes() == manifest


def inside_first_picture(tar):
    with tarfile.open(tar) as archive:
        return archive.getmembers()[2].offset_data + 60


def test_an_interrupted_run_keeps_its_work_and_new_tars_are_added(tmp_path):
    tars = photo_tars(tmp_path, [2, 2, 2])
    Path(tars[2]).write_bytes(tar_bytes(photos([4]))[:1024])
    with pytest.raises(sf.BadDataError, match=r"002\.tar"):
        index(tmp_path, workers=1)
    write_tar(Path(tars[2]), photos([4, 5]))
    assert index(tmp_path, workers=1).kept_shards == 2
    write_tar(tmp_path / "003.tar", photos([6]))
    assert (index(tmp_path, workers=1).kept_shards, len(sf.Shards(tmp_path))) == (3, 7)


def test_remote_tars_are_indexed_elsewhere(s3, http, tmp_path):
    tars, options = photo_tars(http.root / "train", [3, 2]), {"storage_options": s3.options}
    for tar in map(Path, tars):
        Storage(s3.options).write(f"{s3.url}/data/train/{tar.name}", tar.read_bytes())
    expected, folder, out = items(sf.Shards(tars)), f"{s3.url}/data/train", f"{s3.url}/index"
    assert items(sf.Stream(folder, **options)) == expected
    with pytest.raises(sf.UsageError, match=r"shardflow index .*--out.*Stream"):
        sf.Shards(folder, **options)
    assert index(f"{folder}/*.tar", out, workers=1, **options).samples == 5
    assert index(folder, out, workers=1, **options).kept_shards == 2
    assert items(sf.Shards(folder, index=out, **options)) == expected
    assert items(sf.Shards(f"{folder}/001.tar", index=out, **options)) == expected[3:]
    assert not verify(folder, out, decode=True, workers=1, **options).problems
    index(pattern := f"{http.url}/train/{{000..001}}.tar", tmp_path, workers=1)
    assert items(sf.Shards(pattern, index=tmp_path)) == expected


def test_an_index_of_several_folders_serves_each(tmp_path):
    photo_tars(tmp_path / "data/train", [3]), photo_tars(tmp_path / "data/val", [2])
    index(f"{tmp_path}/data/*/*.tar", tmp_path / "out", workers=1)
    for url in (f"{tmp_path}/data/val/*.tar", tmp_path / "data/val"):
        assert len(items(sf.Shards(url, index=tmp_path / "out"))) == 2


def test_verify_lists_every_kind_of_damage(tmp_path):
    tars = [*map(Path, photo_tars(tmp_path, [2] * 6))]
    write_tar(tars[5], [("x.json", b"{"), ("y.jpg", b"no")])
    index(tmp_path, workers=1)
    assert not verify(tmp_path, workers=1).problems
    tars[0].write_bytes(tars[0].read_bytes().replace(b"photo", b"fhoto"))
    tars[1].write_bytes(tars[1].read_bytes()[:1024])
    tars[2].unlink()
    flip(tars[3], 1030)
    write_tar(tars[4], photos([8, 9, 10]))
    expected = ["000.tar, sample '0000', member txt: its checksum", "000.tar, sample '0001'"]
    expected += ["001.tar: it is cut short", "002.tar: it is missing", "003.tar: the header at byte 1024"]
    expected += ["004.tar: its samples are not", "005.tar, sample 'x'", "005.tar, sample 'y'"]
    problems = verify(tmp_path, decode=True, workers=1).problems
    assert all(text in str(problem) for text, problem in zip(expected, problems, strict=True))


def test_the_commands_run_in_parallel_without_torch(dataset):
    def run(*arguments):
        script = "import sys; sys.modules['torch'] = None; from shardflow.cli import main; main()"
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    shutil.rmtree(dataset / "index")
    assert "Indexed 7 samples" in run("index", dataset, "--workers", "2").stdout
    assert "are intact, and decode" in run("verify", dataset, "--decode").stdout
    flip(dataset / "shard-000000.tar", inside_first_picture(dataset / "shard-000000.tar"))
    result = run("verify", dataset)
    assert (result.returncode, "sample '00000'" in result.stdout) == (1, True)


@pytest.mark.parametrize("zipped", [False, True])
def test_convert_regroups_and_reshards(tmp_path, zipped):
    scattered = sorted(photos(range(6)), key=lambda member: member[0].split(".")[1])
    write_tar(tmp_path / "in/a.tar", scattered, zipped=zipped)
    write_tar(tmp_path / "in/b.tar", photos([0]), zipped=zipped)
    report = convert("tar", tmp_path / "in", tmp_path / "out", shard_size="8KB", workers=1)
    assert (report.shards > 2, len(report.warnings)) == (True, 1)
    stored, source = items(sf.Shards(tmp_path / "out")), dict(scattered)
    assert [item["__key__"] for item in stored] == [*(f"{n:04d}" for n in range(6)), "b/0000"]
    for n, item in enumerate(stored[:6]):
        fields = {"image": source[f"{n:04d}.jpg"], "caption": source[f"{n:04d}.txt"], "label": n % 3}
        assert item == {"__key__": f"{n:04d}", **fields, **json.loads(source[f"{n:04d}.json"])}
    assert not list((tmp_path / "out").glob(".*"))


def test_convert_names_fields_by_itself_or_as_told(tmp_path):
    frames = [picture(frame).data for frame in moving_frames(3, 8, 8)]
    members = [(f"k.{n}.png", frames[at]) for at, n in ((2, 10), (0, 1), (1, 2))]
    members += [("k.seg.png", frames[0]), ("k.a.b.npy", npy([1]).data), ("k.x.txt", b"1"), ("k.x.json", b"2")]
    tar = write_tar(tmp_path / "a.tar", members)
    convert("tar", tar, tmp_path / "auto", workers=1)
    (item,) = items(sf.Shards(tmp_path / "auto"))
    assert (item["video"], item["seg"], item["x_txt"], item["x_json"]) == (frames, frames[0], b"1", b"2")
    assert "a_b" in item
    convert("tar", tar, tmp_path / "told", settings={"mask": "seg.png", "mask.kind": "id_map"}, workers=1)
    assert sf.Shards(tmp_path / "told").dataset.manifest.fields == {"mask": "id_map"}
    with pytest.raises(sf.UsageError, match="no field 'typo'"):
        convert("tar", tar, tmp_path / "wrong", settings={"typo.kind": "id_map"})


def test_convert_reshards_our_own_datasets_unchanged(dataset, tmp_path):
    convert("tar", dataset, tmp_path / "out", workers=1)
    old, new = sf.Shards(dataset), sf.Shards(tmp_path / "out")
    assert (len(new.dataset.shards), new.classes) == (1, ["cat", "dog"])
    assert new.dataset.manifest.fields == old.dataset.manifest.fields
    assert plain(items(new, sf.Decode())) == plain(items(old, sf.Decode()))


def test_members_too_large_to_hold_are_read_alike(dataset, tmp_path, monkeypatch):
    expected = plain(items(sf.Shards(dataset), sf.Decode()))
    monkeypatch.setattr(tar_reader, "_IN_MEMORY_BYTES", 1)
    shutil.rmtree(dataset / "index")
    index(dataset, workers=1)
    assert not verify(dataset, decode=True, workers=1).problems
    convert("tar", dataset, tmp_path / "out", workers=1)
    for source in (sf.Shards(tmp_path / "out"), sf.Stream(dataset)):
        assert plain(items(source, sf.Decode())) == expected


def test_convert_stops_at_a_cut_tar_or_lists_it(tmp_path):
    cut = Path(photo_tars(tmp_path / "in", [2, 2])[1])
    cut.write_bytes(cut.read_bytes()[:1024])
    with pytest.raises(sf.BadDataError, match=r"001\.tar.*cut short"):
        convert("tar", cut.parent, tmp_path / "out")
    report = convert("tar", cut.parent, tmp_path / "out", skip_bad=True, workers=1)
    assert (report.samples, [each.name for each in report.skipped]) == (2, [str(cut)])
