"""Other people's tars, read through an index and as a stream."""

import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

import shardflow as sf
from shardflow.codecs.registry import CODECS
from shardflow.convert.indexing import index
from shardflow.shards import indexer, locate
from tests.datasets import images, npy, picture, plain, write_dataset
from tests.tars import items, photo_tars, photos, tar_bytes, write_tar
from tests.videos import make_video, moving_frames

both = pytest.mark.parametrize("source", [sf.Shards, sf.Stream])


@pytest.fixture
def scanned(monkeypatch):
    """The paths of the tars that this process has scanned."""
    paths, scan = [], indexer.scan
    monkeypatch.setattr(indexer, "scan", lambda *arguments: paths.append(arguments[2]) or scan(*arguments))
    return paths


@both
def test_members_make_whole_samples_whatever_lies_between(tmp_path, source):
    members = [
        ("./v1.0", (tarfile.DIRTYPE, "")),
        ("./v1.0/._a.left.png", b"fork"),
        ("./v1.0/a.left.png", b"1"),
        ("./v1.0/.DS_Store", b"junk"),
        ("./v1.0/b.txt", b"2"),
        ("__meta__/info.json", b"{}"),
        ("README", b"no sample"),
        ("v1.0/a.txt", b"3"),
    ]
    assert items(source(write_tar(tmp_path / "a.tar", members))) == [
        {"__key__": "v1.0/a", "left.png": b"1", "txt": b"3"},
        {"__key__": "v1.0/b", "txt": b"2"},
    ]


@both
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_long_foreign_and_repeated_keys_are_distinct_samples(tmp_path, source, format):
    keys = ["d" * 120 + "/" + "k" * 79, "写真/é", "same", "same"]
    for shard in "ab":
        write_tar(
            tmp_path / f"{shard}.tar",
            [(f"{k}.txt", f"{shard}{n}".encode()) for n, k in enumerate(keys)],
            format,
        )
    expected = [{"__key__": key, "txt": f"{shard}{n}"} for shard in "ab" for n, key in enumerate(keys)]
    assert items(source(tmp_path), sf.Decode()) == expected


@both
def test_the_usual_members_decode_and_others_stay_bytes(tmp_path, source, monkeypatch):
    monkeypatch.setitem(CODECS, "up", CODECS["txt"])
    sf.register_codec("up", bytes.upper)
    pixels, archive = moving_frames(1, 16, 24)[0], io.BytesIO()
    np.savez(archive, x=np.arange(2))
    members = {
        "jpg": picture(pixels, "jpg").data,
        "png": picture(pixels).data,
        "webp": picture(pixels, "webp", lossless=True).data,
        "png.gz": gzip.compress(picture(pixels).data),
        "mp4": make_video(5, 48, 64),
        "npy": npy([1.5]).data,
        "npz": archive.getvalue(),
    }
    values = {"txt": (b"hi", "hi"), "cls": (b"7\n", 7), "json": (b'{"a": [1]}', {"a": [1]})}
    values |= {"json.gz": (gzip.compress(b"[2]"), [2]), "xyz": (b"\0\1", b"\0\1"), "up": (b"a", b"A")}
    members |= {suffix: stored for suffix, (stored, _) in values.items()}
    (item,) = items(
        source(write_tar(tmp_path / "a.tar", [(f"k.{s}", d) for s, d in members.items()])), sf.Decode()
    )
    assert all(item[suffix] == value for suffix, (_, value) in values.items())
    assert all(np.array_equal(item[name].permute(1, 2, 0), pixels) for name in ("png", "webp", "png.gz"))
    assert (item["jpg"].shape, item["mp4"].shape) == ((3, 16, 24), (5, 3, 48, 64))
    assert (item["npy"].tolist(), item["npz"]["x"].tolist()) == ([1.5], [0, 1])


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both
def test_nothing_is_unpickled(tmp_path, source):
    payload, objects = pickle.dumps(trap := MakesAFolder(tmp_path / "ran")), io.BytesIO()
    np.save(objects, np.array([trap]))
    tar = write_tar(tmp_path / "a.tar", [(f"k.{suffix}", payload) for suffix in ("pkl", "pyd", "pth")])
    assert items(source(tar), sf.Decode()) == [
        {"__key__": "k", "pkl": payload, "pyd": payload, "pth": payload}
    ]
    with pytest.raises(sf.BadDataError, match="never unpickled"):
        items(source(write_tar(tmp_path / "b.tar", [("k.npy", objects.getvalue())])), sf.Decode())
    assert not (tmp_path / "ran").exists()


@both
@pytest.mark.parametrize("length", [600, 1024, 2048, 0])
def test_a_cut_inside_or_between_members_names_the_shard(tmp_path, source, length):
    (tmp_path / "cut.tar").write_bytes(tar_bytes([("a.txt", b"1" * 200), ("b.txt", b"2")])[:length])
    with pytest.raises(sf.BadDataError, match=r"cut\.tar.*cut short"):
        items(source(tmp_path / "cut.tar"), on_error="replace")


