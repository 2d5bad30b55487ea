import itertools
import os
import pickle
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from shardflow.errors import BadDataError, MissingFileError, StorageError, UsageError
from shardflow.storage import (
    Cache,
    Storage,
    is_local,
    join,
    merge_ranges,
    normalize,
    parent,
    parse_size,
    redact,
)
from shardflow.storage.local import MAX_OPEN_FILES
from shardflow.storage.patterns import count_names, expand_braces


def test_a_local_range_is_exact_or_an_error_that_names_the_file(tmp_path):
    storage, path = Storage(), str(tmp_path / "a.tar")
    with pytest.raises(MissingFileError, match=path):
        storage.fetch(path, 0, 1).result()
    storage.write(path, b"0123456789")
    assert storage.fetch(path, 2, 5).result() == storage.fetch(f"file://{path}", 2, 5).result() == b"234"
    assert (storage.counters.requests, storage.counters.bytes) == (2, 6)
    for stop in (11, 10**15):
        with pytest.raises(BadDataError, match=path):
            storage.fetch(path, 2, stop).result()
    with pytest.raises(UsageError):
        storage.fetch(path, 5, 2)


def test_a_replaced_file_is_seen_by_its_writer_and_by_a_new_storage(tmp_path):
    storage, path = Storage(), str(tmp_path / "a")
    for content in (b"one", b"two"):
        storage.write(path, content)
        assert storage.fetch(path, 0, 3).result() == Storage().fetch(path, 0, 3).result() == content


def test_threads_read_many_files_with_few_descriptors(tmp_path):
    paths = [tmp_path / f"{number:04}" for number in range(3 * MAX_OPEN_FILES)]
    for path in paths:
        path.write_text(path.name)
    storage, before = Storage(), psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        names = list(pool.map(lambda path: storage.fetch(str(path), 0, 4).result().decode(), paths * 5))
    assert names == [path.name for path in paths] * 5
    assert psutil.Process().num_fds() <= before + MAX_OPEN_FILES


