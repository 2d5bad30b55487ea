import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardflow as sf
from shardflow.convert import convert
from tests.datasets import numbered, picture
from tests.examples import run_examples
from tests.sources import items_of, write_files
from tests.videos import make_video, moving_frames

PNG, MP4 = picture(moving_frames(1, 8, 8)[0]).data, make_video(4, 16, 16)


def tree(folder, files):
    """A dict gives each file's text, and a list names pictures and videos."""
    for name in files:
        content = files[name].encode() if isinstance(files, dict) else PNG if name.endswith("png") else MP4
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def frame_folders(folder, names, frames=2):
    return tree(folder, [f"{name}/{n + 1:08d}.png" for name in names for n in range(frames)])


def converted(format, source, dest, *columns, **options):
    report = convert(format, source, dest, workers=1, **options)
    items = sf.Pipeline(sf.Shards(dest), sf.Decode())
    return {item["__key__"]: tuple(item.get(name) for name in columns) for item in items}, report


@pytest.mark.parametrize(
    "text",
    [
        "key,caption\ncats/a 1,first\ndogs/007,2\n",
        "\ufeffMy captions\r\nFile Name;Caption\r\n.\\cats\\a 1.png;first\r\n\r\ndogs\\007.PNG;2\r\n",
        "id\tcaption\na 1\tfirst\n007\t2\n",
        "path,caption\nin/cats/a 1.png,first\n{folder}/dogs/007.png,2\n",
    ],
)
def test_rows_are_found_by_key_or_path(tmp_path, text):
    source = tree(tmp_path / "in", ["cats/a 1.png", "dogs/007.png"])
    tree(tmp_path, {"t.csv": text.format(folder=source), "in/cats/a 1.txt": "replaced"})
    found, report = converted(
        "images", source, tmp_path / "out", "caption", "label", metadata=tmp_path / "t.csv"
    )
    assert found == {"cats/a 1": ("first", 0), "dogs/007": ("2", 1)}
    assert not report.warnings and not report.skipped


@pytest.mark.parametrize("unmatched", ["keep", "drop"])
def test_what_does_not_match_is_reported(tmp_path, unmatched):
    tree(tree(tmp_path, ["in/a.png", "in/b.png"]), {"t.csv": "path,score\na.png,1\nother/b.png,2\n"})
    options = {"metadata": tmp_path / "t.csv", "settings": {"unmatched": unmatched}}
    found, report = converted("images", tmp_path / "in", tmp_path / "out", "score", **options)
    assert found == {"a": (1,)} | ({"b": (None,)} if unmatched == "keep" else {})
    assert [skipped.name for skipped in report.skipped] == ["b"] * (unmatched == "drop") + ["other/b.png"]
    assert ("'b'" in report.warnings[0]) == (unmatched == "keep") and "other/b.png" in report.warnings[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,caption\nc.png,x\n", "no row .* fits a sample"),
        ("path,caption\na.png,x\n", "fits both 'x/a' and 'y/a'"),
        ("path,caption\nx/a.png,1\nx/a.png,2\n", "again, with another caption"),
        ("clip,caption\nx/a,words\n", "one of clip, caption with --set join"),
        ("key,image\nx/a,words\n", "name of a stored field"),
        ("key,caption\n", "no rows"),
        ("clip,width,height\nx/a,8,8\n", "--set join"),
        ("key,label\nx/a,1\ny/a,2\nz/a,tbd\n", "numbers, but one is 'tbd'"),
    ],
)
def test_tables_that_cannot_be_joined(tmp_path, text, message):
    tree(tree(tmp_path, ["in/x/a.png", "in/y/a.png"]), {"t.csv": text})
    with pytest.raises(sf.UsageError, match=message):
        convert("images", tmp_path / "in", tmp_path / "out", metadata=tmp_path / "t.csv", workers=1)


