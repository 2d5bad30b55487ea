"""Several ranks on this machine, with no launcher."""

import os
import tempfile

import torch
import torch.distributed as distributed

from shardflow.training.settings import Settings


def train_locally(url: str, settings: Settings, ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, os.path.join(folder, "store"), url, settings), ranks)


def _rank(rank: int, ranks: int, meeting_place: str, url: str, settings: Settings) -> None:
    from shardflow.training.loop import train  # which the parent has no need to load

    os.environ.update(
        RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{ranks}", LOCAL_WORLD_SIZE=f"{ranks}"
    )
    torch.set_num_threads(1)  # as torchrun does
    train(url, settings, distributed.FileStore(meeting_place, ranks))
