"""`Stream`, and our stages inside a webdataset pipeline."""

import pickle
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow.compute as pc
import pytest
import torch
import webdataset as wds

import shardflow as sf
from shardflow.pipeline import streamed_tar
from tests.datasets import frame_folders, keys_of, plain, videos, write_dataset
from tests.examples import run_examples
from tests.tars import items, photo_tars, photos, write_tar
from tests.videos import make_video

KEYS = [f"{n:04d}" for n in range(20)]
FIELDS = {"image": "png;jpg", "label": "cls"}


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    return photo_tars(tmp_path_factory.mktemp("zipped"), [10, 7, 3], zipped=True)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    members = [(f"v{n}.mp4", make_video(length, 48, 64, seed=n)) for n, length in enumerate([20, 5, 12])]
    return write_tar(tmp_path_factory.mktemp("clips") / "a.tar", members)


def test_a_stream_gives_the_batches_that_the_index_does(clips, tmp_path):
    stages = sf.Decode(), sf.Filter(pc.field("num_frames") > 6), sf.Window(8, step=4), sf.Letterbox(32, 32)
    ours = write_dataset(tmp_path, [*videos([9]), *frame_folders([13, 3])], [1, 2])
    for url, options in [(clips, {"fields": {"video": "mp4"}}), (ours, {})]:
        indexed = list(sf.Pipeline(sf.Shards(url, **options), *stages, batch_size=2))
        assert len(indexed) > 1
        assert plain(list(sf.Pipeline(sf.Stream(url, **options), *stages, batch_size=2))) == plain(indexed)


def test_buckets_give_batches_of_one_shape(tars):
    stages = sf.Decode(), sf.Bucket([(12, 16), (16, 12)])
    batches = list(sf.Pipeline(sf.Stream(tars, fields=FIELDS), *stages, batch_size=4))
    assert sorted(keys_of(batches)) == KEYS
    assert {batch["image"].shape[2:] for batch in batches} == {(12, 16), (16, 12)}


def test_shuffling_and_draws_are_seeded_and_differ_by_epoch(tars):
    def epochs(seed):
        stages = sf.Decode(), sf.Augment(sf.RandomResizedCrop(8))
        stream = sf.Stream(tars, fields=FIELDS, shuffle_buffer=6)
        data = sf.Pipeline(stream, *stages, batch_size=8, shuffle=True, seed=seed)
        return list(data), list(data)

    first, second = epochs(0)
    assert sorted(keys_of(first)) == sorted(keys_of(second)) == KEYS
    assert KEYS != keys_of(first) != keys_of(second)
    assert plain(epochs(0)) == plain((first, second)) != plain(epochs(1))


@pytest.mark.parametrize("world_size", [2, 3, 7, 24])
def test_ranks_take_equal_steps_and_mark_their_repeats(tars, world_size):
    options = {"batch_size": 2, "shuffle": True, "world_size": world_size}
    ranks = [sf.Pipeline(sf.Stream(tars, steps=9), rank=rank, **options) for rank in range(world_size)]
    epochs = [list(rank) for rank in ranks]
    assert {len(batches) for batches in epochs} == {len(ranks[0])} == {9}
    assert sorted(key for batches in epochs for key in keys_of(batches)) == KEYS
    with pytest.raises(sf.UsageError, match="pass steps="):
        list(sf.Pipeline(sf.Stream(tars), rank=0, **options))


def test_steps_that_would_leave_samples_unread_for_ever_are_refused(tars):
    def epoch(steps, *stages, **options):
        data = sf.Pipeline(sf.Stream(tars, fields=FIELDS, steps=steps), *stages, **options)
        return keys_of(islice(data, steps))  # as a trainer that stops at len()

    assert epoch(10, batch_size=2) == epoch(7, batch_size=3) == KEYS
    assert epoch(6, batch_size=3, drop_last=True) == KEYS[:18]
    assert len(epoch(2, batch_size=2, shuffle=True)) == 4
    for steps, options in [(2, {}), (6, {}), (5, {"drop_last": True})]:
        with pytest.raises(sf.UsageError, match=f"steps={steps} .* no epoch would read the rest"):
            epoch(steps, batch_size=3, **options)


