"""Whole pipelines on a real S3 server and an HTTP server, through a proxy that counts and breaks requests."""

import gc
import multiprocessing
import os
import pickle
import sys
import tarfile
import weakref
from itertools import islice

import pytest
import s3fs
import torch

import shardflow as sf
from shardflow.storage import Retry
from tests.datasets import frame_folders, images, plain, videos, write_dataset

CLIPS = sf.Decode(), sf.StrideSample(4, stride=5), sf.Augment(sf.RandomResizedCrop(16))
IMPATIENT = Retry(stall_seconds=0.3, patience_seconds=20, first_pause_seconds=0.01)


def loader(url, *stages, bucket=None, cache=None, retry=IMPATIENT, workers=0, **options):
    source = sf.Shards(url, storage_options=bucket and bucket.options, cache=cache, retry=retry)
    return sf.Loader(
        sf.Pipeline(source, *stages, shuffle=True, **{"batch_size": 4} | options), workers=workers
    )


@pytest.fixture(scope="module")
def footage():
    return [*videos([60] * 6, 96, 128), *frame_folders([40] * 6, 96, 128)]


@pytest.fixture
def remote(s3, s3_proxy, footage):
    write_dataset(s3.url, footage, [5, 7], storage_options=s3.options)
    return s3.through(s3_proxy)


@pytest.fixture(scope="module")
def expected(footage, tmp_path_factory):
    local = loader(write_dataset(tmp_path_factory.mktemp("local"), footage, [5, 7]), *CLIPS)
    return [plain(list(local)) for _ in range(2)]


def test_s3_gives_the_local_batches_through_errors_cuts_and_stalls(remote, s3_proxy, expected):
    batches = loader(remote.url, *CLIPS, bucket=remote)
    s3_proxy.configure(fault_rate=0.2)
    s3_proxy.script(503, 503, "stall", "drop at 40%")
    assert [plain(list(batches)) for _ in range(2)] == expected
    assert s3_proxy.faults_injected() > 8


def test_http_gives_the_local_batches(http, footage, expected):
    write_dataset(http.root / "set one", footage, [5, 7])
    assert plain(list(loader(f"{http.url}/set%20one", *CLIPS))) == expected[0]


def test_workers_read_s3_after_their_parent_has(remote, expected):
    assert plain(list(first := loader(remote.url, *CLIPS, bucket=remote))) == expected[0]
    assert plain(list(sf.Loader(first.pipeline, workers=2))) == expected[0]
    assert plain(list(pickle.loads(pickle.dumps(first.pipeline)))) == expected[0]


def test_only_the_chosen_frames_are_fetched(remote, s3_proxy, footage):
    frames_only = sf.Filter(lambda num_frames: num_frames == 40)
    members = {sample.key: sample.fields["video"] for sample in footage}
    items = list(loader(remote.url, frames_only, *CLIPS, bucket=remote, batch_size=None))
    needed = sum(len(members[item["__key__"]][n].data) for item in items for n in item["frame_indices"])
    assert needed <= s3_proxy.bytes_sent(".tar") <= 1.05 * needed


def test_a_second_epoch_from_the_cache_fetches_nothing(remote, s3_proxy, expected, tmp_path):
    batches = loader(remote.url, *CLIPS, bucket=remote, cache=tmp_path)
    assert plain(list(batches)) == expected[0]
    s3_proxy.reset_counts()
    assert plain(list(batches)) == expected[1]
    assert s3_proxy.requests(".tar") == 0


@pytest.mark.parametrize(("rank", "world_size", "workers"), [(0, 1, 0), (2, 4, 0), (1, 2, 2)])
def test_small_shuffled_images_share_requests(s3, s3_proxy, rank, world_size, workers):
    write_dataset(s3.url, images(6200, (2, 2)), [3100, 3100], storage_options=s3.options)
    options = {"batch_size": 16, "rank": rank, "world_size": world_size, "workers": workers}
    batches = loader(s3.url, bucket=s3.through(s3_proxy), **options)
    list(batches)
    assert batches.stats.items == 6200 // world_size
    assert s3_proxy.requests() <= batches.stats.items / 8


def varied(item):
    number = int(item["__key__"][-2:])
    extra = {"ragged": torch.ones(100, 100 + number % 5 // 4), "number": [1, 2.5, None][number % 7 // 3]}
    return item | extra | ({"rare": torch.full((100, 100), number)} if number % 4 else {})


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("count", "rank", "world_size"), [(36, 0, 1), (41, 1, 2), (45, 1, 2)])
def test_workers_that_each_load_part_of_a_batch_give_the_same_batches(http, count, rank, world_size):
    write_dataset(folder := http.root / "set", images(count))
    with tarfile.open(shard := next(folder.glob("*.tar"))) as tar:
        damaged = [member.offset_data for member in tar if member.name.endswith(".png")][::6]
    with shard.open("r+b") as file:
        for offset in damaged:
            os.pwrite(file.fileno(), b"?", offset)
    options = {"batch_size": 5, "rank": rank, "world_size": world_size, "on_error": "replace"}
    alone, shared = (
        loader(f"{http.url}/set", sf.Decode(), sf.Map(varied), workers=n, **options) for n in (0, 3)
    )
    assert plain(list(islice(alone, 2))) == plain(list(islice(shared, 2)))
    shared.load_state_dict(state := alone.state_dict())
    alone.load_state_dict(state)
    for _ in range(2):
        assert plain(list(shared)) == plain(list(alone))
    assert shared.bad_samples == alone.bad_samples != []
    assert (shared.stats.items, shared.stats.batches) == (alone.stats.items, alone.stats.batches)


def test_a_fork_leaves_the_programs_own_filesystem_alone(s3):
    own = weakref.ref(s3fs.S3FileSystem(**s3.options, default_block_size=6 << 20))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (gc.collect(), sys.exit(own() is None))
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_an_outage_is_never_taken_for_bad_samples_and_hides_the_keys(remote, s3_proxy):
    retry = Retry(stall_seconds=0.2, patience_seconds=0.5, first_pause_seconds=0.01)
    batches = loader(remote.url, *CLIPS, bucket=remote, retry=retry, on_error="replace")
    list(islice(batches, 3))
    s3_proxy.configure(fault_rate=1, faults=[503])
    with pytest.raises(sf.StorageError, match=r"0000\d\.tar") as raised:
        list(batches)
    assert batches.bad_samples == []
    told = f"{raised.value} {batches.state_dict()} {batches.pipeline!r}"
    assert remote.options["secret"] not in told
    assert "Signature" not in told
