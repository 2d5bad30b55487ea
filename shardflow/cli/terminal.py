"""Output for all commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from shardflow.wording import count, format_size, harmless

__all__ = ["complain", "count", "format_size", "harmless", "progress_bar", "say"]


def say(text: str) -> None:
    _print(text, sys.stdout)


def complain(text: str) -> None:
    _print(text, sys.stderr)


def _print(text: str, file: TextIO) -> None:
    encoding = file.encoding or "utf-8"  # a caption may hold more than the terminal can show
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `update(phase, done, total)`. The bar is drawn on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda phase, done, total: None
        return
    from rich import console, progress  # slow to load

    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    ]
    errors = console.Console(markup=False, emoji=False, highlight=False, stderr=True)
    with progress.Progress(*columns, console=errors, transient=True) as bar:
        task = bar.add_task("", total=None)

        def update(phase: str, done: int, total: int | None) -> None:
            if phase != bar.tasks[0].description:
                bar.reset(task, description=phase, completed=done)
            bar.update(task, completed=done, total=total)

        yield update
