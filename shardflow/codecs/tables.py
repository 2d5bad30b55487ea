"""Tables and JSON, as people and spreadsheets save them."""

import json
import marshal
import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardflow.codecs.delimited import read_delimited, spellings
from shardflow.errors import UsageError
from shardflow.storage import Location, Storage, redact

Names = Collection[str]
Row = dict[str, Any]

_JSON_LINES, _PARQUET = ("jsonl", "ndjson"), ("parquet", "pq")
_BATCH_ROWS = 1 << 14
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|$)")
_WORKBOOKS = ("xlsx", "xlsm", "xls", "ods", "numbers")


def read_table(path: Location, *, text: Names = (), known: Names = ()) -> list[dict[str, Any]]:
    """The rows of a JSON, JSONL or Parquet file; any other file is read as CSV or TSV.

    Columns named in `text` or `known` are found however their names are capitalised. In a CSV, a column
    of numbers or of true and false is parsed unless it is in `text`, and an empty cell is None.
    """
    return list(iter_table(path, text=text, known=known)[1])


def iter_table(path: Location, *, text: Names = (), known: Names = ()) -> tuple[list[str], Iterator[Row]]:
    """`read_table`'s columns, and its rows, of which few are held as dicts at a time."""
    if _extension(path) not in ("json", *_JSON_LINES):
        table = read_columns(path, text=text, known=known)
        return table.column_names, _emptied(table.to_batches(_BATCH_ROWS))
    packed, columns = deque[bytes](), dict[str, Any]()
    for row in _json_rows(path):
        packed.append(marshal.dumps(row))
        columns |= row
    names = spellings(columns, [*text, *known])
    rows = (marshal.loads(packed.popleft()) for _ in range(len(packed)))
    if any(name != spelled for name, spelled in names.items()):
        rows = ({names[name]: value for name, value in row.items()} for row in rows)
    return list(names.values()), rows


def _emptied(batches: list[pa.RecordBatch]) -> Iterator[Row]:
    batches.reverse()
    while batches:
        yield from batches.pop().to_pylist()
        pa.default_memory_pool().release_unused()


def read_columns(
    path: Location, *, text: Names = (), known: Names = (), storage: Storage | None = None
) -> pa.Table:
    """`read_table` as an Arrow table, for millions of rows."""
    extension = _extension(path)
    if extension in _WORKBOOKS:
        raise UsageError(f"{_shown(path)} is a workbook; save the sheet as CSV UTF-8.")
    with _opened(path, storage) as file:
        if extension in _PARQUET:
            table = pq.ParquetFile(file).read()
        elif extension == "json" or extension in _JSON_LINES:
            table = _json_columns(path, storage)
        else:
            return read_delimited(file, _shown(path), text, known)
    return table.rename_columns(list(spellings(table.column_names, [*text, *known]).values()))


def read_json(path: Location) -> Any:
    return _parse(_read_text(path), path)


def holds_json_key(path: Location, name: str) -> bool:
    """Whether the file is one object with an object under `name`, as opposed to a table."""
    try:
        document = read_json(path)
    except UsageError:
        return False  # an object on each line, or damage that reading it as a table reports
    return isinstance(document, dict) and isinstance(document.get(name), dict)


def read_lines(path: Location, storage: Storage | None = None) -> list[tuple[int, str]]:
    """The number and stripped text of each line that is not blank."""
    return [(number, line.strip()) for number, line in _lines(_read_text(path, storage))]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return (
        (number, line) for number, found in enumerate(_LINE.finditer(text), 1) if (line := found[1]).strip()
    )


def clean_path(cell: Any) -> str:
    """A path as it was typed in a table, with forward slashes and no leading `./`."""
    path = str(cell).strip().replace("\\", "/")
    return re.sub(r"^(\./+)+", "", path) if path.startswith("./") else path


def _extension(path: Location) -> str:
    return _shown(path).partition("?")[0].rpartition(".")[2].lower()


def _shown(path: Location) -> str:
    return redact(os.fspath(path))


@contextmanager
def _opened(path: Location, storage: Storage | None = None) -> Iterator[BinaryIO]:
    try:
        with (storage or Storage()).open(path) as file:
            yield file
    except UnicodeDecodeError:
        raise UsageError(f"{_shown(path)} is not UTF-8 text; save it as UTF-8.") from None
    except pa.ArrowException as error:
        raise UsageError(f"{_shown(path)} cannot be read as a table: {error}.") from None


def _read_text(path: Location, storage: Storage | None = None) -> str:
    with _opened(path, storage) as file:
        data = file.read()
        return data.decode(json.detect_encoding(data))


def _parse(text: str, path: Location, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise UsageError(f"{_shown(path)} is empty.") from None
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{_shown(path)} is not valid JSON at {place}: {error.msg}.") from None
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{_shown(path)} cannot be read as JSON: {error}.") from None


def _json_rows(path: Location, storage: Storage | None = None) -> Iterator[Row]:
    """A list of objects, or an object on each line. Files of either kind go by either extension."""
    text = _read_text(path, storage)
    if re.match(r"\s*\{.*\}[ \t]*(\r|\n|$)", text):
        rows: Any = (_parse(line, path, number) for number, line in _lines(text))
    elif not isinstance(rows := _parse(text, path), list):
        rows = [None]
    for row in rows:
        if not isinstance(row, dict):
            raise UsageError(
                f"{_shown(path)} is not a table; give a list of objects, or one object on each line."
            )
        yield row


def _json_columns(path: Location, storage: Storage | None) -> pa.Table:
    rows, columns = list(_json_rows(path, storage)), {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = pa.array([row.get(name) for row in rows])
        except (pa.ArrowException, OverflowError):
            raise UsageError(f"The column {name!r} of {_shown(path)} mixes types; give it one.") from None
    return pa.table(columns)
