import json
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardflow as sf
from shardflow.pipeline import item_table
from shardflow.shards import dataset
from shardflow.shards.writer import Encoded, Sample
from tests.datasets import images, keys_of, numbered, plain, write_dataset


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_CHUNK_ROWS", 7)
    return write_dataset(tmp_path / "data", numbered(20), [10, 7, 3])


def test_columns_override_what_is_stored_and_reach_filters(url, caplog):
    side = {
        "key": ["00017", "nowhere", "00002", "00008"],
        "number": pa.array([-1, 0, None, 100], pa.int32()),
        "quality": [{"iou": 0.9}, None, {"iou": 0.7}, {"iou": 0.1}],
    }
    source = sf.Shards(url, columns=side)
    assert source.unknown_keys == {"columns": ["nowhere"], "exclude": []} and "'nowhere'" in caplog.text
    items = sf.Pipeline(pickle.loads(pickle.dumps(source)), sf.Filter(lambda number: number < 4))
    assert [item["number"] for item in items] == [0, 1, 2, 3, -1]
    good = sf.Pipeline(source, sf.Filter(pc.field("quality.iou") > 0.5))
    assert [(item["__key__"], item["quality"]["iou"]) for item in good] == [("00002", 0.7), ("00017", 0.9)]


def test_a_new_caption_replaces_a_stored_member(tmp_path):
    samples = [Sample(key, {"caption": Encoded("txt", b"old")}) for key in ("007", "7")]
    (tmp_path / "new.csv").write_text("\ufeffKey;Caption\n007;new\n")
    source = sf.Shards(write_dataset(tmp_path / "data", samples), columns=tmp_path / "new.csv")
    assert [item["caption"] for item in sf.Pipeline(source, sf.Decode())] == ["new", "old"]


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"id": ["00000"]}, "needs a column named key"),
        ({"key": ["00000", "00000"], "a": [1, 2]}, "several rows for '00000'"),
        ({"key": ["00000.png"], "a": [1]}, "should look like '00000'"),
        ({"key": ["00000", None], "a": [1, 2]}, "no key"),
        ({"key": ["00000"], "image": ["a.png"]}, "rename it"),
    ],
)
def test_unusable_columns(tmp_path, side, message):
    url = write_dataset(tmp_path, images(1))
    with pytest.raises(sf.UsageError, match=message):
        list(sf.Pipeline(sf.Shards(url, columns=side), sf.Decode()))


@pytest.mark.parametrize("form", [list, set, iter, pa.array, "txt", "csv"])
def test_excluded_keys_leave_equal_steps(url, tmp_path, form):
    keys = ["00003", "00003", "00019", "gone", "00010"]
    if isinstance(form, str):
        (exclude := tmp_path / f"bad.{form}").write_text("\r\n".join(["key"] * (form == "csv") + keys))
    else:
        exclude = form(keys)
    source = sf.Shards(url, exclude=exclude)
    assert len(source) == 17 and source.unknown_keys["exclude"] == ["gone"]
    ranks = [sf.Pipeline(source, batch_size=2, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    batches = [list(pipeline) for pipeline in ranks]
    assert [*map(len, ranks), *map(len, batches)] == [3] * 6
    assert sorted(key for own in batches for key in keys_of(own)) == [
        f"{n:05d}" for n in range(20) if n not in (3, 10, 19)
    ]


def test_resuming_takes_new_captions_but_not_other_items(url):
    def pipeline(caption, exclude):
        side = {"key": [f"{n:05d}" for n in range(20)], "caption": [caption] * 20}
        return sf.Pipeline(sf.Shards(url, columns=side, exclude=exclude), batch_size=3, shuffle=True)

    batches = iter(first := pipeline("old", ["00004"]))
    next(batches), next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    (resumed := pipeline("new", ["00004"])).load_state_dict(state)
    rest = [batch | {"caption": ["new"] * len(batch["caption"])} for batch in batches]
    assert len(rest) == 5 and plain(list(resumed)) == plain(rest)
    with pytest.raises(sf.UsageError, match="cannot resume exactly"):
        pipeline("old", ["00005"]).load_state_dict(state)


def test_a_kept_plan_is_not_reused_for_other_tables(url, monkeypatch):
    monkeypatch.setattr(item_table, "_IN_MEMORY_SAMPLES", 0)

    def numbers(scores, exclude):
        source = sf.Shards(
            url, columns={"key": ["00001", "00002", "00003"], "score": scores}, exclude=exclude
        )
        return [item["number"] for item in sf.Pipeline(source, sf.Filter(pc.field("score") > 0))]

    assert numbers([1, 1, 0], []) == [1, 2]
    assert numbers([0, 1, 1], []) == [2, 3]
    assert numbers([0, 1, 1], ["00002"]) == [3]
