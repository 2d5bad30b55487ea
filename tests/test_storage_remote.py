import logging
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tarfile
import time
import traceback
from types import SimpleNamespace

import fsspec
import pytest

from shardflow.errors import BadDataError, MissingFileError, StorageError, UsageError
from shardflow.storage import Retry, Storage, filesystems, join
from tests.servers import SECRET, fault_proxy, free_port

DATA = random.Random(0).randbytes(3_000_000)
QUICK = Retry(stall_seconds=0.5, patience_seconds=20, first_pause_seconds=0.001)
IMPATIENT = Retry(patience_seconds=0.2, first_pause_seconds=0.01)
needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check signatures")


@pytest.fixture(params=["http", "s3"])
def remote(request):
    """DATA behind a fault proxy. `put` replaces it without passing the proxy."""
    if request.param == "http":
        proxy, options = request.getfixturevalue("http_proxy"), {}
        url, put = f"{proxy.url}/a.tar", (request.getfixturevalue("http").root / "a.tar").write_bytes
    else:
        s3, proxy = request.getfixturevalue("s3"), request.getfixturevalue("s3_proxy")
        url, options = f"{s3.url}/a.tar", s3.through(proxy).options

        def put(data):
            Storage(s3.options).write(url, data)

    put(DATA)
    return SimpleNamespace(url=url, proxy=proxy, put=put, storage=Storage(options, retry=QUICK))


def printed(error):
    return "".join(traceback.format_exception(error))


def test_a_range_costs_one_request_and_its_own_bytes(remote):
    ranges = [(0, 100), (5, 5), (1_000_000, 2_500_000), (len(DATA) - 1, len(DATA))]
    for start, stop in ranges:
        assert remote.storage.fetch(remote.url, start, stop).result() == DATA[start:stop]
    assert remote.proxy.requests() == remote.storage.counters.requests == 3
    assert remote.proxy.bytes_sent() == remote.storage.counters.bytes == 1_500_101


def test_requests_overlap_up_to_a_cap(remote):
    remote.storage.fetch(remote.url, 0, 1).result()
    remote.proxy.configure(latency=0.4)
    began = time.monotonic()
    reads = [remote.storage.fetch(remote.url, i, i + 9) for i in range(70)]
    assert [read.result() for read in reads] == [DATA[i : i + 9] for i in range(70)]
    assert 0.8 < time.monotonic() - began < 10


def test_cancelled_reads_free_their_places(remote):
    remote.proxy.configure(fault_rate=1, faults=["stall"])
    reads = [remote.storage.fetch(remote.url, i, i + 1) for i in range(200)]
    while remote.proxy.requests() < 64:
        time.sleep(0.01)
    assert all(read.cancel() for read in reversed(reads))
    remote.proxy.configure()
    assert remote.storage.fetch(remote.url, 3, 9).result() == DATA[3:9]
    assert remote.proxy.requests() < 200


@pytest.mark.parametrize("start", [len(DATA) - 10, len(DATA), len(DATA) + 5])
def test_a_cut_shard_is_bad_data_that_names_it(remote, start):
    with pytest.raises(BadDataError, match=remote.url):
        remote.storage.fetch(remote.url, start, len(DATA) + 10).result()


def test_a_dropped_connection_goes_on_from_where_it_stopped(remote):
    remote.proxy.configure(bandwidth=30e6)
    remote.proxy.script("drop at 40%")
    assert remote.storage.fetch(remote.url, 7, len(DATA)).result() == DATA[7:]
    assert remote.proxy.requests() == 2
    assert remote.proxy.bytes_sent() < 1.3 * len(DATA)


def test_503_503_and_a_stall_are_outlasted(remote):
    remote.proxy.script(503, 503, "stall", 200)
    assert remote.storage.fetch(remote.url, 7, 900).result() == DATA[7:900]
    assert remote.proxy.requests() == 4


