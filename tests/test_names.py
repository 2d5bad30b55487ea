"""Any key, field name or view id survives the tar, also when stock webdataset reads it."""

import io
import tarfile

from hypothesis import example, given
from hypothesis import strategies as st
from webdataset.tariterators import group_by_keys, tar_file_expander

from shardflow.shards.names import escape_key, natural_order, unescape
from shardflow.shards.tar_header import pax_header, tar_header
from shardflow.shards.writer import Encoded, Sample, TarWriter

pieces = st.sampled_from(
    [".", "..", "/", "__", "_", "%", "%2e", "\\", " ", "\n", "a", "A", "0", "é", "\udcff"]
)
texts = st.lists(pieces, min_size=1, max_size=6).map("".join) | st.text(min_size=1, max_size=120)
field_names = texts.filter(lambda name: "." not in name and name != "json")


def tar_of(samples, kinds):
    writer = TarWriter(file := io.BytesIO(), kinds, {})
    for sample in samples:
        writer.add(sample)
    writer.finish("a.tar")
    return io.BytesIO(file.getvalue())


def read_by_webdataset(file):
    return list(group_by_keys(tar_file_expander([{"url": "a.tar", "stream": file}])))


@given(st.lists(texts, min_size=1, max_size=5, unique=True))
@example(["__x__/a", "a.b", "a.c", "/", "x/", "a//b"])
def test_keys_come_back_distinct_and_unchanged(keys):
    samples = read_by_webdataset(tar_of([Sample(key, {"x": Encoded("bin", b"1")}) for key in keys], {}))
    assert [unescape(sample["__key__"]) for sample in samples] == keys
    assert all(sample["x.bin"] == b"1" for sample in samples)


@given(st.sets(field_names, min_size=1, max_size=3), st.sets(texts, min_size=1, max_size=3))
@example({"K", "k", "__key__"}, {"AB", "ab"})
def test_fields_and_views_come_back_distinct_and_unchanged(names, views):
    fields = {name: {view: Encoded("bin", ascii((name, view)).encode()) for view in views} for name in names}
    (sample,) = read_by_webdataset(tar_of([Sample("a", fields)], dict.fromkeys(names, "opaque/view")))
    found = {tuple(map(unescape, at.split(".")[:2])): data for at, data in sample.items() if ".bin" in at}
    assert found == {(name, view): fields[name][view].data for name in names for view in views}


@given(texts)
def test_no_member_would_be_extracted_outside_its_folder(key):
    assert not {"", ".", ".."} & set(escape_key(key).split("/"))


@given(texts.map(escape_key), st.integers(0, 1 << 20) | st.integers(8**11 - 2, 8**11 + 2))
@example("a" * 100, 0)
@example("a" * 101, 0)
def test_headers_are_those_of_tarfile(name, size):
    assert tar_header(name, size) == pax_header(name, size)
    entry = tarfile.open(fileobj=io.BytesIO(tar_header(name, size))).next()  # noqa: SIM115
    assert (entry.name, entry.size, entry.mtime) == (name, size, 0)


@given(st.lists(st.integers(0, 10**6), unique=True))
def test_natural_order_sorts_by_number(numbers):
    names = sorted((f"frame{number}.jpg" for number in numbers), key=natural_order)
    assert names == [f"frame{number}.jpg" for number in sorted(numbers)]
