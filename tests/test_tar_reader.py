"""Our walk through a tar, against tarfile's and webdataset's."""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from webdataset.tariterators import base_plus_ext

from shardflow.errors import BadDataError
from shardflow.shards import tar_reader
from shardflow.shards.grouping import group, split_name
from shardflow.shards.tar_reader import Entry, decompressed, entries
from tests.tars import tar_bytes

part = st.text("abK_.é☺ =\n\udcff", min_size=1, max_size=60)
names = st.lists(part, min_size=1, max_size=4).map("/".join)
links = st.tuples(st.sampled_from([tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE]), names)
contents = st.binary(max_size=40) | st.sampled_from([bytes(512), bytes(1024), b"x" * 513]) | links
archives = st.builds(
    tar_bytes,
    st.lists(st.tuples(names, contents), max_size=5),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return [
            (each.name, each.offset_data, tar.extractfile(each).read() if each.isreg() else each.linkname)
            for each in tar
            if each.isreg() or each.islnk() or each.issym()
        ]


def ours(data):
    found = entries(decompressed(io.BytesIO(data)))
    return [(each.name, each.offset, bytes(each.data) if each.link is None else each.link) for each in found]


def with_header_field(data, start, value):
    header = bytearray(data[:512])
    header[start : start + len(value)], header[148:156] = value, b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header) + data[512:]


@given(archives)
def test_entries_are_those_of_tarfile(data):
    assert ours(data) == by_tarfile(data)
    skipping = [each[:2] for each in entries(io.BytesIO(data), with_data=False)]
    assert skipping == [each[:2] for each in by_tarfile(data)]


@given(archives, st.integers(0, 40), st.sampled_from([0, 0, 1, 300]))
def test_a_cut_is_an_error_unless_it_loses_nothing(data, blocks, extra):
    with contextlib.suppress(BadDataError):
        assert ours(data[: blocks * 512 + extra]) == by_tarfile(data)


@given(archives, st.integers(0, 3000), st.integers(1, 255))
def test_a_changed_byte_is_bad_data_or_loses_no_member(data, at, mask):
    with contextlib.suppress(BadDataError):
        assert len(ours(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])) == len(by_tarfile(data))


@given(archives, st.sampled_from([0, 124, 156, 257, 345]), st.binary(min_size=1, max_size=12))
def test_nonsense_under_a_right_checksum_raises_nothing_but_bad_data(data, start, value):
    with contextlib.suppress(BadDataError):
        ours(with_header_field(data, start, value))


def test_sizes_in_base_256_and_sizes_that_lie():
    data = tar_bytes([("a.txt", b"hello")])
    assert ours(with_header_field(data, 124, b"\x80" + (5).to_bytes(11))) == ours(data)
    with pytest.raises(BadDataError, match="cut short"):
        ours(with_header_field(data, 124, b"\x80" + (1 << 80).to_bytes(11)))


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", asbytes=True)],
)
def test_compression_is_known_by_its_bytes_and_a_cut_in_it_is_an_error(compress):
    data = tar_bytes([("BZh.txt", b"hello")])
    assert ours(compress(data)) == ours(data) == by_tarfile(data)
    with pytest.raises(BadDataError, match="cut short"):
        ours(compress(data)[:-3])


def test_joined_tars_and_a_preallocated_download_are_errors():
    data = tar_bytes([("a.txt", b"hello")])
    with pytest.raises(BadDataError, match="several tars"):
        ours(data + data)
    with pytest.raises(BadDataError, match="unfinished download"):
        ours(data[:1024] + bytes(5 << 20))


def test_large_members_are_mapped_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_reader, "_IN_MEMORY_BYTES", 10)
    data = tar_bytes([("a.bin", b"x" * 700), ("b.bin", b"y" * 20)])
    (tmp_path / "a.tar").write_bytes(data)
    with open(tmp_path / "a.tar", "rb") as file:
        assert [bytes(each.data) for each in entries(file)] == [b"x" * 700, b"y" * 20]
    assert ours(data) == by_tarfile(data)


@given(names)
def test_names_split_as_in_webdataset(name):
    if (parts := split_name(name)) and not name.startswith("./") and "\n" not in name:
        assert parts == base_plus_ext(name)


@given(st.permutations([f"{key}.{suffix}" for key in "abc" for suffix in "xyz"]))
def test_members_in_any_order_make_whole_samples(order):
    samples = group([Entry(name, 0, 0) for name in order], None, lambda suffix, entry: entry.name)
    assert dict(samples) == {key: {suffix: f"{key}.{suffix}" for suffix in "xyz"} for key in "abc"}
    assert len(samples) == 3
