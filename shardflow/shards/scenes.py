"""Which field and view a scene's member holds."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from shardflow.errors import UsageError


class Place(NamedTuple):
    field: str
    view: str | None  # None for a member of the whole scene


class SceneNames:
    """Reads names such as `depth_0a1b.png` by the pattern `depth_*.png`, and a converted `depth.0a1b`.

    Case is ignored, since `webdataset` lowers it. Of two patterns that match, the longer one wins.
    """

    def __init__(self, views: Mapping[str, str] | None, shared: Mapping[str, str] | None) -> None:
        for name, pattern in (views or {}).items():
            if pattern.count("*") != 1:
                raise UsageError(f"the pattern {pattern!r} of {name!r} needs one * where the view's id is.")
        patterns = sorted((views or {}).items(), key=lambda pair: -len(pair[1]))
        self._fields = [name for name, _ in patterns]
        alternatives = ("(.+)".join(map(re.escape, pattern.split("*"))) for _, pattern in patterns)
        self._patterns = None if views is None else re.compile("|".join(alternatives), re.IGNORECASE)
        self._shared = None
        if shared is not None:
            self._shared = {text.lower(): name for name, member in shared.items() for text in (name, member)}

    def place(self, member: str) -> Place | None:
        """None for a member that is not among the views, and not in `shared` if that was given."""
        if self._shared and (name := self._shared.get(member.lower())):
            return Place(name, None)
        if self._patterns and (match := self._patterns.fullmatch(member)) and match.lastindex:
            return Place(self._fields[match.lastindex - 1], match[match.lastindex])
        name, _, view = member.partition(".")
        if view and (self._patterns is None or name in self._fields):
            return Place(name, view)
        return Place(member, None) if self._shared is None else None
