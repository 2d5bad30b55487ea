"""What the workloads of labelled pictures and clips share. Copies of one sample have one label."""

import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import shardflow as sf
from benchmarks import peers
from benchmarks.footage import write
from shardflow.convert import convert

SIDE = 224
_AGREEMENT_DB = 27  # the libraries' resize filters differ; the next frame or a shifted crop scores lower


def multiply(distinct: Path, source: Path, copies: int) -> None:
    for path in distinct.glob("*/*"):
        (parent := source / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            link = parent / f"{copy}{path.suffix}"
            shutil.copytree(path, link, copy_function=os.link) if path.is_dir() else os.link(path, link)


def convert_all(format: str, folder: Path, copies: int, optimised_copies: int) -> None:
    """Make every loader's dataset from `folder/distinct`. Each distinct sample is optimised only once."""
    multiply(folder / "distinct", folder / "source", copies)
    convert(format, folder / "source", folder / "shards")
    peers.write_tars(folder)
    peers.write_litdata(folder)
    optimised = folder / "optimised"
    convert(format, folder / "distinct", optimised / "once", optimize=True, short_side=256)
    for path in (optimised / "once").glob("*.tar"):
        with tarfile.open(path) as tar:
            for member in (member for member in tar if member.name.endswith((".jpg", ".mp4"))):
                key, _, *rest = member.name.split(".")
                name = f"{key}{'/' if len(rest) > 1 else '.'}{'.'.join(rest)}"
                write(optimised / "distinct" / name, tar.extractfile(member).read())
    multiply(optimised / "distinct", optimised / "source", optimised_copies)
    stored_as_video = any((optimised / "source").glob("*/*.mp4"))
    convert("videos" if stored_as_video else format, optimised / "source", optimised / "shards")


def ours(stages: Callable[[bool], list[sf.Stage]], batch: int) -> dict[str, Callable[..., Iterable]]:
    def pipeline(folder: Path, fixed: bool) -> sf.Pipeline:
        return sf.Pipeline(sf.Shards(folder / "shards"), *stages(fixed), batch_size=batch, shuffle=True)

    return {
        "shardflow": lambda folder, cores, fixed=False: sf.Loader(pipeline(folder, fixed)),
        "shardflow --optimize": lambda folder, cores, fixed=False: sf.Loader(
            pipeline(folder / "optimised", fixed)
        ),
        "shardflow in a DataLoader": lambda folder, cores, fixed=False: peers.data_loader(
            pipeline(folder, fixed), cores, batch_size=None
        ),
    }


def peer(loader: Callable, decode: Callable, batch: int, subfolder: str = "") -> Callable[..., Iterable]:
    return lambda folder, cores, fixed=False: loader(
        folder / subfolder, cores, lambda files: decode(files, fixed), batch
    )


def count(batch: Mapping[str, Any]) -> int:
    return len(batch["label"])


def check_agreement(contenders: Mapping[str, Callable], folder: Path) -> None:
    """With the draws fixed, a batch of each contender must show what shardflow shows for its labels."""
    expected = {}
    for batch in contenders["shardflow"](folder, 1, fixed=True):
        expected |= dict(zip(batch["label"].tolist(), _pixels(batch), strict=True))
    for name, contender in contenders.items():
        batch = next(iter(contender(folder, 1, fixed=True)))
        own, wanted = _pixels(batch), torch.stack([expected[int(label)] for label in batch["label"]])
        if (own.shape, own.dtype) != (wanted.shape, wanted.dtype):
            raise SystemExit(f"{name} gives {own.dtype} {own.shape}, not {wanted.dtype} {wanted.shape}.")
        error = (own.float() - wanted).flatten(0, -3)
        if "optimi" in name:  # a rounded size can move a letterbox's edge by one row
            error = torch.nn.functional.avg_pool2d(error, 4)
        psnr = 10 * torch.log10(255**2 / error.square().mean())
        if psnr < _AGREEMENT_DB:
            raise SystemExit(f"{name} agrees with shardflow to only {psnr:.1f} dB.")


def _pixels(batch: Mapping[str, Any]) -> torch.Tensor:
    return next(batch[name] for name in ("pixels", "video", "image") if name in batch)
