"""The classifier of train.py under accelerate. Run it again to resume.

torchrun --nproc-per-node 2 scripts/train_accelerate.py DATASET OUTPUT
"""

import atexit
from pathlib import Path

import torch
import typer
from accelerate import Accelerator, PartialState

import shardflow as sf
from shardflow.training.model import NORMALIZE, ClipClassifier, masked_loss
from shardflow.training.settings import Settings
from shardflow.training.task import make_task


def main(dataset: str, output: Path, epochs: int = 5, checkpoint_every: int = 10) -> None:
    accelerator, task = Accelerator(cpu=not torch.cuda.is_available()), make_task(dataset, Settings())
    model = ClipClassifier(task.classes)
    optimizer = torch.optim.AdamW(model.parameters(), Settings.learning_rate)
    model, optimizer = accelerator.prepare(model, optimizer)
    # A Loader is already split among the ranks and on the device, so it needs no preparing.
    loader = sf.Loader(task.pipeline, device=accelerator.device, normalize=NORMALIZE)
    accelerator.register_for_checkpointing(loader)

    if step := max((int(folder.name[5:]) for folder in output.glob("step-*")), default=0):
        accelerator.load_state(str(output / f"step-{step}"))
    while loader.epoch < epochs:
        for batch in loader:
            loss = masked_loss(model(batch[task.field]), batch["label"], batch["__padding__"])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            if (step := step + 1) % checkpoint_every == 0:
                accelerator.print(f"step {step}  loss {accelerator.reduce(loss.detach(), 'mean'):.3f}")
                save(accelerator, output / f"step-{step}")
    accelerator.wait_for_everyone()


def save(accelerator: Accelerator, folder: Path) -> None:
    """The folder gets its name only once it is whole."""
    accelerator.save_state(str(unfinished := folder.with_name("unfinished")))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        unfinished.rename(folder)
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    atexit.register(lambda: PartialState().destroy_process_group())
    typer.run(main)