def test_random_faults_change_no_bytes_and_leave_the_global_generator_alone(remote):
    state = random.getstate()
    remote.proxy.configure(fault_rate=0.2, seed=3)
    starts = range(0, 2_000_000, 20_000)
    reads = [remote.storage.fetch(remote.url, start, start + 50_000) for start in starts]
    assert [read.result() for read in reads] == [DATA[start : start + 50_000] for start in starts]
    assert remote.proxy.faults_injected() > 10
    assert random.getstate() == state


def test_whole_reads_streams_and_sizes_are_retried(remote):
    remote.proxy.script("reset", "drop at 40%", 500)
    assert remote.storage.read(remote.url) == DATA
    remote.proxy.script("drop at 70%", 429, "stall at 50%")
    with remote.storage.open(remote.url) as file:
        assert file.read() == DATA
    remote.proxy.script(503)
    assert remote.storage.size(remote.url) == len(DATA)


def test_an_empty_file_reads_as_empty(remote):
    remote.put(b"")
    assert (remote.storage.read(remote.url), remote.storage.size(remote.url)) == (b"", 0)


def test_a_stream_seeks_like_a_file(remote):
    data = DATA * 3
    remote.put(data)
    with remote.storage.open(remote.url) as file:
        for position in (10, 2_000_000, 8_500_000, 5, len(data) - 3, len(data) + 7):
            file.seek(position)
            assert file.read(1000) == data[position : position + 1000]
        assert file.seek(-4, os.SEEK_END) == len(data) - 4
        assert file.read() == data[-4:]


def test_a_file_replaced_in_mid_read_is_not_spliced(remote):
    remote.proxy.script("stall at 50%", *[503] * 10)
    with remote.storage.open(remote.url) as file, pytest.raises(StorageError, match="replaced"):
        remote.put(DATA[::-1])
        remote.proxy.script()
        file.read()


def test_a_stamp_follows_the_content(remote):
    before = remote.storage.stamp(remote.url)
    assert remote.storage.stamp(remote.url) == before
    remote.put(DATA[::-1])
    assert remote.storage.stamp(remote.url) != before


def test_a_missing_file_fails_at_once(remote):
    url = remote.url + ".gone"
    with pytest.raises(MissingFileError, match=url):
        remote.storage.fetch(url, 0, 1).result()
    assert remote.proxy.requests() == 1
    with pytest.raises(MissingFileError):
        remote.storage.open(url)
    assert remote.storage.exists(remote.url) and not remote.storage.exists(url)


def test_403_fails_at_once_and_is_not_taken_for_absence(remote):
    remote.proxy.configure(fault_rate=1, faults=[403])
    with pytest.raises(StorageError, match=remote.url):
        remote.storage.fetch(remote.url, 0, 1).result()
    assert remote.proxy.requests() <= 3
    with pytest.raises(StorageError):
        remote.storage.exists(remote.url)


@pytest.mark.parametrize("fault", [503, "reset", "drop at 0%"])
def test_a_lasting_outage_is_a_storage_error_without_the_signature(s3, s3_proxy, fault):
    Storage(s3.options).write(f"{s3.url}/a", b"data")
    s3_proxy.configure(fault_rate=1, faults=[fault])
    with pytest.raises(StorageError, match="tries") as caught:
        Storage(s3.through(s3_proxy).options, retry=IMPATIENT).fetch(f"{s3.url}/a", 0, 4).result()
    assert "X-Amz" not in printed(caught.value)


def test_errors_and_logs_hold_no_password_or_token(caplog):
    url = f"http://user:hunter2@127.0.0.1:{free_port()}/a.tar?sig=opensesame"
    retry = Retry(patience_seconds=0.5, first_pause_seconds=0.0001)
    with caplog.at_level(logging.WARNING), pytest.raises(StorageError, match=r"/a\.tar") as caught:
        Storage(retry=retry).read(url)
    assert "still trying" in caplog.text
    assert not any(secret in printed(caught.value) + caplog.text for secret in ("hunter2", "opensesame"))


def test_an_unknown_host_fails_at_once(monkeypatch):
    lookups = []

    def unknown(host, *arguments, **options):
        lookups.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(StorageError, match=r"shards\.invalid"):
        Storage().read("http://shards.invalid/a.tar")
    assert len(lookups) == 1