def test_a_rerun_takes_over_what_a_killed_writer_left(tmp_path):
    script = """
import os, sys, shardflow.storage
with shardflow.storage.Storage().create(sys.argv[1]) as file:
    file.write(bytes(10**6))
    os._exit(1)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.tar"])
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    Storage().write(tmp_path / "a.tar", b"data")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"data"]


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with Storage().create(tmp_path / "a") as first:
        first.write(b"first")
        first.flush()
        Storage().write(tmp_path / "a", b"the second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("size", [2000, 2_000_000])
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match=f"Cannot write {tmp_path}/a"):
            Storage().write(tmp_path / "a", bytes(size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_local_errors_say_the_way_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="is a file, so name another folder"):
        Storage().write(tmp_path / "file/a", b"")
    with pytest.raises(StorageError, match="name a file"):
        Storage().read(tmp_path)
    with pytest.raises(MissingFileError, match="check the path"):
        Storage().read(tmp_path / "absent")


def test_the_callers_own_error_passes_through_create(tmp_path):
    with pytest.raises(FileNotFoundError, match="source") as caught, Storage().create(tmp_path / "a"):
        (tmp_path / "source").read_bytes()
    assert not isinstance(caught.value, StorageError)


def test_a_pickled_storage_keeps_its_settings_and_shows_no_options(tmp_path):
    storage = pickle.loads(pickle.dumps(Storage({"secret": "hunter2"}, Cache(tmp_path, "1GB"))))
    assert (storage.cache.directory, storage.cache.size) == (str(tmp_path), 10**9)
    assert "hunter2" not in repr(storage)


def test_importing_storage_loads_no_heavy_library():
    script = (
        "import sys, shardflow.storage; sys.exit(bool({'torch', 'fsspec', 'aiohttp'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_patterns_expand_in_order_and_existing_names_are_literal(tmp_path, monkeypatch):
    folder = tmp_path / "set[1]{a,b}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in ("a[1].tar", "a{1,2}.tar", "b1.tar"):
        (folder / name).touch()
    expanded = Storage().expand(["a[1].tar", folder / "a{1,2}.tar", "b*.tar", "c{09..10}"])
    assert expanded == [str(folder / name) for name in ("a[1].tar", "a{1,2}.tar", "b1.tar", "c09", "c10")]
    assert Storage().expand("http://[::1]/{1,0}.tar?a=[") == [f"http://[::1]/{n}.tar?a=[" for n in (1, 0)]


@pytest.mark.parametrize("pattern", ["{0..999999999999}", "{0..9999}" * 3, "{a,b}" * 40, "{x,{0..9999999}}"])
def test_a_huge_pattern_is_refused_before_it_is_expanded(pattern):
    with pytest.raises(UsageError, match="1,000,000"):
        Storage().expand(f"s3://bucket/{pattern}.tar")


@given(
    st.lists(
        st.sampled_from(["{", "}", ",", "a", "..", "2", "{1..3}", "{a,b}", "{9..0..4}", "{a..c}"]), max_size=9
    )
)
def test_any_pattern_is_counted_rightly_or_refused(pieces):
    pattern = "".join(pieces)
    try:
        names = expand_braces(pattern, 5000)
    except UsageError:
        return
    assert names == list(braceexpand(pattern))
    assert len(names) == count_names(pattern)


def test_a_pipe_is_refused_everywhere_and_never_runs(tmp_path):
    url = f"pipe:touch {tmp_path}/ran"
    for use in (normalize, Storage().read, Storage().expand, lambda url: Storage().fetch(url, 0, 1)):
        with pytest.raises(UsageError, match="Stream"):
            use(url)
    assert list(tmp_path.iterdir()) == []


def test_local_names_become_absolute():
    assert normalize("~/a") == os.path.expanduser("~/a")
    assert normalize("file:///a/../b") == "/b"
    assert normalize("a:b?c=d") == os.path.abspath("a:b?c=d")
    assert is_local("/a/s3://b") and not is_local("s3://b")


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        ("/", "/a b"),
        ("/x?y=1", "/x?y=1/a b"),
        ("s3://x", "s3://x/a b"),
        ("https://h/x?s=a/b", "https://h/x/a%20b?s=a/b"),
    ],
)
def test_join_and_parent_undo_each_other(folder, file):
    assert (join(folder, "a b"), parent(file)) == (file, folder)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a@b.tar?token", "https://host/a@b.tar"),
        ("https://token@host/a", "https://host/a"),
        ("az://box/a?sv=1&sig=2", "az://box/a"),
        ("abfs://box@account/a", "abfs://box@account/a"),
        ("hf://datasets/me/set@main/?.tar", "hf://datasets/me/set@main/?.tar"),
        ("zip://a::ftp://me:pass@host/b", "zip://a::ftp://host/b"),
    ],
)
def test_redact_drops_credentials_and_nothing_else(url, shown):
    assert redact(url) == shown


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 30)).map(lambda pair: (pair[0], sum(pair)))),
    st.integers(0, 20),
    st.integers(1, 100),
)
def test_merged_ranges_hold_each_input_and_respect_gap_and_limit(ranges, gap, limit):
    merged = merge_ranges(ranges, gap=gap, limit=limit)
    assert all(any(low <= start and stop <= high for low, high in merged) for start, stop in ranges)
    for (low, high), (start, stop) in itertools.pairwise(merged):
        assert high <= start and (start - high > gap or stop - low > limit)
    wanted = {byte for start, stop in ranges for byte in range(start, stop)}
    for low, high in merged:
        text = "".join("x" if byte in wanted else " " for byte in range(low, high))
        assert text == text.strip() and " " * (gap + 1) not in text
        assert high - low <= limit or " " not in text


def test_sizes_are_decimal_or_binary():
    assert [parse_size(size) for size in ("512MB", "1.5 gib", "7", 7)] == [512_000_000, 3 << 29, 7, 7]
    for size in ("", "0", "-1MB", "many", "1e9", "5XB"):
        with pytest.raises(UsageError, match="512MB"):
            parse_size(size)