@pytest.mark.parametrize("label", [10, 10.0, "10"])
def test_numeric_labels_keep_their_value_and_accents_match(tmp_path, label):
    rows = [
        {"path": "e\u0301.png", "label": label, "split": "Train "},
        {"path": "b", "label": 2, "split": "train"},
    ]
    tree(tree(tmp_path, ["in/\u00e9.png", "in/b.png"]), {"t.json": json.dumps(rows)})
    found, _ = converted("images", tmp_path / "in", tmp_path / "out", "label", metadata=tmp_path / "t.json")
    assert repr(sorted(found.values())) == "[(2,), (10,)]"
    assert len(sf.recipes.frame_manifest(tmp_path / "out", split="train")) == 2


def test_class_names_ignore_spacing_and_unicode_form_and_near_twins_are_reported(tmp_path):
    labels = {"a": "caf\xe9", "b": " cafe\u0301 ", "c": "", "d": "dog", "e": "Dog"}
    source = write_files(tmp_path / "source", [f"{key}.jpg" for key in labels])
    (table := tmp_path / "t.json").write_text(json.dumps([{"key": k, "label": v} for k, v in labels.items()]))
    report = convert("images", source, tmp_path / "data", metadata=table)
    assert [item.get("label") for item in items_of(tmp_path / "data").values()] == [1, 1, None, 2, 0]
    assert report.warnings == ["t.json has both 'Dog' and 'dog', as two classes."]


def test_parquet_joins_any_reader_by_a_chosen_column(tmp_path):
    table = {"n": ["00001", "00000"], "day": [datetime.date(2020, 1, 2), None], "tags": [["a"], []]}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    options = {"metadata": tmp_path / "t.parquet", "settings": {"join": "n"}}
    found, _ = converted(lambda *_: numbered(2), tmp_path, tmp_path / "out", "day", "tags", **options)
    assert found == {"00000": (None, []), "00001": ("2020-01-02", ["a"])}


def test_the_published_kinetics_table_replaces_folder_labels(tmp_path):
    text = "label,youtube_id,time_start,time_end,split\nyoga,-a_b,5,15,train\narchery,0123,0,10,val\n"
    tree(
        tree(tmp_path, ["in/part0/-a_b_000005_000015.mp4", "in/part1/0123_000000_000010.mp4"]),
        {"k.csv": text},
    )
    columns = "label", "class_name", "split"
    found, _ = converted("videos", tmp_path / "in", tmp_path / "out", *columns, metadata=tmp_path / "k.csv")
    assert list(found.values()) == [(1, "yoga", "train"), (0, "archery", "val")]
    assert sf.Shards(tmp_path / "out").classes == ["archery", "yoga"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.csv", "air drums/v1 3 300\nb/v2\n"),
        ("val.csv", "\ufeffair drums\\v1.mp4,3\r\n,\r\nb\\v2.mp4,-1\r\n"),
        (
            "val.json",
            json.dumps({"annotation": {"air drums/v1": {"class": 3, "num_frames": 300}, "b/v2": {}}}),
        ),
    ],
)
def test_a_kinetics_list_chooses_the_videos_and_the_true_frame_count_wins(tmp_path, name, text):
    root = frame_folders(tree(tmp_path, {name: text}) / "in", ["air drums/v1", "b/v2", "b/v3"])
    columns = "label", "class_name", "split", "num_frames"
    found, report = converted("frames", tmp_path / name, tmp_path / "out", *columns, root=root)
    assert found == {"air drums/v1": (3, None, "val", None), "b/v2": (-1, None, "val", None)}
    assert [skipped.name for skipped in report.skipped] == ["b/v3"]


def test_a_listed_video_that_is_missing_is_a_bad_source(tmp_path):
    tree(tree(tmp_path, ["a.mp4"]), {"list.txt": "a.mp4 1\ngone.mp4 2\n"})
    with pytest.raises(sf.BadDataError, match=r"gone\.mp4"):
        convert("videos", tmp_path / "list.txt", tmp_path / "out", workers=1)
    found, report = converted("videos", tmp_path / "list.txt", tmp_path / "out", "label", skip_bad=True)
    assert found == {"a": (1,)} and report.skipped[0].bad


