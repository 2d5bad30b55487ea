"""Train a small classifier on a dataset of videos, frames or images, with DistributedDataParallel.

    torchrun --nproc-per-node 2 scripts/train.py DATASET --checkpoint run.pt

The pipeline is in shardflow/training/task.py, and the loop in shardflow/training/loop.py.
"""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from shardflow.errors import ShardflowError
from shardflow.training.loop import train
from shardflow.training.settings import Settings


def main(
    dataset: Annotated[str, Argument(help="A folder or URL that `shardflow convert` wrote.")],
    epochs: Annotated[int, Option(min=1)] = Settings.epochs,
    global_batch_size: Annotated[int, Option(min=1, help="Over all ranks.")] = Settings.global_batch_size,
    frames: Annotated[int, Option(min=1, help="In a clip.")] = Settings.frames,
    size: Annotated[int, Option(min=1, help="A clip's height and width.")] = Settings.size,
    learning_rate: Annotated[float, Option(min=0)] = Settings.learning_rate,
    seed: int = Settings.seed,
    checkpoint: Annotated[str | None, Option(help="A file or URL to save to and resume from.")] = None,
    checkpoint_every: Annotated[int, Option(min=1, metavar="STEPS")] = Settings.checkpoint_every,
    log_every: Annotated[int, Option(min=1, metavar="STEPS")] = Settings.log_every,
    cpu: Annotated[bool, Option("--cpu", help="Use gloo on CPUs even where there are GPUs.")] = False,
) -> None:
    options = dict(locals())
    try:
        train(options.pop("dataset"), Settings(**options))
    except ShardflowError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    typer.run(main)
