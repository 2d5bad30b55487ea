import itertools
import multiprocessing
import random
import resource
from pathlib import Path

import pytest

from shardflow.errors import BadDataError
from shardflow.storage import Cache, Storage
from shardflow.storage.cache import BLOCK

DATA = random.Random(1).randbytes(20 * BLOCK + 1234)


@pytest.fixture
def url(http, http_proxy):
    (http.root / "0.tar").write_bytes(DATA)
    return f"{http_proxy.url}/0.tar"


def blocks_in(folder):
    return [path for path in Path(folder).rglob("*-*") if path.is_file()]


def check(storage, url, start, stop, **options):
    assert storage.fetch(url, start, stop, version="1", **options).result() == DATA[start:stop]


def test_a_second_epoch_that_picks_other_frames_fetches_nothing(url, http_proxy, tmp_path):
    whole = (BLOCK + 5, len(DATA))
    check(Storage(cache=tmp_path), url + "?sig=old", 2 * BLOCK, 2 * BLOCK + 9, whole=whole)
    assert http_proxy.bytes_sent() == len(DATA) - BLOCK
    http_proxy.reset_counts()
    storage = Storage(cache=tmp_path)
    for start, stop in [whole, (3 * BLOCK - 1, 3 * BLOCK + 1), (len(DATA) - 1, len(DATA))]:
        check(storage, url + "?sig=new", start, stop, whole=whole)
    assert http_proxy.requests() == storage.counters.requests == 0


def test_the_extent_is_ignored_without_a_cache(url, http_proxy):
    check(Storage(), url, 5, 9, whole=(0, len(DATA)))
    assert http_proxy.bytes_sent() == 4


def test_concurrent_reads_of_a_block_share_a_request_that_outlives_a_cancel(url, http_proxy, tmp_path):
    http_proxy.configure(latency=0.3)
    storage = Storage(cache=tmp_path)
    first, *reads = [storage.fetch(url, i, i + 5, version="1") for i in range(20)]
    while not http_proxy.requests():
        pass
    first.cancel()
    assert [read.result() for read in reads] == [DATA[i : i + 5] for i in range(1, 20)]
    assert http_proxy.requests() == 1


def test_folders_versions_and_unversioned_replacements_are_kept_apart(http, tmp_path):
    for folder, version, content in [
        ("a", "1", b"a1"),
        ("b", "1", b"b1"),
        ("a", "2", b"a2"),
        ("a", "", b"xy"),
        ("a", "", b"new"),
    ]:
        (http.root / folder).mkdir(exist_ok=True)
        (http.root / folder / "0.tar").write_bytes(content)
        read = Storage(cache=tmp_path).fetch(f"{http.url}/{folder}/0.tar", 0, 2, version=version)
        assert read.result() == content[:2]


def test_one_url_on_two_endpoints_is_two_files(s3, s3_proxy, tmp_path):
    for options, content in [(s3.options, b"one"), (s3.through(s3_proxy).options, b"two")]:
        storage = Storage(options, tmp_path)
        storage.write(f"{s3.url}/0.tar", content)
        assert storage.fetch(f"{s3.url}/0.tar", 0, 3, version="1").result() == content


def test_torn_flipped_swapped_and_evicted_blocks_are_fetched_again(url, http_proxy, tmp_path):
    storage = Storage(cache=tmp_path)
    check(storage, url, 0, 6 * BLOCK)
    torn, flipped, swapped, empty, intact, _ = sorted(blocks_in(tmp_path))
    torn.write_bytes(torn.read_bytes()[:1000])
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    swapped.write_bytes(intact.read_bytes())
    empty.write_bytes(b"")
    storage.evict(url, 5 * BLOCK, 5 * BLOCK + 1, version="1")
    http_proxy.reset_counts()
    check(storage, url, 0, 6 * BLOCK)
    check(storage, url, 0, 6 * BLOCK)
    assert http_proxy.bytes_sent() == 5 * BLOCK


def test_a_cut_shard_is_reported_and_not_remembered(url, http, tmp_path):
    storage = Storage(cache=tmp_path)
    (http.root / "0.tar").write_bytes(DATA[:1000])
    with pytest.raises(BadDataError, match=url):
        check(storage, url, 0, 2 * BLOCK)
    (http.root / "0.tar").write_bytes(DATA)
    check(storage, url, 0, 2 * BLOCK)


def churn(storage, url, seed, rounds, started):
    generator = random.Random(seed)
    for _ in itertools.islice(itertools.count(), rounds):
        start = generator.randrange(len(DATA) - BLOCK)
        check(storage, url, start, start + BLOCK)
        started.set()


def test_four_processes_share_a_tiny_cache_and_one_is_killed(url, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    storage = Storage(cache=Cache(tmp_path, "2MB"))
    context = multiprocessing.get_context("fork")
    events = [context.Event() for _ in range(4)]
    victim, *others = [
        context.Process(target=churn, args=(storage, url, seed, 40 if seed else None, started), daemon=True)
        for seed, started in enumerate(events)
    ]
    for process in (victim, *others):
        process.start()
    assert events[0].wait(60)
    victim.kill()
    for process in (victim, *others):
        process.join(60)
    assert [process.exitcode for process in others] == [0, 0, 0]
    assert 0 < sum(path.stat().st_size for path in blocks_in(tmp_path)) <= 2_000_000
    check(storage, url, 0, len(DATA))
    assert 0 < sum(path.stat().st_size for path in blocks_in(tmp_path)) <= 2_000_000
    assert (tmp_path / "notes.txt").exists()


def read_with_no_room(storage, url):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # writes past this fail, as on a full disk
    check(storage, url, 5, 900)
    before = storage.counters.bytes
    check(storage, url, 5, 900, whole=(0, len(DATA)))
    assert storage.counters.bytes - before == 895


def test_a_full_disk_falls_back_to_plain_reads(url, tmp_path):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=read_with_no_room, args=(Storage(cache=tmp_path), url), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert blocks_in(tmp_path) == []