def test_links_are_followed_by_an_index_and_refused_by_a_stream(tmp_path):
    members = [
        ("d/a.txt", (tarfile.SYMTYPE, "../blob")),
        ("blob", b"1"),
        ("b.txt", (tarfile.LNKTYPE, "blob")),
    ]
    tar = write_tar(tmp_path / "a.tar", members)
    assert items(sf.Shards(tar)) == [{"__key__": "d/a", "txt": b"1"}, {"__key__": "b", "txt": b"1"}]
    with pytest.raises(sf.UsageError, match=r"is a link.*Shards"):
        items(sf.Stream(tar))
    for target in ("/etc/hostname", "a.txt"):
        with pytest.raises(sf.BadDataError, match=r"b\.tar.*not a file in it"):
            sf.Shards(write_tar(tmp_path / "b.tar", [("a.txt", (tarfile.SYMTYPE, target))]))


def test_gzip_named_tar_says_what_to_do(tmp_path):
    with pytest.raises(sf.UsageError, match=r"000\.tar.*cannot seek.*Stream.*convert tar"):
        sf.Shards(photo_tars(tmp_path, [1], zipped=True))


def test_every_tar_of_the_corpus_gives_tarfiles_members_or_a_reason(corpus):
    tars = sorted((corpus / "tars").glob("*/*"))
    assert len(tars) > 20
    for tar in tars:
        reason = "sparse" if "sparse" in tar.name else {"ustar-file-reg.tar": "cut short"}.get(tar.name)
        with tarfile.open(tar) as archive:
            members = [each for each in archive if "." in each.name.rpartition("/")[2] and not each.isdir()]
            expected = {each.name: archive.extractfile(each).read() for each in members}
        for source in (sf.Shards, sf.Stream):
            refusal = reason or (None if members else "no samples")
            if source is sf.Stream and not all(each.isreg() for each in members):
                refusal = "is a link"
            if source is sf.Shards and tar.suffix == ".tgz":
                refusal = "cannot seek"
            if refusal:
                with pytest.raises(sf.ShardflowError, match=refusal):
                    items(source(tar))
            else:
                found = [(item.pop("__key__"), item) for item in items(source(tar))]
                assert {f"{key}.{s}": data for key, item in found for s, data in item.items()} == expected
                assert len(items(source(tar), sf.Decode())) == len(found)


def test_folders_patterns_and_lists_share_one_scan_of_each_tar(tmp_path, scanned):
    tars = photo_tars(tmp_path, [2, 3, 1])
    (tmp_path / "._000.tar").write_bytes(b"a resource fork")
    spellings = [tmp_path, f"{tmp_path}/{{000..002}}.tar", f"{tmp_path}/*.tar", tars]
    assert len({sf.Shards(url).dataset.id for url in spellings}) == 1
    assert [item["__key__"] for item in items(sf.Shards(tars[::-2]))] == ["0005", "0000", "0001"]
    assert scanned == ["000.tar", "001.tar", "002.tar"]
    assert len(list(tmp_path.iterdir())) == 4
    os.rename(tars[1], tmp_path / "backup")
    write_tar(Path(tars[1]), photos(range(10, 19)))
    assert (len(sf.Shards(tmp_path)), scanned[3:]) == (12, ["001.tar"])
    os.rename(tmp_path / "backup", tars[1])
    assert len(items(sf.Shards(tmp_path))) == 6


def test_cached_index_files_that_a_power_cut_emptied_or_lost_are_made_again(tmp_path, scanned, monkeypatch):
    monkeypatch.setenv("SHARDFLOW_CACHE", str(cache := tmp_path / "cache"))
    tars = photo_tars(tmp_path / "tars", [2, 3, 1])
    before = items(sf.Shards(tars))
    next(cache.rglob("001.tar.idx")).write_bytes(b"")
    assert (items(sf.Shards(tars)), scanned[3:]) == (before, ["001.tar"])
    next(cache.rglob("002.tar.idx")).unlink()
    assert (items(sf.Shards(tars)), scanned[4:]) == (before, ["002.tar"])


@pytest.mark.parametrize("cached", [True, False])
def test_odd_metadata_in_one_sample_leaves_the_others_measured(tmp_path, cached):
    write_tar(tmp_path / "0.tar", [*photos(range(2)), ("x.json", b'{"width": "unknown", "n": 1e30}')])
    write_tar(tmp_path / "1.tar", photos(range(2, 300)))
    if not cached:
        index(tmp_path, workers=1)
    rows = next(sf.Shards(tmp_path).dataset.scan(["width", "n"])).slice(0, 4).to_pydict()
    assert rows == {"width": [24, 32, None, 24], "n": [0, 1, 1e30, 2]}


