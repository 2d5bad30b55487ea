"""A table of captions, labels or splits, with its rows found by a sample's key or path."""

import json
import os
import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import Any

from shardflow.codecs.delimited import spellings
from shardflow.codecs.tables import clean_path, holds_json_key, read_lines, read_table
from shardflow.convert import label_lists
from shardflow.convert.label_lists import MEDIA_EXTENSION, Row
from shardflow.convert.reader import Options
from shardflow.errors import UsageError
from shardflow.sample import KEY

# In order of preference.
_KEY_COLUMNS = [
    *(KEY, "key", "path", "file_path", "filepath", "video_path", "image_path", "file_name", "filename"),
    *("file", "video", "image", "video_name", "video_id", "videoid", "image_id", "youtube_id", "id", "name"),
]
_TEXT_COLUMNS = ["caption", "prompt", "text", "split", "class_name"]
_KNOWN_COLUMNS = ["label", "fps", "time_start", "time_end"]
_NOT_LISTS = (".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xls", ".ods")


class MetadataTable:
    """From a table, a label list or a folder of lists. With `classes`, text labels are class names."""

    def __init__(self, path: Path, options: Options, *, classes: bool) -> None:
        self.path, self._options = path, options
        self.rows: dict[str, Row] = {}  # by the name that the table gives
        self._stems: dict[str, str | None] = {}  # names without their extension; None if several have it
        files = label_lists.lists_in(path, options) if path.is_dir() else [path]
        for file in files:
            self._add(file, *self._read(file, named_split=path.is_dir()))
        if not self.rows:
            raise UsageError(f"{path} has no rows; check the file.")
        if classes:
            self._number_classes()
        self.has_labels = any("label" in row or "labels" in row for row in self.rows.values())

    def find(self, path: str, extension: str) -> str | None:
        """The name of the row that is the longest ending of `path`, a sample's path without extension."""
        path = unicodedata.normalize("NFC", path)  # macOS spells accents in file names another way
        while path:
            for name in (path + extension, path):
                if name in self.rows:
                    return name
            if path in self._stems:
                if self._stems[path] is None:
                    raise UsageError(f"{self.path} lists {path!r} with several extensions; keep one.")
                return self._stems[path]
            path = path.partition("/")[2]
        return None

    def _read(self, file: Path, *, named_split: bool) -> tuple[list[Row], str]:
        """The rows, and the column that names their samples."""
        options, suffix = self._options, file.suffix.lower()
        keys = [options.settings["join"]] if "join" in options.settings else _KEY_COLUMNS
        lines = [] if suffix in _NOT_LISTS or _has_header(file, keys) else read_lines(file)
        if lines and label_lists.looks_like_list(lines):
            rows, key, named_split = label_lists.read_list(file, lines, options), "path", True
        elif suffix == ".json" and holds_json_key(file, "annotation"):
            rows, key, named_split = label_lists.read_annotation(file, options), "path", True
        else:
            rows = read_table(file, text=[*keys, *_TEXT_COLUMNS], known=_KNOWN_COLUMNS)
            columns = dict.fromkeys(name for row in rows for name in row)
            key = next((name for name in keys if name in columns), "")
            if rows and not key:
                raise UsageError(
                    f"{file} has no column {' or '.join(keys[:3])}; "
                    f"choose one of {', '.join(list(columns)[:20])} with --set join=COLUMN."
                )
        if named_split and (split := label_lists.split_of(file)):
            for row in rows:
                row.setdefault("split", split)
        return rows, key

    def _add(self, file: Path, rows: list[Row], key: str) -> None:
        rows.reverse()  # and emptied as it is read, so that each row is held once
        for number in range(1, len(rows) + 1):
            row = rows.pop()
            if row.get(key) in (None, ""):
                self._options.reject(f"row {number} of {file}", f"it has no {key}")
                continue
            name = _name(row, key)
            if name.startswith("../"):
                name = os.path.normpath((self._options.root or file.parent) / name)
            row = {
                column: _as_json(value)
                for column, value in row.items()
                if value is not None and column != key
            }
            if self.rows.setdefault(name, row) != row:
                differing = next(c for c in row | self.rows[name] if row.get(c) != self.rows[name].get(c))
                raise UsageError(
                    f"{file} lists {name!r} again, with another {differing.strip('_')}; "
                    "keep one row for each sample, with a JSON list if it has several values."
                )
            if (stem := MEDIA_EXTENSION.sub("", name)) != name and self._stems.setdefault(stem, name) != name:
                self._stems[stem] = None

    def _number_classes(self) -> None:
        labelled = [row for row in self.rows.values() if "label" in row]
        names = sorted({str(row["label"]) for row in labelled if isinstance(row["label"], str | int | float)})
        words = [name for name in names if not re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.0)?", name)]
        if not words:  # pandas writes 3 as 3.0 where a column has gaps, and some tools put it in quotes
            for row in (row for row in labelled if isinstance(row["label"], str | float)):
                row["label"] = int(str(row["label"]).removesuffix(".0"))
        elif named := [row for row in labelled if isinstance(row["label"], str)]:
            if 2 * len(words) <= len(names):
                raise UsageError(
                    f"the labels in {self.path} are numbers, but one is {words[0]!r}; correct it."
                )
            labels = self._options.labels(sorted({row["label"] for row in named}))
            for row in named:
                row |= {"label": labels[row["label"]], "class_name": row["label"]}


def _has_header(path: Path, keys: list[str]) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:  # reading it in earnest reports bad text
        cells = [cell.strip('" ') for cell in re.split(r"[,;\t|\n]", "".join(islice(file, 20)))]
    return not set(spellings(cells, keys).values()).isdisjoint(keys)


def _name(row: Row, key: str) -> str:
    times = row.get("time_start"), row.get("time_end")
    if key == "youtube_id" and all(isinstance(time, int) for time in times):
        return "{}_{:06d}_{:06d}".format(row[key], *times)  # as Kinetics names its files
    return unicodedata.normalize("NFC", clean_path(row[key]).rstrip("/"))


def _as_json(value: Any) -> Any:
    """Parquet also has dates and decimals, which become text."""
    return value if isinstance(value, (str, int, float)) else json.loads(json.dumps(value, default=str))
