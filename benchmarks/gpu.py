"""How much of its time a ResNet-50 spends waiting for images. On a CPU it only shows that this runs."""

import argparse
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat

import torch
from torchvision.models import resnet50

import shardflow as sf
from benchmarks import labelled, peers
from benchmarks.scratch import add_arguments, prepared
from benchmarks.workloads import images
from shardflow.pipeline.topology import own_cores

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds_per_step(batches: Iterator[tuple[torch.Tensor, torch.Tensor]], steps: int) -> float:
    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in ("warm up", "measure"):
        began = time.perf_counter()
        for pixels, labels in islice(batches, steps):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                scores = model(pixels.to(DEVICE, non_blocking=True) / 255)
                loss = torch.nn.functional.cross_entropy(scores, labels.to(DEVICE, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
    return (time.perf_counter() - began) / steps


def pairs(loader: Iterable[dict], name: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((batch[name], batch["label"]) for batch in chain.from_iterable(repeat(loader)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=128)
    arguments = parser.parse_args()
    with prepared(arguments, "images", images.prepare) as folder:
        source = sf.Shards(folder / "shards")
        pipeline = sf.Pipeline(source, *images.stages(False), batch_size=arguments.batch_size, shuffle=True)
        peer = labelled.peer(peers.loose_files, images.with_torchvision, arguments.batch_size)
        loaders = {
            "Loader": pairs(sf.Loader(pipeline, device=DEVICE), "image"),
            "Loader, decode_on_device": pairs(
                sf.Loader(pipeline, device=DEVICE, decode_on_device=True), "image"
            ),
            "loose files + torchvision": pairs(peer(folder, own_cores()), "pixels"),
        }
        ideal = seconds_per_step(repeat(next(loaders["Loader"])), arguments.steps)
        print(f"On {DEVICE}, a step takes {ideal * 1e3:.1f} ms with its batch already there.")
        for name, batches in loaders.items():
            step = seconds_per_step(batches, arguments.steps)
            print(f"{name:28}{step * 1e3:8.1f} ms, {max(1 - ideal / step, 0):.0%} of it waiting")


if __name__ == "__main__":
    main()
