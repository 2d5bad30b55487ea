"""The classifier of train.py under Hugging Face's Trainer. Run it again to resume.

torchrun --nproc-per-node 2 scripts/train_huggingface.py DATASET OUTPUT
"""

import atexit
from pathlib import Path
from typing import Any

import torch
import typer
from accelerate import PartialState
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import shardflow as sf
from shardflow.training.model import NORMALIZE, ClipClassifier, masked_loss
from shardflow.training.settings import Settings
from shardflow.training.task import make_task


class LoaderTrainer(Trainer):
    """Takes a Loader as its `train_dataset`, and keeps the Loader's position in each checkpoint."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.add_callback(LoaderPosition(self.train_dataset))

    def get_train_dataloader(self) -> sf.Loader:
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader: sf.Loader, num_batches: int) -> sf.Loader:
        return dataloader  # it is in place already, with no batches read and thrown away


class LoaderPosition(TrainerCallback):
    def __init__(self, loader: sf.Loader) -> None:
        self.loader = loader

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        state.stateful_callbacks["shardflow"] = self.loader.state_dict()  # saved in trainer_state.json

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step:
            self.loader.load_state_dict(state.stateful_callbacks["shardflow"])


def main(dataset: str, output: Path, epochs: int = 5, checkpoint_every: int = 10) -> None:
    task = make_task(dataset, Settings())

    class ClassifierTrainer(LoaderTrainer):
        def compute_loss(self, model: torch.nn.Module, batch: dict[str, Any], **_: Any) -> torch.Tensor:
            return masked_loss(model(batch[task.field]), batch["label"], batch["__padding__"])

    arguments = TrainingArguments(
        str(output),
        num_train_epochs=epochs,
        learning_rate=Settings.learning_rate,
        save_steps=checkpoint_every,
        logging_steps=checkpoint_every,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    loader = sf.Loader(task.pipeline, device=arguments.device, normalize=NORMALIZE)
    trainer = ClassifierTrainer(ClipClassifier(task.classes), arguments, train_dataset=loader)
    output.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))


if __name__ == "__main__":
    atexit.register(lambda: PartialState().destroy_process_group())
    typer.run(main)
