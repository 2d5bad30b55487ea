"""shardflow demo"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument

from shardflow.cli import avoid_idle_threads
from shardflow.errors import UsageError

_MARK = ".shardflow-demo"  # in a folder that the demo made, and so may write to again


def demo(
    folder: Annotated[
        Path | None,
        Argument(metavar="[DIR]", help="Keep the videos and the dataset here. [default: a temporary folder]"),
    ] = None,
) -> None:
    """Make labelled videos, convert them, and train a classifier on two CPU ranks."""
    avoid_idle_threads()
    from shardflow.cli.terminal import count, say
    from shardflow.convert import convert
    from shardflow.training.settings import Settings
    from shardflow.training.toy_videos import write_toy_videos

    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="shardflow-demo-") as place:
        videos, dataset = _claim(Path(place))
        say(f"Made {write_toy_videos(videos)} videos of discs that drift four ways, in {videos}.")
        report = convert("videos", videos, dataset, overwrite=True)
        say(f"Converted them into {count(report.shards, 'shard')}, in {dataset}.")
        say("Training on two ranks to tell the directions apart. Guessing gives a loss of 1.386.")
        # Only now, since torch's threads would slow the conversion's start.
        from shardflow.training.local import train_locally

        train_locally(str(dataset), Settings(epochs=8, size=32, cpu=True), ranks=2)


def _claim(folder: Path) -> tuple[Path, Path]:
    places = folder / "videos", folder / "dataset"
    if not (folder / _MARK).exists() and (taken := next(filter(Path.exists, places), None)):
        raise UsageError(f"the demo would write over {taken}; name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
    except OSError as error:
        raise UsageError(f"cannot write to {folder} ({error.strerror}); name another folder.") from None
    return places
