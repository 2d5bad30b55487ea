"""Output for all commands. Import it inside a command's function, since rich is slow to load."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.filesize import decimal as format_size

__all__ = ["complain", "console", "count", "format_size", "harmless", "progress_bar", "say"]

# Keys, captions and paths are text, whatever brackets and colons they hold.
console = Console(markup=False, emoji=False, highlight=False)
_errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """The text with control codes and undecodable bytes spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    console.print(harmless(text), soft_wrap=True)


def complain(text: str) -> None:
    _errors.print(harmless(text), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `update(phase, done, total)`. The bar is drawn on a terminal only."""
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    ]
    with progress.Progress(
        *columns, console=_errors, transient=True, disable=not _errors.file.isatty()
    ) as bar:
        task = bar.add_task("", total=None)

        def update(phase: str, done: int, total: int | None) -> None:
            if phase != bar.tasks[0].description:
                bar.reset(task, description=phase, completed=done)
            bar.update(task, completed=done, total=total)

        yield update
