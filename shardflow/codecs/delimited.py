"""CSV and TSV: finding the separator and the header, and giving each column a type."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.errors import UsageError

_log = logging.getLogger("shardflow")
_SEPARATORS = ",;\t|"
_HEAD_LINES, _BATCH_ROWS = 50, 1 << 13
# No leading zeros, and no more digits than the type keeps: 007 and long ids stay text.
_INTEGER = r"^-?(0|[1-9]\d{0,17})$"
_DECIMAL = r"^-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+|\d(\.\d+)?[eE][-+]\d{1,3}|\d\.\d+[eE]\d{1,2}|[iI]nf)$"
_MISSING = (
    r"(?i)^(nan|n/?a|null|none|#n/a|#[a-z/0]+[!?])$"  # among numbers; the last are spreadsheets' errors
)


def spellings(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Each name, or the known name that it is apart from case and spacing."""
    names = list(names)
    absent = {_plain(name): name for name in known if name not in names}
    return {name: name if name in known else absent.pop(_plain(name), name) for name in names}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_delimited(file: BinaryIO, name: str, text: Collection[str], known: Collection[str]) -> pa.Table:
    lines = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    head, known = list(islice(lines, _HEAD_LINES)), [*text, *known]
    if not any(line.strip(_SEPARATORS + " \r\n") for line in head):
        raise UsageError(f"{name} is empty.")
    _, separator, start = max(
        (_header(head, each, known) for each in _SEPARATORS), key=lambda found: found[0]
    )
    rows = _rows(chain(head[start:], lines), separator, name, start)
    header = next(rows)
    if repeated := [cell for cell, count in Counter(header).items() if cell and count > 1]:
        raise UsageError(f"{name} has two columns named {repeated[0]!r}; rename one.")
    chunks: list[list[pa.Array]] = [[] for _ in header]
    while batch := list(islice(rows, _BATCH_ROWS)):
        for column, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            values = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
            column.append(pc.if_else(pc.equal(values, ""), None, values))
    names, columns = spellings(filter(None, header), known), {}
    for cell, column in zip(header, chunks, strict=True):
        if cell:  # pandas writes its row numbers under no name
            values = pa.chunked_array(column, pa.string())
            columns[names[cell]] = (
                values if names[cell] in text else _typed(values, separator, f"Column {cell!r} of {name}")
            )
    return pa.table(columns)


def _header(head: list[str], separator: str, known: Collection[str]) -> tuple[tuple[int, ...], str, int]:
    """How well a separator suits the first lines, and the line on which it puts the header."""
    reader, rows, start = csv.reader(head, delimiter=separator, skipinitialspace=True), [], 0
    try:
        for row in reader:
            if filled := [_plain(cell) for cell in row if cell.strip()]:
                rows.append((start, len(row), filled))
            start = reader.line_num
    except csv.Error:
        pass  # reading the table reports it
    if not rows:
        return (), separator, 0
    width, votes = Counter(width for _, width, _ in reversed(rows)).most_common(1)[0]
    # Above the header may stand a title, alone on its line or padded to the table's width.
    fullest = max(len(filled) for _, _, filled in rows)
    wide = [row for row in rows if row[1] >= width and len(row[2]) >= max(min(fullest, 2), fullest - 1)]
    plain = set(map(_plain, known))
    named = [row for row in rows[:10] if plain.intersection(row[2])]
    start, columns, _ = (named or wide or rows)[0]
    return (bool(named), width > 1, votes, -start, columns), separator, start


def _rows(lines: Iterable[str], separator: str, name: str, skipped: int) -> Iterator[list[str]]:
    """The header, then each row that is not blank, at the header's width."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        while not header[-1]:
            header.pop()
        yield header
        width, line = len(header), skipped + reader.line_num + 1
        for row in reader:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise UsageError(
                        f"Line {line} of {name} has {len(row)} cells, but the header has {width}; "
                        f"put quotes around a value that contains {separator!r}."
                    )
                row = row[:width] + [""] * (width - len(row))
            if "".join(row).strip() and row != header:  # joined files repeat their header
                yield row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"Line {line} of {name} cannot be read ({error}); check its quotes.") from None


def _typed(values: pa.ChunkedArray, separator: str, column: str) -> pa.ChunkedArray:
    if pc.all(_matching(values, "(?i)^(true|false)$")).as_py():
        return pc.equal(pc.utf8_lower(values), "true")
    numbers = pc.if_else(_matching(values, _MISSING), None, values)
    if pc.all(_matching(numbers, _INTEGER)).as_py():
        return numbers.cast(pa.int64())
    # Spreadsheets separate cells with semicolons where the comma is the decimal mark. A point then groups.
    if separator == ";" and pc.any(pc.match_substring(numbers, ",")).as_py():
        numbers = pc.replace_substring(pc.replace_substring(numbers, ".", " "), ",", ".")
    fits = _matching(numbers, _DECIMAL)
    if pc.all(fits).as_py():
        return numbers.cast(pa.float64())
    if (pc.mean(fits).as_py() or 0) > 0.5:
        odd = values.filter(pc.invert(fits))
        if len(odd := odd.filter(pc.invert(pc.ascii_is_alnum(odd)))):  # 007 and 3f2a are ids
            _log.warning(f"{column} is read as text, since {odd[0].as_py()!r} is not a plain number.")
    return values


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, pattern)
