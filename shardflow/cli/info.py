"""shardflow info"""

import json
from typing import Annotated

from typer import Argument, Option

from shardflow.cli.options import StorageOptions, parse_storage_options
from shardflow.cli.targets import Index


def info(
    dataset: Annotated[str, Argument(help="A dataset's folder or URL, or a pattern of indexed tars.")],
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON, for scripts.")] = False,
    index: Index = None,
    storage_option: StorageOptions = None,
) -> None:
    """Show a dataset's size, fields and labels, from its index alone."""
    from shardflow.cli.terminal import progress_bar, say
    from shardflow.inspecting.summary import summarize
    from shardflow.inspecting.summary_text import summary_text
    from shardflow.shards.locate import open_dataset
    from shardflow.storage import Storage

    opened = open_dataset(Storage(parse_storage_options(storage_option)), dataset, index)
    with progress_bar() as progress:
        summary = summarize(opened, progress)
    if as_json:
        print(json.dumps(summary))
    else:
        say(summary_text(summary))
