"""`shardflow info`, and the plan that a printed pipeline shows."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import shardflow as sf
from shardflow.convert import convert
from shardflow.inspecting import tallies
from shardflow.inspecting.summary import summarize
from shardflow.shards import planning_tables
from shardflow.shards.writer import Sample
from shardflow.wording import one_line
from tests.commands import shardflow
from tests.datasets import images, numbered, videos, write_dataset
from tests.sources import numbered_images, photo, picture_bytes

HOSTILE = "[bold]:cat:\x1b[2J\u202e猫\nx"


def test_it_reads_the_index_alone(tmp_path):
    samples = [*videos([5, 9, 30]), *images(4, size=lambda n: (24, 32) if n else (10, 20))]
    for sample, split in zip(samples, "aaaabb", strict=False):
        sample.metadata["split"] = split
    url = write_dataset(tmp_path, samples, [3, 4])
    size = sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    for path in tmp_path.glob("*.tar"):
        path.unlink()
    summary = json.loads(shardflow("info", url, "--json"))
    assert (summary["samples"], summary["shards"], summary["bytes"]) == (7, 2, size)
    assert summary["fields"] == {
        "video": {"kind": "picture/time", "formats": ["mp4"]},
        "image": {"kind": "picture", "formats": ["png"]},
    }
    assert summary["resolutions"] == [["32x24", 3], ["64x48", 3], ["20x10", 1]]
    frames, split = summary["columns"]["num_frames"], summary["columns"]["split"]
    assert [frames[part] for part in ("min", "median", "max", "missing")] == [5, 9, 30, 4]
    assert (split["counts"], split["missing"]) == ([["a", 4], ["b", 2]], 1)


def test_labels_have_their_class_names(tmp_path):
    convert("images", numbered_images(tmp_path / "in", 7), tmp_path / "out", workers=1)
    rows = [line.split()[:4] for line in shardflow("info", tmp_path / "out").splitlines()]
    assert ["0", "class0", "3", "42.9%"] in rows and ["2", "class2", "2", "28.6%"] in rows


def test_users_text_stays_text_and_json_stays_strict(tmp_path):
    metadata = [{HOSTILE: HOSTILE, "score": score} for score in (float("nan"), float("inf"), 0.5, 1.5)]
    url = write_dataset(tmp_path, [Sample(f"{HOSTILE}{n}", {}, each) for n, each in enumerate(metadata)])
    shown = shardflow("info", url)
    assert shown.count(r"[bold]:cat:\x1b[2J\u202e猫\nx") == 5  # three keys, the column and its value
    assert all(line.isprintable() for line in shown.splitlines())
    columns = json.loads(shardflow("info", url, "--json"), parse_constant=pytest.fail)["columns"]
    assert columns[HOSTILE]["counts"] == [[HOSTILE, 4]] and columns["score"]["mean"] == 1


def test_other_peoples_tars_and_subsets_of_them(tmp_path):
    for shard, samples in enumerate([2, 3]):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as tar:
            for n in range(samples):
                frames = {f"frame_{at}.jpg": picture_bytes(photo(at)) for at in range(3)}
                tar.write({"__key__": f"{shard}-{n}", "txt": "a caption", **frames})
    shardflow("index", tmp_path)
    summary = json.loads(shardflow("info", tmp_path / "1.tar", "--json"))
    assert (summary["samples"], summary["first_keys"]) == (3, ["1-0", "1-1", "1-2"])
    assert {name: field["kind"] for name, field in summary["fields"].items()} == {
        "frame_*.jpg": "picture",
        "txt": "opaque",
    }


def test_captions_are_not_counted_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(planning_tables, "_TABLE_ROWS", 10)
    monkeypatch.setattr(tallies, "MAX_DISTINCT", 15)
    samples = [Sample(str(n), {}, {"caption": f"text {n}", "label": n % 3}) for n in range(30)]
    columns = summarize(sf.Shards(write_dataset(tmp_path, samples, [10] * 3)).dataset)["columns"]
    assert columns["caption"]["counts"] is None and columns["caption"]["examples"][0] == "text 0"
    assert columns["label"]["counts"] == [(0, 10), (1, 10), (2, 10)]


@given(st.lists(st.lists(st.none() | st.integers(-5, 5), max_size=20), max_size=5))
def test_tallies_do_not_depend_on_the_chunks(chunks):
    values = [value for chunk in chunks for value in chunk if value is not None]
    spread, counts = tallies.Spread(sum(map(len, chunks))), tallies.Counts()
    for chunk in chunks:
        spread.add(column := pa.chunked_array([chunk], pa.int64()))
        counts.add(column)
    assert dict(counts.result()) == Counter(values)
    expected = [min(values), sorted(values)[(len(values) - 1) // 2], max(values)] if values else [None] * 3
    assert [spread.result().get(part) for part in ("min", "median", "max")] == expected


def test_a_spread_keeps_a_bounded_sample_of_any_number_of_rows():
    chunk, chunks = 200_000, 50
    spread = tallies.Spread(chunk * chunks)
    tracemalloc.start()
    for number in range(chunks):
        spread.add(pa.chunked_array([np.arange(number * chunk, (number + 1) * chunk)]))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    result = spread.result()
    assert held < 2 << 20 and (result["min"], result["max"]) == (0, chunk * chunks - 1)
    assert result["median"] == pytest.approx(chunk * chunks / 2, rel=0.01)


@given(st.text(st.characters(exclude_categories=[])), st.integers(4, 30))
def test_any_text_becomes_one_harmless_line(text, width):
    line = one_line(text, width)
    assert cell_len(line) <= width and len(line.splitlines()) <= 1 and b"\x1b" not in line.encode()


def places(pipeline):
    """Where the printed plan says that each stage works, by the stage's name."""
    rows = [line.strip().split("  ", 1) for line in repr(pipeline).splitlines() if line.startswith("    ")]
    return [(stage.strip().partition("(")[0], place) for place, stage in rows]


