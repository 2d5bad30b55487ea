"""Trains on VACE windows with accelerate, streaming them, and resumes where the last checkpoint was saved.

    accelerate launch scripts/train_vace.py DATASET --model my_module:make_model --output runs/a \\
        --options '{"mask": true, "jitter": 2}'

`make_model()` returns a module whose `forward(item)` gives the loss, as DiffSynth's training modules do.
"""

import argparse
import json
import os
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

import shardflow as sf
from shardflow.loading import load_function


def train(
    accelerator: Accelerator,
    model: torch.nn.Module,
    loader: sf.Loader,
    output: Path,
    *,
    epochs: int = 1,
    learning_rate: float = 1e-5,
    save_steps: int = 100,
) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], learning_rate)
    # The loader gives each rank its own items already. Preparing it too would split them a second time.
    model, optimizer = accelerator.prepare(model.to(accelerator.device), optimizer)
    step = restore(accelerator, loader, output)
    saved, items_per_rank = step, loader.state_dict()["global_batch_size"] // accelerator.num_processes
    while loader.epoch < epochs:
        for items in loader:
            for item in items:
                with nullcontext() if item is items[-1] else accelerator.no_sync(model):
                    loss = model(item)
                    # A rank with no item left for an epoch's last step gets a repeat, which must not count.
                    accelerator.backward(loss * (not item["__padding__"]) / items_per_rank)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.print(f"epoch {loader.epoch} step {step} loss {loss.item():.5f}", flush=True)
            if step % save_steps == 0:
                saved = save(accelerator, loader, output, step)
    if step > saved:
        save(accelerator, loader, output, step)


def save(accelerator: Accelerator, loader: sf.Loader, output: Path, step: int) -> int:
    """`latest.json` is replaced last, so a crash in here leaves the checkpoint before it in force."""
    accelerator.save_state(str(output / f"step-{step}"))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        draft = output / "latest.json.partial"
        draft.write_text(json.dumps({"step": step, "data": loader.state_dict()}))
        os.replace(draft, output / "latest.json")
    return step


def read_latest(output: Path) -> dict:
    return json.loads((output / "latest.json").read_text()) if (output / "latest.json").exists() else {}


def restore(accelerator: Accelerator, loader: sf.Loader, output: Path) -> int:
    """Returns how many steps have been taken."""
    if not (latest := read_latest(output)):
        return 0
    loader.load_state_dict(latest["data"])
    accelerator.load_state(str(output / f"step-{latest['step']}"))
    return latest["step"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", help="the folder or URL that `shardflow convert vace` wrote")
    parser.add_argument("--model", required=True, metavar="MODULE:FUNCTION")
    parser.add_argument("--output", required=True, type=Path, help="a folder that every rank can reach")
    parser.add_argument("--options", type=json.loads, default={}, help="for vace_windows, as a JSON object")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--batch-size", type=int, help="over all ranks; by default as saved, or one for each")
    parser.add_argument("--save-steps", type=int, default=100)
    parser.add_argument("--threads", type=int, help="that decode on each rank; by default, its cores")
    parser.add_argument("--find-unused-parameters", action="store_true")
    arguments = parser.parse_args()
    accelerator = Accelerator(
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=arguments.find_unused_parameters)
        ],
    )
    place = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    saved_size = read_latest(arguments.output).get("data", {}).get("global_batch_size")
    batching = {
        "global_batch_size": arguments.batch_size or saved_size or accelerator.num_processes,
        "collate": list,
    }
    windows = sf.recipes.vace_windows(arguments.dataset, **place | batching | arguments.options)
    train(
        accelerator,
        load_function(arguments.model)(),
        sf.Loader(windows, threads=arguments.threads),
        arguments.output,
        epochs=arguments.epochs,
        learning_rate=arguments.learning_rate,
        save_steps=arguments.save_steps,
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
