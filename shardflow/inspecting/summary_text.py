"""A dataset's summary, laid out for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardflow.inspecting.summary import Summary
from shardflow.wording import aligned, count, format_size, number, one_line

_SHOWN_VALUES = 8
_SHOWN_ROWS = 40
_BAR_CELLS = 24
_NAME_CELLS = 40
_SPREAD = ("min", "p05", "median", "p95", "max")


def summary_text(summary: Summary) -> str:
    held = f"{count(summary['samples'], 'sample')} in {count(summary['shards'], 'shard')}"
    keys = ", ".join(one_line(key, _NAME_CELLS) for key in summary["first_keys"])
    head = [f"{one_line(summary['url'], 200)}: {held} ({format_size(summary['bytes'])})"]
    sections = [head + ([f"First keys: {keys}"] if keys else []), *_sections(summary)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _sections(summary: Summary) -> Iterator[list[str]]:
    columns, samples = summary["columns"], summary["samples"]
    fields = [(name, field["kind"], ", ".join(field["formats"])) for name, field in summary["fields"].items()]
    yield _table(("Field", "kind", "stored as"), fields)
    numbers = [
        (name, *(number(column[part]) for part in _SPREAD), _missing(column))
        for name, column in columns.items()
        if "min" in column
    ]
    yield _table(("Column", "min", "5%", "median", "95%", "max", "missing"), numbers)
    tallied = {name: column["counts"] for name, column in columns.items() if _is_label(name, column)}
    texts = [
        (name, _distinct(column.get("counts")), _missing(column), str(column["examples"][0]))
        for name, column in columns.items()
        if "examples" in column and name not in tallied
    ]
    yield _table(("Column", "distinct", "missing", "example"), texts)
    yield _bars("Resolution (width x height)", summary["resolutions"] or [], samples)
    for name, counts in list(tallied.items())[:_SHOWN_ROWS]:
        classes = dict(enumerate(summary["classes"] or ())) if name == "label" else {}
        named = [(f"{value} {classes[value]}" if value in classes else value, n) for value, n in counts]
        yield _bars(name, named, samples, columns[name]["missing"])


def _is_label(name: str, column: Summary) -> bool:
    """Whether its values repeat enough for their counts to say something."""
    counts = column.get("counts")
    if not counts or name == "label":
        return bool(counts)
    few = "min" not in column or len(counts) <= _SHOWN_VALUES
    return few and len(counts) > 1 and 2 * len(counts) <= sum(n for _, n in counts)


def _missing(column: Summary) -> str:
    return f"{column['missing']:,}" if column["missing"] else ""


def _distinct(counts: Sequence[Any] | None) -> str:
    return "too many to count" if counts is None else f"{len(counts):,}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    shown = [[one_line(cell, _NAME_CELLS) for cell in row] for row in rows[:_SHOWN_ROWS]]
    more = [f"  and {len(rows) - len(shown):,} more; --json has them all"] if len(rows) > len(shown) else []
    return aligned([head, *([f"  {name}", *rest] for name, *rest in shown)], "") + more


def _bars(title: str, counts: Sequence[tuple[Any, int]], samples: int, missing: int = 0) -> list[str]:
    if not counts:
        return []
    shown, rest = counts[:_SHOWN_VALUES], counts[_SHOWN_VALUES:]
    rows = [
        (one_line(value, _NAME_CELLS), n, "#" * max(round(_BAR_CELLS * n / shown[0][1]), 1))
        for value, n in shown
    ]
    if rest:
        rows.append((count(len(rest), "other"), sum(n for _, n in rest), f"the rarest has {rest[-1][1]:,}"))
    if missing:
        rows.append(("(missing)", missing, ""))
    width = len(f"{samples:,}")
    lines = aligned((name, f"{n:>{width},}", f"{n / samples:>6.1%}", bar) for name, n, bar in rows)
    return [f"{one_line(title, _NAME_CELLS)}: {count(len(counts), 'value')}", *lines]