def test_items_that_still_wait_in_a_bucket_count_as_unread(clips):
    stream = sf.Stream(clips, fields={"video": "mp4"}, steps=1)
    with pytest.raises(sf.UsageError, match="no epoch would read the rest"):
        list(sf.Pipeline(stream, sf.Decode(), sf.Bucket(frames=[4, 8]), batch_size=2))


@pytest.mark.parametrize("piped", [False, True])
def test_bytes_and_requests_are_counted(clips, piped):
    loader = sf.Loader(sf.Pipeline(sf.Stream(f"pipe:cat {clips}" if piped else clips)))
    assert len([*iter(loader)]) == 3
    assert (loader.stats.requests, loader.stats.bytes) == (1, Path(clips).stat().st_size)


@pytest.mark.parametrize("steps", [None, 15])
def test_workers_share_the_samples(tars, steps):
    data = sf.Pipeline(pickle.loads(pickle.dumps(sf.Stream(tars, steps=steps))), batch_size=2)
    for loader in (sf.Loader(data, workers=2), torch.utils.data.DataLoader(data, None, num_workers=2)):
        batches = [batch for batch in loader]  # noqa: C416  # list() would ask for a length
        assert sorted(keys_of(batches)) == KEYS
        assert len(batches) == (steps or 11)


def test_it_resumes_between_epochs_only(tars):
    def loader():
        return sf.Loader(sf.Pipeline(sf.Stream(tars), batch_size=4, shuffle=True))

    first, second = loader(), loader()
    states = [first.state_dict() for _ in first]
    with pytest.raises(sf.UsageError, match=r"cannot resume within an epoch.*Shards"):
        second.load_state_dict(states[1])
    second.load_state_dict(first.state_dict())
    assert keys_of(second) == keys_of(first)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_bad_samples_are_named_or_replaced(tmp_path, batch_size):
    members = [(name, b"no" if name in ("0000.jpg", "0005.jpg") else data) for name, data in photos(range(8))]
    stream = sf.Stream(write_tar(tmp_path / "a.tar", members), fields=FIELDS)
    with pytest.raises(sf.BadDataError, match=r"'0000' in .*a\.tar, field 'image'"):
        items(stream, sf.Decode())
    data = sf.Pipeline(stream, sf.Decode(), batch_size=batch_size, on_error="replace")
    batches = list(data)
    assert (len(batches), len(keys_of(batches))) == (8 // batch_size, 6)
    assert [bad.key for bad in data.bad_samples] == ["0000", "0005"]


def test_a_flipped_byte_in_gzip_is_an_error(tars, tmp_path):
    data = bytearray(Path(tars[0]).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "flipped.tar").write_bytes(data)
    with pytest.raises(sf.BadDataError, match=r"flipped\.tar"):
        items(sf.Stream(tmp_path))


def test_members_too_far_apart_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed_tar, "_HELD_BYTES", 4000)
    tar = write_tar(tmp_path / "a.tar", [("a.x", b"1"), ("b.x", bytes(5000)), ("a.y", b"2")])
    with pytest.raises(sf.UsageError, match=r"'a' lie far apart.*convert tar"):
        items(sf.Stream(tar))


def test_pipes_are_read_and_their_failures_reported_without_the_command(tars):
    assert items(sf.Stream(f"pipe:cat {Path(tars[0]).parent}/{{000..002}}.tar")) == items(sf.Stream(tars))
    for command in (f"cat {tars[0]}", f"head -c 900 {tars[0]}", f"true {tars[0]}"):
        with pytest.raises(sf.StorageError, match=r"000\.tar ended with status 3") as raised:
            items(sf.Stream(f"pipe:TOKEN=hunter2 {command} && exit 3"))
        assert "hunter2" not in str(raised.value)
    with pytest.raises(sf.BadDataError, match="cut short"):
        items(sf.Stream(f"pipe:head -c 900 {tars[0]}"))


