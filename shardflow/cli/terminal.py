"""Output for all commands. Import it inside a command's function, since rich is slow to load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from shardflow.wording import count, format_size, harmless

__all__ = ["complain", "console", "count", "format_size", "harmless", "progress_bar", "say"]

# Keys, captions and paths are text, whatever brackets and colons they hold.
console = Console(markup=False, emoji=False, highlight=False)
_errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: str) -> None:
    encoding = console.encoding  # a caption may hold more than the terminal can show
    console.print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), soft_wrap=True)


def complain(text: str) -> None:
    _errors.print(harmless(text), soft_wrap=True)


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
