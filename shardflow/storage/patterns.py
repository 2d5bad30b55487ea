"""Brace patterns, counted before they are expanded."""

import re

from braceexpand import braceexpand

from shardflow.errors import UsageError
from shardflow.storage.urls import redact

MAX_NAMES = 1_000_000
_MAX_DEPTH = 32
_RANGE = re.compile(r"\{(?:(-?\d+)\.\.(-?\d+)|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d+))?\}|[{},]")


def count_names(pattern: str) -> int:
    """How many names a pattern stands for: a sum over alternatives, a product along each."""
    groups = [[0, 1]]  # per open brace: names in its finished alternatives, and in the current one
    for match in _RANGE.finditer(pattern):
        if match[0] == "{":
            groups.append([0, 1])
            if len(groups) > _MAX_DEPTH:
                raise ValueError("braces are nested too deeply")
        elif match[0] not in ",}":
            span = int(match[1]) - int(match[2]) if match[1] else ord(match[3]) - ord(match[4])
            groups[-1][1] *= abs(span) // (int(match[5] or 1) or 1) + 1
        elif match[0] == "}":
            names = sum(groups.pop())
            if not groups:
                raise ValueError("a brace closes before it opens")
            groups[-1][1] *= names
        elif len(groups) > 1:
            groups[-1] = [sum(groups[-1]), 1]
    return groups[0][1]


def expand_braces(pattern: str, room: int) -> list[str]:
    """The pattern's names, of which there may be `room` at most."""
    try:
        if count_names(pattern) <= room:
            return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise UsageError(
            f"Cannot expand the braces in {redact(pattern)}; write them as in shard-{{000..099}}.tar."
        ) from None
    raise UsageError(
        f"{redact(pattern)} brings the number of names over the limit of {MAX_NAMES:,}; narrow it."
    )
