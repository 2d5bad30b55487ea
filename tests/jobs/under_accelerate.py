"""accelerate, and the Hugging Face Trainer that is built on it."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import ChainDataset, DataLoader
from transformers import Trainer, TrainingArguments

import shardflow as sf
from tests.jobs.recording import run_in_pieces
from tests.launch import refusal, report

folder, clips, numbers = Path(sys.argv[1]), *sys.argv[2:]


def pipeline(batch_size=4):
    return sf.Pipeline(sf.Shards(numbers), batch_size=batch_size, shuffle=True)


def prepared(loader, **options):
    loader = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(loader)
    return [[batch["number"][~batch["__padding__"]].tolist() for batch in loader] for _ in range(3)]


class Recorder(torch.nn.Linear):
    def forward(self, number):
        self.seen.append(number.tolist())
        return {"loss": super().forward(torch.ones(1)).sum()}


def trained(dataset, **options):
    (model := Recorder(1, 1)).seen = []
    arguments = TrainingArguments(
        str(folder / "plain"),
        per_device_train_batch_size=4,
        num_train_epochs=3,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        **options,
    )
    Trainer(model, arguments, train_dataset=dataset).train()
    steps = len(model.seen) // 3
    return [model.seen[steps * epoch : steps * (epoch + 1)] for epoch in range(3)]


def example(script):
    return run_in_pieces(script, clips, folder / script, epochs=3, checkpoint_every=2, pieces=[5, 3, None])


seen = {
    "loader": prepared(sf.Loader(pipeline())),
    "pipeline": prepared(pipeline()),
    "dispatched": refusal(prepared, DataLoader(pipeline(), batch_size=None, num_workers=1)),
    "sharded": refusal(prepared, DataLoader(pipeline(None), 4), dispatch_batches=False),
    "wrapped": refusal(prepared, DataLoader(ChainDataset([pipeline(None)]), 4), dispatch_batches=False),
    "accelerate example": example("train_accelerate.py"),
    "Trainer, items": refusal(trained, pipeline(None)),
    "Trainer, batches": refusal(trained, pipeline(), accelerator_config={"dispatch_batches": False}),
    "Trainer, loader": refusal(trained, sf.Loader(pipeline())),
    "Trainer, as_map": trained(pipeline().as_map()),
    "Trainer example": example("train_huggingface.py"),
}
report(folder, seen)