def test_leaving_early_ends_the_command(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [(f"{n}.bin", bytes(1 << 20)) for n in range(40)])
    before = psutil.Process().children()
    batches = iter(sf.Pipeline(sf.Stream(f"pipe:cat {tar}")))
    next(batches)
    batches.close()
    assert Counter(psutil.Process().children()) <= Counter(before)


def test_http_and_a_dropped_connection(http, http_proxy, tars):
    photo_tars(http.root, [10, 7, 3])
    http_proxy.script("cut")
    assert items(sf.Stream(f"{http_proxy.url}/{{000..002}}.tar")) == items(sf.Stream(tars))


def in_webdataset(urls, *stages):
    return list(wds.DataPipeline(wds.SimpleShardList(urls), wds.tarfile_to_samples(), *stages))


def test_stages_in_a_webdataset_pipeline_give_what_ours_does(clips):
    stages = sf.Filter(lambda num_frames: num_frames > 6), sf.Window(8, step=4), sf.Letterbox(32, 32)
    theirs = in_webdataset(clips, sf.Decode(fields={"video": "mp4"}), *stages)
    ours = items(sf.Shards(clips, fields={"video": "mp4"}), sf.Decode(exact=True), *stages)
    assert len(ours) == 6
    assert plain([{name: item[name] for name in ours[0]} for item in theirs]) == plain(ours)


def test_random_stages_and_batching_in_a_webdataset_pipeline(clips):
    stages = (
        sf.Window(8),
        sf.StrideSample(3, stride=2),
        sf.Augment(sf.RandomResizedCrop(16), sf.ColorJitter(0.4)),
    )
    decode = sf.Decode(fields={"video": "mp4"})
    ((video, indices),) = in_webdataset(
        clips, decode, *stages, wds.to_tuple("video", "frame_indices"), wds.batched(4)
    )
    assert tuple(video.shape) == (4, 3, 3, 16, 16)
    assert indices[1].min() >= 8
    with pytest.raises(sf.UsageError, match=r"put Decode\(\) first"):
        in_webdataset(clips, sf.Filter(lambda width: width > 0))


@pytest.mark.parametrize("condition", [pc.field("widht") > 0, lambda widht: widht > 0])
def test_a_misspelt_column_is_an_error_without_an_index(tars, condition, monkeypatch):
    stages, message = (sf.Decode(fields=FIELDS), sf.Filter(condition)), "'widht', but the columns are width"
    with pytest.raises(sf.UsageError, match=message):
        in_webdataset(tars, *stages)
    with pytest.raises(sf.UsageError, match=message):
        next(iter(sf.Loader(sf.Pipeline(sf.Stream(tars), stages[1]), workers=2)))
    monkeypatch.setattr("shardflow.stages.filter._PATIENCE", 30)
    with pytest.raises(sf.UsageError, match=message):
        in_webdataset(tars, cycle, *stages)


def test_a_column_that_only_some_samples_have_is_null_in_the_others(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("a.json", b"{}"), ("b.json", b'{"score": 1}'), ("c.json", b"{}")])
    assert [
        item["__key__"] for item in in_webdataset(tar, sf.Decode(), sf.Filter(pc.field("score") > 0))
    ] == ["b"]
    assert in_webdataset(tar, sf.Decode(), sf.Filter(pc.field("score") > 1)) == []


def test_the_page_runs(tmp_path):
    photo_tars(tmp_path / "photos", [5, 5, 5, 5])
    photo_tars(tmp_path / "zipped", [5, 5], zipped=True)
    assert run_examples("docs/webdataset.md", tmp_path)["images"].shape[1:] == (3, 224, 224)