@pytest.mark.parametrize(
    ("train", "test"),
    [("Hammering/v.avi 1\r\n", "HammerThrow/w.avi\r\n"), ("Hammering/v 0 2\n", "HammerThrow/w 1 2\n")],
    ids=["published", "regenerated"],
)
def test_ucf101(tmp_path, train, test):
    lists = {"classInd.txt": "1 Hammering\r\n2 HammerThrow\r\n", "trainlist01.txt": "HammerThrow/w.avi 2\n"}
    tree(tmp_path / "lists", lists | {"trainlist02.txt": train, "testlist02.txt": test})
    options = {
        "root": frame_folders(tmp_path / "in", ["Hammering/v", "HammerThrow/w"]),
        "settings": {"fold": "2"},
    }
    found, _ = converted("frames", tmp_path / "lists", tmp_path / "out", "label", "split", **options)
    assert found == {"Hammering/v": (0, "train"), "HammerThrow/w": (1, "test")}
    assert sf.Shards(tmp_path / "out").classes == ["Hammering", "HammerThrow"]


def test_hmdb51(tmp_path):
    lists = {"run_test_split1.txt": "a_[1].avi 1 \nb.avi 0 \n", "dive_test_split1.txt": "c.avi 2 \n"}
    tree(tmp_path / "lists", lists | {"dive_test_split2.txt": "c.avi 1 \n"})
    source = frame_folders(tmp_path / "in", ["run/a_[1]", "run/b", "dive/c"])
    found, _ = converted("frames", source, tmp_path / "out", "label", "split", metadata=tmp_path / "lists")
    assert found == {"dive/c": (0, "test"), "run/a_[1]": (1, "train"), "run/b": (1, "unused")}


def test_real_mmaction2_lists(tmp_path, corpus):
    lists, root = corpus / "annotations/mmaction2-lists", frame_folders(tmp_path / "in", ["imgs"], frames=5)
    tree(root, ["test.mp4"])

    def labels(format, name, **settings):
        options = {"root": root, "settings": settings, "overwrite": True}
        return converted(format, lists / f"{name}.txt", tmp_path / "out", "label", "class_name", **options)[0]

    classes = str(corpus / "annotations/mmaction2-labels/ucf101/label_map.txt")
    assert labels("videos", "video_test_list", classes=classes) == {"test": (0, "ApplyEyeMakeup")}
    assert labels("frames", "rawframe_test_list", columns="num_frames,label") == {"imgs": (127, None)}
    for name in ("rawframe_test_list", "rawframe_test_list_with_offset", "rawframe_test_list_multi_label"):
        with pytest.raises(sf.UsageError, match="--set columns="):
            labels("frames", name)


def test_several_labels(tmp_path):
    tree(tree(tmp_path, ["a.mp4", "b.mp4"]), {"list.txt": "a.mp4 0 3\nb.mp4 0 2 4\n"})
    settings = {"columns": "labels"}
    found, _ = converted("videos", tmp_path / "list.txt", tmp_path / "out", "labels", settings=settings)
    assert found == {"a": ([0, 3],), "b": ([0, 2, 4],)}


def test_the_docs(tmp_path):
    tree(tmp_path, ["videos/juggling/v1.mp4", "videos/juggling/v2.mp4", "videos/yoga/v3.mp4"])
    captions = "path,caption,split\njuggling/v1.mp4,Three balls,train\nyoga/v3.mp4,A pose,val\n"
    tree(tmp_path, {"captions.csv": captions, "train.csv": "juggling/v1.mp4 0\n"})
    assert run_examples("docs/folders.md", tmp_path)["item"]["caption"] == "Three red balls"