def test_an_unknown_bucket_is_missing(s3):
    with pytest.raises(MissingFileError):
        Storage(s3.options).fetch("s3://no-such-bucket/a", 0, 1).result()
    with pytest.raises(StorageError, match="s3://no-such-bucket/a"):
        Storage(s3.options).write("s3://no-such-bucket/a", b"data")


def test_no_credentials_fail_at_once(s3, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StorageError, match="NoCredentials"):
        Storage({"endpoint_url": s3.endpoint}).fetch(f"{s3.url}/a", 0, 1).result(timeout=20)


@needs_minio
def test_a_wrong_key_fails_without_being_shown(s3):
    storage = Storage({**s3.options, "secret": "not-" + SECRET})
    with pytest.raises(StorageError, match="PermissionError") as caught:
        storage.fetch(f"{s3.url}/a", 0, 1).result(timeout=20)
    assert SECRET not in printed(caught.value) + repr(storage)


@needs_minio
def test_an_expired_signature_is_renewed(s3, s3_proxy, monkeypatch):
    monkeypatch.setattr(filesystems, "SIGNATURE_SECONDS", 2)
    storage, url = Storage(s3.through(s3_proxy).options), f"{s3.url}/a b+%é.tar"
    storage.write(url, b"0123456789")
    assert storage.fetch(url, 0, 2).result() == b"01"
    time.sleep(2.1)
    s3_proxy.reset_counts()
    assert storage.fetch(url, 2, 4).result() == b"23"
    assert s3_proxy.requests() == 2


def test_a_store_that_refuses_signed_urls_is_read_through_its_filesystem(s3, s3_proxy):
    storage, url = Storage(s3.through(s3_proxy).options), f"{s3.url}/a"
    storage.write(url, b"0123456789")
    s3_proxy.script(403, 403)
    assert storage.fetch(url, 0, 2).result() == b"01"


def test_requester_pays_reads_through_the_filesystem(s3, s3_proxy):
    storage, url = (
        Storage({**s3.through(s3_proxy).options, "requester_pays": True}, retry=QUICK),
        f"{s3.url}/a",
    )
    storage.write(url, DATA)
    s3_proxy.script("drop at 40%", 503)
    assert storage.fetch(url, 0, 100_000).result() == DATA[:100_000]
    assert storage.read(url) == DATA
    for start in (len(DATA) - 1, len(DATA)):
        with pytest.raises(BadDataError):
            storage.fetch(url, start, len(DATA) + 1).result()


def test_a_server_that_ignores_range_gives_the_right_bytes_or_says_so(http):
    http.ranges = False
    (http.root / "small").write_bytes(DATA)
    (http.root / "large").write_bytes(DATA * 6)
    storage = Storage()
    assert storage.fetch(f"{http.url}/small", 2_000_000, 2_000_100).result() == DATA[2_000_000:2_000_100]
    with pytest.raises(BadDataError):
        storage.fetch(f"{http.url}/small", 5, len(DATA) + 1).result()
    with pytest.raises(StorageError, match="ignores Range"):
        storage.fetch(f"{http.url}/large", 1, 2).result()


def test_a_tar_streams_from_a_server_that_ignores_range_and_drops(http, http_proxy, tmp_path):
    http.ranges = False
    (tmp_path / "member").write_bytes(DATA)
    with tarfile.open(http.root / "a.tar", "w") as tar:
        tar.add(tmp_path / "member", "member")
    http_proxy.script("drop at 60%")
    with Storage().open(f"{http_proxy.url}/a.tar") as file, tarfile.open(fileobj=file, mode="r|") as tar:
        assert tar.extractfile(tar.next()).read() == DATA


def test_a_compressed_reply_is_refused(http):
    http.compress = True
    (http.root / "a").write_bytes(b"0" * 1000)
    with pytest.raises(StorageError, match="Content-Encoding"):
        Storage().fetch(f"{http.url}/a", 0, 10).result()


