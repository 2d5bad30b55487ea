"""The training loop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel

import shardflow as sf
from shardflow.training import checkpoint
from shardflow.training.model import NORMALIZE, ClipClassifier, masked_loss
from shardflow.training.settings import Settings
from shardflow.training.task import make_task


class Step(NamedTuple):
    epoch: int
    done: int  # steps of the epoch, this one included
    batch: dict[str, Any]
    loss: torch.Tensor  # this rank's share; a tensor, since reading it would wait for the GPU


class Run:
    """Resumes from the settings' checkpoint if there is one, whatever number of ranks saved it."""

    def __init__(self, url: str, settings: Settings, device: torch.device) -> None:
        self.settings, self.task = settings, make_task(url, settings)
        self.loader = sf.Loader(self.task.pipeline, device=device, normalize=NORMALIZE)
        torch.manual_seed(settings.seed)
        self.model = ClipClassifier(self.task.classes).to(device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), settings.learning_rate)
        # The loader comes first, since it says best why a checkpoint does not belong to this run.
        self._parts = {"loader": self.loader, "model": self.model, "optimizer": self._optimizer}
        self.resumed = bool(settings.checkpoint and checkpoint.restore(settings.checkpoint, self._parts))

    def steps(self) -> Iterator[Step]:
        model, loader = DistributedDataParallel(self.model), self.loader
        while (epoch := loader.epoch) < self.settings.epochs:
            for done, batch in enumerate(loader, loader.state_dict()["step"] + 1):
                loss = masked_loss(model(batch[self.task.field]), batch["label"], batch["__padding__"])
                self._optimizer.zero_grad()
                loss.backward()
                self._optimizer.step()
                if done % self.settings.checkpoint_every == 0:
                    self._save()
                yield Step(epoch, done, batch, loss.detach())
            self._save()

    def _save(self) -> None:
        if self.settings.checkpoint:
            checkpoint.save(self.settings.checkpoint, self._parts)


@contextmanager
def process_group(cpu: bool, store: distributed.Store | None = None) -> Iterator[torch.device]:
    """Join the ranks that `torchrun` started, or be the only one. Yields this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available() and not cpu:
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ranks > gpus:
            raise sf.UsageError(f"{ranks} ranks cannot share {gpus} GPUs; start fewer, or pass --cpu.")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    distributed.init_process_group(
        "gloo" if device.type == "cpu" else "nccl",
        store=store if "RANK" in os.environ else distributed.HashStore(),
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
    )
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def train(url: str, settings: Settings, store: distributed.Store | None = None) -> None:
    """Run on every rank. Rank 0 prints the loss."""
    with process_group(settings.cpu, store) as device:
        run, ranks = Run(url, settings, device), distributed.get_world_size()
        steps = len(run.loader)
        _say(f"{run.task.description}; {steps:,} steps an epoch on {ranks} x {device.type}")
        if run.resumed:
            state = run.loader.state_dict()
            _say(f"resumed after {state['epoch']} epochs and {state['step']:,} steps")
        losses, began = [], perf_counter()
        for step in run.steps():
            losses.append(step.loss)
            if step.done % settings.log_every == 0 or step.done == steps:
                distributed.all_reduce(loss := torch.stack(losses).mean() / ranks)
                _say(
                    f"epoch {step.epoch + 1}/{settings.epochs}  step {step.done}/{steps}  "
                    f"loss {loss.item():.3f}  {len(losses) / (perf_counter() - began):.1f} steps/s"
                )
                losses, began = [], perf_counter()


def _say(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, flush=True)
