"""What a reader is given, and what it yields.

A reader is a generator, `read(source, options)`. It runs in one process before anything is written, so it
lists files and parses annotations but opens no media. Heavy work for one sample goes in a `Deferred`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from shardflow.errors import BadDataError, UsageError
from shardflow.sample import Kinds
from shardflow.shards.writer import Sample


@dataclass
class Deferred:
    """A sample that is made in a worker. `build` raises BadDataError or OSError if its sources are bad."""

    key: str
    build: Callable[[], Sample]  # pickled, so a `functools.partial` with small arguments suits
    sources: Sequence[Path]  # the files that `build` reads; a change in one is noticed on resuming
    kinds: Kinds  # of the sample that `build` returns
    size: int | None = None  # roughly, in bytes; by default that of `sources`
    metadata: dict[str, Any] = field(default_factory=dict)  # laid over the built sample's


class Skipped(NamedTuple):
    name: str  # a key or a file
    reason: str
    bad: bool  # unreadable, as opposed to left out on purpose


class Settings(Mapping[str, str]):
    """The `--set name=value` options. One that the reader never asks for by name is an error."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self._values = dict(values or {})
        self._asked: set[str] = set()

    def __getitem__(self, name: str) -> str:
        self._asked.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def refuse_unknown(self) -> None:
        if unknown := sorted(self._values.keys() - self._asked):
            known = ", ".join(sorted(self._asked)) or "none"
            raise UsageError(f"{unknown[0]!r} is not a setting of this format, which takes {known}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The user's options for a reader, and the reader's way to report back."""

    root: Path | None = None  # where the relative paths in an annotation file start
    metadata: Path | None = None  # a table to join
    fps: Fraction | None = None
    settings: Settings = field(default_factory=Settings)
    dest: Path | None = None  # a local destination, which must not be read as input
    skip_bad: bool = False
    optimize: bool = False  # the reader need not keep source bytes as they are
    info: dict[str, Any] = field(default_factory=dict)  # JSON for the manifest; appending starts from the old
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed when the conversion ends

    def labels(self, class_names: Iterable[str]) -> dict[str, int]:
        """Number the classes in the order given, after any that the dataset already has."""
        self.info["classes"] = list(dict.fromkeys([*self.info.get("classes", []), *class_names]))
        return {name: label for label, name in enumerate(self.info["classes"])}

    def reject(self, name: str | Path, reason: str) -> None:
        """Report a bad sample. This raises unless the user passed `--skip-bad`."""
        if not self.skip_bad:
            raise bad_source(str(name), reason)
        self.skipped.append(Skipped(str(name), reason, bad=True))

    def drop(self, name: str | Path, reason: str) -> None:
        """Report a sample that is left out on purpose."""
        self.skipped.append(Skipped(str(name), reason, bad=False))

    def warn(self, sentence: str) -> None:
        """Report something odd about input that is converted all the same."""
        self.warnings.append(sentence)


Reader = Callable[[Path, Options], Iterable[Sample | Deferred]]


def bad_source(name: str, reason: str) -> BadDataError:
    return BadDataError(f"{name}: {reason.rstrip('.')}; fix it, or pass --skip-bad to leave it out.")
