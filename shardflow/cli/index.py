"""shardflow index"""

from typing import Annotated

from typer import Argument, Option

from shardflow.cli import avoid_idle_threads
from shardflow.cli.options import RayAddress, StorageOptions, Workers, parse_storage_options


def index(
    dataset: Annotated[
        list[str], Argument(help="A folder of tars, a brace pattern, a glob or several tars.")
    ],
    out: Annotated[
        str | None, Option(metavar="URL", help="Where to keep the index. [default: beside the tars]")
    ] = None,
    workers: Workers = None,
    ray: RayAddress = None,
    storage_option: StorageOptions = None,
) -> None:
    """Index existing tars, or rebuild a dataset's index. Run it again to finish after a crash."""
    avoid_idle_threads()
    from shardflow.cli.terminal import count, progress_bar, say
    from shardflow.convert import indexing
    from shardflow.storage import redact

    options = parse_storage_options(storage_option)
    with progress_bar() as progress:
        report = indexing.index(
            dataset, out, workers=workers, ray=ray, storage_options=options, progress=progress
        )
    indexed = f"{count(report.samples, 'sample')} in {count(report.shards, 'shard')}"
    say(f"Indexed {indexed} into {redact(report.out)}.")
    if report.kept_shards:
        say(f"Kept the index of {count(report.kept_shards, 'unchanged shard')}.")
    if out:
        say(f"Open them with Shards(..., index={redact(report.out)!r}).")
