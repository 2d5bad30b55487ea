"""Byte ranges and sizes."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Protocol

from shardflow.errors import BadDataError, UsageError
from shardflow.storage.urls import redact

Range = tuple[int, int]  # [start, stop)


class Read(Protocol):
    """A range on its way."""

    def result(self) -> bytes: ...

    def done(self) -> bool: ...

    def cancel(self) -> bool: ...


def cut_short(url: str, stop: int) -> BadDataError:
    return BadDataError(
        f"{redact(url)} ends before byte {stop}: it was cut short or replaced, so restore or reindex it."
    )


def merge_ranges(ranges: Iterable[Range], *, gap: int, limit: int) -> list[Range]:
    """The sorted union, with ranges at most `gap` apart joined while the result is within `limit` bytes.

    Every input lies wholly inside one output, so ranges that overlap are joined whatever the limit.
    """
    union: list[Range] = []
    for start, stop in sorted(ranges):
        if union and start < union[-1][1]:
            union[-1] = (union[-1][0], max(union[-1][1], stop))
        else:
            union.append((start, stop))
    merged: list[Range] = []
    for start, stop in union:
        if merged and start - merged[-1][1] <= gap and stop - merged[-1][0] <= limit:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return merged


def parse_size(size: str | int) -> int:
    """Bytes in a size such as 4096, "512MB" (powers of 1000) or "1.5GiB" (powers of 1024)."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if match:
        power = "KMGT".index(match[2]) + 1 if match[2] else 0
        if count := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise UsageError(f"{size!r} is not a size; write a positive one such as 4096, 512MB or 1.5GiB.")