def test_processes_that_open_together_scan_each_tar_once(tmp_path):
    photo_tars(tmp_path, [2] * 6)
    script = (
        "import sys; from shardflow.shards import indexer, locate; from shardflow.storage import Storage\n"
        "scan = indexer.scan; indexer.scan = lambda *a: print(a[2]) or scan(*a)\n"
        "assert len(locate.open_dataset(Storage(), sys.argv[1])) == 12 and 'torch' not in sys.modules"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert len(b"".join(rank.communicate()[0] for rank in ranks).split()) == 6
    assert [rank.returncode for rank in ranks] == [0, 0, 0]


def test_many_tars_are_scanned_by_other_processes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locate, "_PARALLEL_TARS", 1)
    tars = photo_tars(tmp_path, [2, 2])
    assert items(sf.Shards(tars)) == items(sf.Stream(tars))
    assert "indexing 2 tars" in caplog.text


def test_a_flipped_byte_or_a_replaced_shard_is_named(tmp_path):
    tar = Path(photo_tars(tmp_path, [3])[0])
    index(tmp_path)
    tar.write_bytes(tar.read_bytes().replace(b"photo 1", b"photo 9"))
    with pytest.raises(sf.BadDataError, match=r"'0001' in .*000\.tar.*checksum"):
        items(sf.Shards(tmp_path))
    write_tar(tar, photos(range(9)))
    with pytest.raises(sf.BadDataError, match=r"000\.tar has changed"):
        sf.Shards(tmp_path)


def test_some_of_a_datasets_tars_use_its_index(tmp_path, scanned):
    whole = items(sf.Shards(write_dataset(tmp_path, images(6), [2, 2, 2])), sf.Decode())
    assert plain(items(sf.Shards(f"{tmp_path}/0000{{0,2}}.tar"), sf.Decode())) == plain(whole[:2] + whole[4:])
    assert not scanned
    (tmp_path / "shardflow.json").unlink()
    assert plain(items(sf.Shards(tmp_path), sf.Decode())) == plain(whole)
    (tmp_path / "00000.tar").rename(tmp_path / "shard-000000.tar")
    (tmp_path / "unfinished.json").write_text("{}")
    for url in (tmp_path, f"{tmp_path}/*.tar"):
        for open_it in (sf.Shards, sf.Stream, index):
            with pytest.raises(sf.UsageError, match="run its command again"):
                open_it(url)


@pytest.mark.parametrize("path", ["pipe:touch ran", "../x.tar", "/x.tar", "file:///x.tar"])
@both
def test_a_manifest_cannot_name_a_command_or_leave_its_folder(tmp_path, monkeypatch, source, path):
    monkeypatch.chdir(tmp_path)
    manifest = Path(write_dataset(tmp_path, images(1)), "shardflow.json")
    manifest.write_text(manifest.read_text().replace('"00000.tar"', json.dumps(path)))
    with pytest.raises(sf.UsageError, match="not a path inside its dataset"):
        source(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_wrong_locations_are_explained(tmp_path):
    tars = photo_tars(tmp_path / "train", [1])
    write_dataset(tmp_path / "ours", images(1))
    for url, options, message in [
        (tmp_path, {}, "neither shardflow.json nor tars"),
        (tmp_path / "nowhere", {}, "nowhere"),
        ([], {}, "empty"),
        (tars * 2, {}, "named twice"),
        ([*tars, tmp_path / "ours"], {}, "not written by shardflow"),
        (tars, {"index": tmp_path}, "no finished index"),
        (tars, {"index": tmp_path / "ours"}, r"does not cover .*000\.tar"),
    ]:
        with pytest.raises(sf.ShardflowError, match=message):
            sf.Shards(url, **options)


@both
def test_filters_see_json_entries_classes_and_sizes(tmp_path, source):
    tars = photo_tars(tmp_path, [1, 11])
    for condition in (
        (pc.field("score") > 0.25) & (pc.field("cls") != 1) & (pc.field("width") == 32),
        lambda score, cls, width: (score > 0.25) & (cls != 1) & (width == 32),
    ):
        assert [item["__key__"] for item in items(source(tars), sf.Filter(condition))] == [
            "0003",
            "0009",
            "0011",
        ]
    with pytest.raises(sf.UsageError, match="names no column"):
        sf.Filter(lambda: True)
    with pytest.raises(sf.UsageError, match="filtered out"):
        items(source(tars[0]), sf.Filter(pc.field("n") > 0))


def test_json_with_ever_new_names_gives_a_bounded_number_of_columns(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [(f"{n}.json", b'{"all": 1, "id%d": 1}' % n) for n in range(600)])
    assert "all" in sf.Shards(tar).column_names
    assert len(sf.Shards(tar).column_names) < 300


def test_only_the_chosen_frames_of_a_foreign_tar_are_read(tmp_path):
    frames = [(f"v.frame_{n}.png", picture(frame).data) for n, frame in enumerate(moving_frames(40, 48, 64))]
    shards = sf.Shards(write_tar(tmp_path / "a.tar", sorted(frames)), fields={"video": "frame_*.png"})
    loader = sf.Loader(sf.Pipeline(shards, sf.Decode(), sf.StrideSample(3, stride=9)))
    (item,) = loader
    assert np.array_equal(
        item["video"].permute(0, 2, 3, 1), np.array(moving_frames(40, 48, 64))[item["frame_indices"]]
    )
    assert loader.stats.bytes < shards.dataset.num_bytes / 5