def test_http_reads_quoted_names_with_options_but_cannot_list_or_write(http):
    (http.root / "a #1%.tar").write_bytes(b"data")
    assert Storage().read(join(f"{http.url}?sig=1", "a #1%.tar")) == b"data"
    assert (
        Storage({"headers": {"Range": "bytes=0-1"}}).fetch(join(http.url, "a #1%.tar"), 1, 4).result()
        == b"ata"
    )
    for refused in (Storage().list, Storage().expand, lambda url: Storage().write(url, b"")):
        with pytest.raises(UsageError, match="HTTP only reads"):
            refused(f"{http.url}/*.tar")


def read_in_child(storage, url):
    assert storage.counters.requests == 0
    assert storage.fetch(url, 5, 500).result() == DATA[5:500]
    assert storage.size(url) == len(DATA)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_read_s3_after_the_parent_and_leave_it_working(s3, s3_proxy, method):
    storage, url = Storage(s3.through(s3_proxy).options), f"{s3.url}/a"
    storage.write(url, DATA)
    storage.fetch(url, 0, 1).result()
    s3_proxy.configure(latency=0.2)
    in_flight = storage.fetch(url, 1, 9)
    child = multiprocessing.get_context(method).Process(
        target=read_in_child, args=(storage, url), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert in_flight.result() == DATA[1:9]
    assert storage.read(url) == DATA


@pytest.mark.parametrize("kind", ["local", "memory", "s3"])
def test_files_are_created_listed_matched_and_removed(kind, s3, tmp_path):
    storage = Storage(s3.options if kind != "memory" else None)
    root = {"local": str(tmp_path), "memory": f"memory://{tmp_path.name}", "s3": s3.url}[kind] + "/set"
    assert storage.list(root) == []
    for name in ("b.tar", "a.tar", "deep/c.tar"):
        with storage.create(join(root, name)) as file:
            file.write(name.encode())
            assert not storage.exists(join(root, name))
    with pytest.raises(KeyError), storage.create(f"{root}/a.tar") as file:
        file.write(DATA)
        raise KeyError
    assert storage.read(f"{root}/a.tar") == b"a.tar"
    assert storage.list(root) == storage.expand(f"{root}/?.tar") == [f"{root}/a.tar", f"{root}/b.tar"]
    assert storage.expand([f"{root}/*/*.tar", f"{root}/{{b,a}}.t*"]) == [
        f"{root}/{name}.tar" for name in ("deep/c", "b", "a")
    ]
    with pytest.raises(MissingFileError, match="Nothing matches"):
        storage.expand(f"{root}/*.zip")
    filesystem, path = fsspec.url_to_fs(f"{root}/a.tar", **(s3.options if kind == "s3" else {}))
    filesystem.rm_file(path)
    assert storage.list(root) == [f"{root}/b.tar"]
    storage.remove(f"{root}/b.tar")
    storage.remove(f"{root}/b.tar")
    assert storage.list(root) == []


def test_an_upload_in_parts_survives_faults(s3, s3_proxy):
    storage, url = Storage(s3.through(s3_proxy).options), f"{s3.url}/a"
    s3_proxy.script(200, "reset", 503)
    storage.write(url, DATA * 12)
    assert s3_proxy.requests() >= 7
    assert storage.read(url) == DATA * 12


def test_a_missing_package_or_protocol_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UsageError, match=r"pip install 'shardflow\[gcs\]'"):
        Storage().fetch("gs://bucket/a", 0, 1).result()
    with pytest.raises(UsageError, match="no protocol 's4'"):
        Storage().list("s4://bucket")


def test_the_proxy_caps_bandwidth_across_connections_from_its_own_process(http):
    (http.root / "a").write_bytes(DATA)
    storage = Storage()
    with fault_proxy(http.url, own_process=True, bandwidth=20e6) as proxy:
        began = time.monotonic()
        reads = [storage.fetch(f"{proxy.url}/a", 0, 1_000_000) for _ in range(8)]
        assert all(read.result() == DATA[:1_000_000] for read in reads)
        assert time.monotonic() - began > 0.38
        assert (proxy.bytes_sent("/a"), proxy.bytes_sent("/b")) == (8_000_000, 0)
