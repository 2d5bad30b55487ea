"""A table of captions, labels or splits, with its rows found by a sample's key or path."""

import json
import marshal
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from shardflow.codecs.delimited import spellings
from shardflow.codecs.tables import Row, clean_path, holds_json_key, iter_table, read_lines
from shardflow.convert import label_lists
from shardflow.convert.label_lists import MEDIA_EXTENSION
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
_SCALARS = (str, int, float)
_NOT_LISTS = (".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xls", ".ods")


class MetadataTable:
    """From a table, a label list or a folder of lists. With `classes`, text labels are class names."""

    def __init__(self, path: Path, options: Options, *, classes: bool) -> None:
        self.path, self._options, self._classes = path, options, classes
        self.numbers: dict[str, int] = {}  # of the rows, by the name that the table gives
        self.has_labels = False
        # Rows lie packed, since as dicts they take several times the memory.
        self._packed, self._edges = bytearray(), array("Q", [0])
        self._extensions: set[str] = set()  # of media, among the names
        self._depth = 0  # the most slashes in a name
        self._labels: dict[tuple[type, Any], Row] = {}  # each label, and the columns that take its place
        files = label_lists.lists_in(path, options) if path.is_dir() else [path]
        for file in files:
            self._add(file, *self._read(file, named_split=path.is_dir()))
        if not self.numbers:
            raise UsageError(f"{path} has no rows; check the file.")
        if classes:
            self._number_classes()

    def find(self, path: str, extension: str) -> str | None:
        """The name of the row that is the longest ending of `path`, a sample's path without extension."""
        path = unicodedata.normalize("NFC", path)  # macOS spells accents in file names another way
        path = "/".join(path.split("/")[-1 - self._depth :])
        while path:
            for name in (path + extension, path):
                if name in self.numbers:
                    return name
            if names := [path + other for other in self._extensions if path + other in self.numbers]:
                if len(names) > 1:
                    raise UsageError(f"{self.path} lists {path!r} with several extensions; keep one.")
                return names[0]
            path = path.partition("/")[2]
        return None

    def row(self, number: int) -> Row:
        row = marshal.loads(self._packed[self._edges[number] : self._edges[number + 1]])
        if isinstance(label := row.get("label"), _SCALARS):
            row |= self._labels.get((type(label), label), {})
        return row

    def _read(self, file: Path, *, named_split: bool) -> tuple[Iterable[Row], str, str | None]:
        """The rows, the column that names their samples, and the split that the file is named after."""
        options, suffix = self._options, file.suffix.lower()
        keys = [options.settings["join"]] if "join" in options.settings else _KEY_COLUMNS
        lines = [] if suffix in _NOT_LISTS or _has_header(file, keys) else read_lines(file)
        split = label_lists.split_of(file)
        if lines and label_lists.looks_like_list(lines):
            return label_lists.read_list(file, lines, options), "path", split
        if suffix == ".json" and holds_json_key(file, "annotation"):
            return label_lists.read_annotation(file, options), "path", split
        columns, rows = iter_table(file, text=[*keys, *_TEXT_COLUMNS], known=_KNOWN_COLUMNS)
        key = next((name for name in keys if name in columns), "")
        if not key and next(rows, None) is not None:
            raise UsageError(
                f"{file} has no column {' or '.join(keys[:3])}; "
                f"choose one of {', '.join(columns[:20])} with --set join=COLUMN."
            )
        return rows, key, split if named_split else None

    def _add(self, file: Path, rows: Iterable[Row], key: str, split: str | None) -> None:
        for line, row in enumerate(rows, 1):
            if row.get(key) in (None, ""):
                self._options.reject(f"row {line} of {file}", f"it has no {key}")
                continue
            if split:
                row.setdefault("split", split)
            name = _name(row, key)
            if self._classes and isinstance(label := row.get("label"), str):
                row["label"] = unicodedata.normalize("NFC", label.strip()) or None
            if name.startswith("../"):
                name = os.path.normpath((self._options.root or file.parent) / name)
            row = {
                column: value if isinstance(value, _SCALARS) else _as_json(value)
                for column, value in row.items()
                if value is not None and column != key
            }
            if name not in self.numbers:
                self._keep(name, row)
            elif (known := self.row(self.numbers[name])) != row:
                differing = next(c for c in row | known if row.get(c) != known.get(c))
                raise UsageError(
                    f"{file} lists {name!r} again, with another {differing.strip('_')}; "
                    "keep one row for each sample, with a JSON list if it has several values."
                )

    def _keep(self, name: str, row: Row) -> None:
        self.numbers[name] = len(self.numbers)
        self._packed += marshal.dumps(row)
        self._edges.append(len(self._packed))
        if (depth := name.count("/")) > self._depth:
            self._depth = depth
        if (ending := name[name.rfind(".") :]) not in self._extensions and MEDIA_EXTENSION.match(ending):
            self._extensions.add(ending)
        if "label" in row or "labels" in row:
            self.has_labels = True
            if isinstance(label := row.get("label"), _SCALARS):
                self._labels[type(label), label] = {}

    def _number_classes(self) -> None:
        names = sorted({str(label) for _, label in self._labels})
        words = [name for name in names if not re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.0)?", name)]
        if not words:  # pandas writes 3 as 3.0 where a column has gaps, and some tools put it in quotes
            for (_, label), columns in self._labels.items():
                columns["label"] = int(str(label).removesuffix(".0"))
        elif named := sorted(label for kind, label in self._labels if kind is str):
            if 2 * len(words) <= len(names):
                raise UsageError(
                    f"the labels in {self.path} are numbers, but one is {words[0]!r}; correct it."
                )
            spelled: dict[str, str] = {}
            for name in named:
                plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
                if (other := spelled.setdefault(plain, name)) != name:
                    self._options.warn(f"{self.path.name} has both {other!r} and {name!r}, as two classes.")
            labels = self._options.labels(named)
            for name in named:
                self._labels[str, name] = {"label": labels[name], "class_name": name}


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
    return json.loads(json.dumps(value, default=str))
