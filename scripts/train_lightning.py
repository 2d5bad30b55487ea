"""The classifier of train.py under Lightning. Run it again to resume.

torchrun --nproc-per-node 2 scripts/train_lightning.py DATASET OUTPUT
"""

import os
from typing import Any

import lightning
import torch
import typer
from lightning.pytorch.callbacks import ModelCheckpoint

import shardflow as sf
from shardflow.training.model import NORMALIZE, ClipClassifier, masked_loss
from shardflow.training.settings import Settings
from shardflow.training.task import Task, make_task


class Classifier(lightning.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.model = task, ClipClassifier(task.classes)

    def train_dataloader(self) -> sf.Loader:
        # Lightning keeps a Loader's state in its checkpoints, and tells it the epoch.
        return sf.Loader(self.task.pipeline, device=self.device, normalize=NORMALIZE)

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss = masked_loss(self.model(batch[self.task.field]), batch["label"], batch["__padding__"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), Settings.learning_rate)


def main(dataset: str, output: str, epochs: int = 5, checkpoint_every: int = 10) -> None:
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=on_node,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // on_node,
        max_epochs=epochs,
        callbacks=ModelCheckpoint(output, save_last=True, every_n_train_steps=checkpoint_every),
        logger=False,
    )
    trainer.fit(Classifier(make_task(dataset, Settings())), ckpt_path="last", weights_only=True)


if __name__ == "__main__":
    typer.run(main)
