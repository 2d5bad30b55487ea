"""Quality gates on a sample's metadata: `--set min.score=0.8`, `max.blur=3`, `equal.status=ok`."""

import math
from collections.abc import Mapping
from typing import Any

from shardflow.convert.reader import Settings
from shardflow.errors import UsageError


class Gates:
    def __init__(self, settings: Settings) -> None:
        self._gates = []
        for setting in settings:
            test, _, name = setting.partition(".")
            if name and test in ("min", "max", "equal"):
                bound = settings[setting]
                if test != "equal" and math.isnan(_number(bound)):
                    raise UsageError(f"--set {setting}={bound} needs a number, such as 0.8.")
                self._gates.append((test, name, bound))

    @property
    def names(self) -> list[str]:
        return [name for _, name, _ in self._gates]

    def failures(self, metadata: Mapping[str, Any]) -> list[str]:
        """Why the sample does not pass. A gate is failed by a value that is missing."""
        reasons = (_failure(test, name, bound, _find(metadata, name)) for test, name, bound in self._gates)
        return [reason for reason in reasons if reason]


def _failure(test: str, name: str, bound: str, value: Any) -> str | None:
    if value is None:
        return f"its metadata has no {name}"
    if test == "equal":
        same = str(value).strip().casefold() == bound.casefold() or _number(value) == _number(bound)
        return None if same else f"{name} is {value}, not {bound}"
    if math.isnan(number := _number(value)):
        return f"{name} is {value!r}, not a number"
    if test == "min":
        return f"{name} is {value}, below {bound}" if number < float(bound) else None
    return f"{name} is {value}, above {bound}" if number > float(bound) else None


def _find(metadata: Any, name: str) -> Any:
    """`quality.iou` is a key, or `iou` within `quality`."""
    if not isinstance(metadata, Mapping):
        return None
    outer, _, inner = name.partition(".")
    return metadata[name] if name in metadata else _find(metadata.get(outer), inner)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
