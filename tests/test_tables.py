import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.codecs.delimited import read_delimited
from shardflow.codecs.tables import clean_path, read_json, read_table
from shardflow.shards.writer import Sample
from tests.datasets import picture, write_dataset
from tests.videos import moving_frames

ROWS = [
    {"path": "a b.mp4", "id": "007", "caption": "one, two", "score": 0.5, "label": 3, "ok": True},
    {"path": "é.mp4", "id": "12", "caption": None, "score": 2.0, "label": 0, "ok": False},
]
CLEAN = 'path,id,caption,score,label,ok\na b.mp4,007,"one, two",0.5,3,true\né.mp4,12,,2,0,false\n'
SEMICOLONS = "path;id;caption;score;label;ok\na b.mp4;007;one, two;0,5;3;TRUE\né.mp4;12;;2;0;FALSE\n"


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("0,5", "0.5").replace(";", "\t"),
        "Clips, spring 2024\n\n" + CLEAN,
        "Clips;;;;;\n;;;;;\n" + SEMICOLONS,
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("path,id,", " path , id, "),
        CLEAN + CLEAN.splitlines()[0],
        "".join(f"{n},{line}\n" for n, line in zip(["", 0, 1], CLEAN.splitlines(), strict=True)),
    ],
)
@pytest.mark.parametrize("known", [(), ["path"]])
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text, known):
    assert repr(read_table(saved(tmp_path, "t.csv", text), known=known)) == repr(ROWS)


def test_other_formats_read_the_same(tmp_path):
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet") == ROWS
    assert read_table(saved(tmp_path, "t.jsonl", "\ufeff" + lines)) == ROWS
    assert read_table(saved(tmp_path, "lines.json", lines)) == ROWS
    assert read_table(saved(tmp_path, "T.JSON", json.dumps(ROWS, indent=1).encode("utf-16"))) == ROWS


def test_known_columns_are_found_in_any_case_and_text_stays_text(tmp_path):
    table = saved(tmp_path, "t.csv", "Image Path,Other,Hash\n12,1,316540519e5\n")
    assert read_table(table, text=["image_path"]) == [{"image_path": "12", "Other": 1, "Hash": "316540519e5"}]
    assert clean_path(" .\\a b\\c.jpg") == "a b/c.jpg"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.json", " ", "is empty"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "path,caption\na,b\nc,d, e\n", "Line 3 .* 3 cells"),
        ("t.csv", "path,caption\na,b, c\nc,d, e\nf,g, h\n", "Line 2 .* 3 cells"),
        ("t.csv", 'path,caption\na,"b\nc,d\n', "Line 2 .* quotes"),
        ("t.csv", "path,path\na,b\n", "two columns"),
        ("t.jsonl", '{"a": 1}\n{"a": }\n', "line 2, column 7"),
        ("t.json", "[1, 2]", "not a table"),
        ("t.json", "[" * 100_000, "JSON"),
        ("t.parquet", CLEAN, "cannot be read"),
        ("t.xlsx", "PK", "workbook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_tables_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(sf.UsageError, match=message):
        read_table(saved(tmp_path, name, content), known=["path"])


def test_gaps_among_numbers_are_empty_and_other_oddities_are_named(tmp_path, caplog):
    table = saved(tmp_path, "t.csv", "a;b;c\n1;0,5;none\n#DIV/0!;1.250;NA\nNaN;2,5;some\n")
    columns = list(zip(*(row.values() for row in read_table(table)), strict=True))
    assert columns == [(1, None, None), ("0,5", "1.250", "2,5"), ("none", "NA", "some")]
    assert "Column 'b'" in caplog.text and "'1.250'" in caplog.text


def test_json_errors_name_the_place(tmp_path):
    with pytest.raises(sf.UsageError, match="line 2"):
        read_json(saved(tmp_path, "t.json", '{"a": 1,\n "b": x}'))


@given(
    rows=st.lists(st.tuples(*[st.text('ab1 ,;\t"\n|é').map(lambda text: f"x{text}y")] * 2), max_size=8),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives(rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("key", "caption"), *rows])
    table = read_delimited(io.BytesIO(text.getvalue().encode()), "t.csv", ["key"], ())
    assert [(row["key"], row["caption"]) for row in table.to_pylist()] == rows


@pytest.mark.parametrize("before", [[], [sf.Map(dict)]], ids=["planned", "eager"])
def test_to_pil_keeps_every_number(tmp_path, before):
    frames = moving_frames(3, 16, 24)
    depth = np.resize(np.array([0, 255, 256, 65535], np.uint16), (16, 24))
    fields = {"video": [*map(picture, frames)], "depth": picture(depth), "ids": picture(frames[0, ..., 0])}
    kinds = {"video": "picture/time", "depth": "depth", "ids": "id_map"}
    url = write_dataset(tmp_path, [Sample("a", fields, kinds=kinds)])
    (item,) = sf.Pipeline(sf.Shards(url), sf.Decode(), *before, sf.ToPIL())
    assert [image.mode for image in (*item["video"], item["depth"], item["ids"])] == [
        *["RGB"] * 3,
        "I;16",
        "L",
    ]
    assert np.array_equal(np.stack(item["video"]), frames)
    assert np.array_equal(item["depth"], depth) and np.array_equal(item["ids"], frames[0, ..., 0])