def test_a_printed_pipeline_shows_its_plan(tmp_path):
    pipeline = sf.Pipeline(
        sf.Shards(write_dataset(tmp_path, videos([16, 24, 4]))),
        sf.Decode(),
        sf.Filter(pc.field("num_frames") > 8),
        sf.Window(8),
        sf.StrideSample(2, stride=(1, 3)),
        sf.Resize(32),
        sf.Augment(sf.HorizontalFlip(), sf.ColorJitter(0.4)),
        sf.Letterbox(16, 16),
        sf.ToPIL(),
        sf.Map(dict),
        batch_size=2,
        rank=1,
        world_size=2,
    )
    head, source = str(pipeline).splitlines()[:2]
    assert "5 items an epoch, 2 steps, batches of 2, rank 1 of 2" in head and "3 samples in 1 shard" in source
    assert places(pipeline) == [
        ("Filter", "on the index"),
        ("Window", "on the index"),
        ("StrideSample", "before the read"),
        ("Resize", "fused into decoding"),
        ("HorizontalFlip", "fused into decoding"),
        ("ColorJitter", "after decoding"),
        ("Letterbox", "after decoding"),  # nothing fuses once colours have changed
        ("ToPIL", "after decoding"),
        ("Map", "after decoding"),
    ]
    assert "StrideSample(frames=2, stride=(1, 3))" in str(pipeline)


def test_a_side_table_leaves_the_printed_plan_its_marks(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, images(2)), columns={"key": ["00000"], "caption": ["new"]})
    assert places(sf.Pipeline(source, sf.Decode(), sf.Resize(8)))[-1] == ("Resize", "fused into decoding")


def test_a_source_is_printed_as_it_was_named(tmp_path):
    url = write_dataset(tmp_path, numbered(3), [1, 1, 1])
    assert repr(sf.Shards(tmp_path)) == f"Shards({url!r})"
    assert repr(sf.Shards(f"{url}/0000{{0..1}}.tar")).endswith("/0000{0..1}.tar')")
    assert repr(sf.Shards([f"{url}/00000.tar", f"{url}/00002.tar"])).endswith("/00000.tar' and 1 more)")


def test_a_mix_and_a_stream_are_printed_too(tmp_path):
    first, second = write_dataset(tmp_path / "a", images(4)), write_dataset(tmp_path / "b", numbered(2))
    resized = sf.Pipeline(sf.Shards(first), sf.Decode(), sf.Resize(8))
    mixed = repr(sf.Pipeline(sf.Mix({"x": resized, "y": sf.Shards(second)}, [1, 3], epoch_size=8)))
    assert "4 items, 2 an epoch as source 'x'" in mixed and "2 items, 6 an epoch as source 'y'" in mixed
    assert mixed.count("Resize") == mixed.count("not decoded") == 1
    stream = sf.Pipeline(sf.Stream(str(Path(first, "00000.tar"))), sf.Decode(), sf.Resize(8), sf.Map(dict))
    assert "an unknown number of steps" in repr(stream)
    assert places(stream) == [("Resize", "before or in decoding"), ("Map", "after decoding")]
