"""shardflow verify"""

from typing import Annotated

from typer import Argument, Exit, Option

from shardflow.cli import avoid_idle_threads
from shardflow.cli.options import RayAddress, StorageOptions, Workers, parse_storage_options
from shardflow.cli.targets import Index


def verify(
    dataset: Annotated[list[str], Argument(help="A dataset's folder or URL, or a pattern of indexed tars.")],
    decode: Annotated[bool, Option("--decode", help="Also decode every member, and every frame.")] = False,
    index: Index = None,
    workers: Workers = None,
    ray: RayAddress = None,
    storage_option: StorageOptions = None,
) -> None:
    """Check every checksum. Lists what is damaged, and then exits with status 1."""
    avoid_idle_threads()
    from shardflow.cli.terminal import complain, count, format_size, progress_bar, say
    from shardflow.convert import verifying

    options = parse_storage_options(storage_option)
    with progress_bar() as progress:
        report = verifying.verify(
            dataset,
            index,
            decode=decode,
            workers=workers,
            ray=ray,
            storage_options=options,
            progress=progress,
        )
    checked = f"{count(report.samples, 'sample')} in {count(report.shards, 'shard')}"
    for problem in report.problems:
        say(str(problem))
    if report.problems:
        complain(f"Found {count(len(report.problems), 'problem')} among {checked}.")
        raise Exit(1)
    say(f"{checked} ({format_size(report.num_bytes)}) are intact{', and decode' if decode else ''}.")
