import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from tests.jobs.recording import run_in_pieces
from tests.launch import refusal, report

folder, clips, numbers = Path(sys.argv[1]), *sys.argv[2:]


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.train_dataloader, self.epochs, self.layer = make_loader, {}, torch.nn.Linear(1, 1)

    def train_dataloader(self):
        """Lightning looks for this on the class."""

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch["number"][~batch["__padding__"]].tolist())
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(name, make_loader, epochs, **options):
    """Saves at the end of each epoch, as Lightning does by default, and resumes from there."""
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=2,
        max_epochs=epochs,
        callbacks=ModelCheckpoint(folder / name, save_last=True),
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(model := Recorder(make_loader), ckpt_path="last")
    return list(model.epochs.values())


def pipeline(batch_size=4):
    return sf.Pipeline(sf.Shards(numbers), batch_size=batch_size, shuffle=True)


def loader():
    return sf.Loader(pipeline())


def data_loader():
    return DataLoader(pipeline(), batch_size=None, num_workers=2)


seen = {
    "loader": fit("loader", loader, 1) + fit("loader", loader, 3),
    "pipeline": fit("pipeline", pipeline, 1) + fit("pipeline", pipeline, 3),
    "rebuilt each epoch": fit("rebuilt", loader, 3, reload_dataloaders_every_n_epochs=1),
    "cut short": fit("short", loader, 1, limit_train_batches=1)
    + fit("short", loader, 3, limit_train_batches=1),
    "DataLoader": fit("plain", data_loader, 3),
    "DataLoader resumed": refusal(fit, "plain", data_loader, 4),
    "StatefulDataLoader": refusal(fit, "stateful", lambda: StatefulDataLoader(pipeline(), None), 1),
    "DataLoader of items": fit("items", lambda: DataLoader(pipeline(None), 4, num_workers=2), 3),
    "example": run_in_pieces(
        "train_lightning.py",
        clips,
        str(folder / "example"),
        epochs=3,
        checkpoint_every=2,
        pieces=[5, 3, None],
    ),
}
report(folder, seen)
