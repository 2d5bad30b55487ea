"""shardflow profile"""

from typing import Annotated

from typer import Option

from shardflow.cli.options import StorageOptions, parse_storage_options
from shardflow.cli.targets import Arguments, Index, Target


def profile(
    target: Target,
    arguments: Arguments = None,
    rate: Annotated[
        int | None, Option(min=1, metavar="N", help="Items a second that you need. Shows what that takes.")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=86400, metavar="N", help="How long to measure.")] = 10,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="As for Loader.")] = None,
    workers: Annotated[int | None, Option(min=0, metavar="N", help="As for Loader.")] = None,
    index: Index = None,
    storage_option: StorageOptions = None,
) -> None:
    """Measure how fast a dataset or a pipeline loads, and say what would help."""
    options = parse_storage_options(storage_option)
    from shardflow.cli.terminal import progress_bar, say
    from shardflow.inspecting.advice import advise
    from shardflow.inspecting.demand import demand_of
    from shardflow.inspecting.measuring import measure
    from shardflow.inspecting.profile_text import profile_text
    from shardflow.inspecting.target import open_target, typical_training
    from shardflow.pipeline.loader import Loader

    loader = open_target(target, arguments or [], typical_training, index=index, storage_options=options)
    if threads is not None or workers is not None:
        loader = Loader(
            loader.pipeline, threads=threads, workers=loader.workers if workers is None else workers
        )
    say(f"{loader.pipeline!r}\n")
    with progress_bar() as progress:
        measured = measure(loader, seconds, progress)
    demand = demand_of(loader.pipeline)
    say(profile_text(measured, demand, advise(loader.pipeline, measured, demand), rate))
