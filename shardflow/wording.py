"""Text for people, in which users' keys, captions and paths stay text."""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal as format_size

__all__ = ["aligned", "count", "format_size", "harmless", "number", "one_line"]

# Control codes, undecodable bytes, and the marks that break a line or turn the rest of it around.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """The text with control codes and undecodable bytes spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: object, width: int) -> str:
    """Harmless, without line breaks, and cut to at most `width` cells of a terminal."""
    line = harmless(str(text)[: 4 * width]).replace("\n", "\\n").replace("\t", "\\t")
    return line if cell_len(line) <= width else f"{set_cell_size(line, width - 3)}..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    """Whole from 100 up, and to three digits below that."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def aligned(rows: Iterable[Sequence[str]], indent: str = "  ") -> list[str]:
    """Lines in which the cells stand in columns. Every row has the same number of cells."""
    table = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [(indent + "  ".join(map(set_cell_size, row, widths))).rstrip() for row in table]


def first_of(name: str, total: int) -> str:
    """Stands for a list of so many names."""
    return f"{name!r} and {total - 1:,} more" if total > 1 else repr(name)
