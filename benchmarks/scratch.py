"""Where a benchmark keeps the files that it makes."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, help="a folder with some MP4 footage and JPEG photos")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the prepared files for the next run")


@contextmanager
def prepared(
    arguments: argparse.Namespace, name: str, prepare: Callable[[Path, Path], None]
) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(arguments.keep or temporary).resolve() / name
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            prepare(arguments.corpus.resolve(), folder)
            (folder / "ready").touch()
        yield folder
