"""The peers' loaders, each set up as its own docs advise. A workload gives them its `decode` function."""

import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

Decode = Callable[[list[Any]], torch.Tensor]  # takes a sample's files, as paths or as bytes

_SHARDS = 4
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # or it asks the network


def workers_for(cores: int) -> int:
    """On one core a worker process only adds copies."""
    return cores if cores > 1 else 0


def data_loader(dataset: Any, cores: int, **options: Any) -> DataLoader:
    workers = workers_for(cores)
    return DataLoader(dataset, num_workers=workers, persistent_workers=bool(workers), **options)


def listed(source: Path) -> list[tuple[int, list[str]]]:
    """The label and the files of each sample in `source/<label>/`, which is a file or a folder of them."""
    return [
        (int(path.parent.name), sorted(map(str, path.iterdir())) if path.is_dir() else [str(path)])
        for path in sorted(source.glob("*/*"))
    ]


def as_bytes(file: bytes | str) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def _members(files: list[str]) -> dict[str, bytes]:
    return {f"{at:05d}{Path(file).suffix}": as_bytes(file) for at, file in enumerate(files)}


def write_tars(folder: Path) -> None:
    """For webdataset and Energon. The samples are shuffled first, as both advise."""
    import webdataset

    samples = listed(folder / "source")
    random.Random(0).shuffle(samples)
    (tars := folder / "tars").mkdir()
    with webdataset.ShardWriter(
        f"{tars}/%03d.tar", maxcount=-(-len(samples) // _SHARDS), verbose=0
    ) as writer:
        for number, (label, files) in enumerate(samples):
            writer.write({"__key__": str(number), "cls": label, **_members(files)})
    options = "--non-interactive --no-progress --split-ratio 1,0,0 --sample-type CrudeWebdataset"
    command = [Path(sys.executable).with_name("energon"), "prepare", tars, *options.split()]
    subprocess.run(command, check=True, capture_output=True)


def _litdata_sample(sample: tuple[int, list[str]]) -> dict[str, Any]:
    return {"label": sample[0], "files": [as_bytes(file) for file in sample[1]]}


def write_litdata(folder: Path, samples: Sequence[Any] = (), make: Callable = _litdata_sample) -> None:
    import litdata

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(folder / "litdata-chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(folder / "litdata-data")
    samples = samples or listed(folder / "source")
    options = {"chunk_size": -(-len(samples) // _SHARDS), "start_method": "fork", "verbose": False}
    litdata.optimize(make, samples, str(folder / "litdata"), num_workers=1, **options)


def _from_tar(decode: Decode, sample: dict[str, Any]) -> dict[str, Any]:
    files = [data for name, data in sample.items() if name[0].isdigit()]
    return {"pixels": decode(files), "label": int(sample["cls"])}


class _Files(Dataset):
    def __init__(self, source: Path, decode: Decode) -> None:
        self.samples, self.decode = listed(source), decode

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        label, files = self.samples[index]
        return {"pixels": self.decode(files), "label": label}


def loose_files(folder: Path, cores: int, decode: Decode, batch: int) -> Iterable:
    return data_loader(_Files(folder / "source", decode), cores, batch_size=batch, shuffle=True)


def webdataset(
    folder: Path, cores: int, decode: Decode, batch: int, tars: list[str] | None = None
) -> Iterable:
    from webdataset import WebDataset

    tars = tars or sorted(map(str, folder.glob("tars/*.tar")))
    samples = WebDataset(tars, shardshuffle=len(tars)).shuffle(_shuffle_buffer(batch))
    return data_loader(samples.map(partial(_from_tar, decode)), cores, batch_size=batch)


def _shuffle_buffer(batch: int) -> int:
    return 1000 if batch >= 64 else 2 * batch  # the usual 1,000 would hold a whole dataset of clips


def energon(folder: Path, cores: int, decode: Decode, batch: int) -> Iterable:
    from megatron import energon

    @dataclass
    class Decoded(energon.Sample):
        pixels: torch.Tensor
        label: int

    @energon.stateless
    def cook(sample: dict[str, Any]) -> Decoded:
        return Decoded(**energon.basic_sample_keys(sample), **_from_tar(decode, sample))

    class Encoder(energon.DefaultTaskEncoder):
        decoder, cookers = None, (energon.Cooker(cook),)

    dataset = energon.get_train_dataset(
        folder / "tars",
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers_for(cores)),
        batch_size=batch,
        shuffle_buffer_size=_shuffle_buffer(batch),
        max_samples_per_sequence=100,
        task_encoder=Encoder(batch_type=dict),
    )
    return Epochs(partial(islice, iter(energon.get_loader(dataset)), len(listed(folder / "source")) // batch))


def _from_litdata(decode: Decode, sample: dict[str, Any]) -> dict[str, Any]:
    return {"pixels": decode([bytes(file) for file in sample["files"]]), "label": sample["label"]}


def litdata(folder: Path, cores: int, decode: Decode | None, batch: int) -> Iterable:
    from litdata import StreamingDataLoader, StreamingDataset

    transform = decode and partial(_from_litdata, decode)
    dataset = StreamingDataset(str(folder / "litdata"), shuffle=True, transform=transform)
    workers = workers_for(cores)
    return StreamingDataLoader(
        dataset, batch_size=batch, num_workers=workers, persistent_workers=bool(workers)
    )


def spdl(folder: Path, cores: int, decode: Callable[[list[str]], Any], batch: int) -> Iterable:
    """`decode` gives SPDL's frames, which are copied once, into the batch."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def collate(samples: list[tuple[int, Any]]) -> dict[str, Any]:
        labels, frames = zip(*samples, strict=True)
        flat = [frame for each in frames for frame in each]
        pixels = spdl.io.to_torch(spdl.io.convert_frames(flat)).unflatten(0, (len(labels), -1))
        return {"pixels": pixels.movedim(-1, -3).squeeze(1), "label": torch.tensor(labels)}

    def epoch() -> Iterator[dict[str, Any]]:
        builder = PipelineBuilder().add_source(random.sample(samples, len(samples)))
        builder.pipe(lambda sample: (sample[0], decode(sample[1])), concurrency=cores)
        pipeline = builder.aggregate(batch).pipe(collate).add_sink(2).build(num_threads=cores)
        with pipeline.auto_stop():
            yield from pipeline

    samples = listed(folder / "source")
    return Epochs(epoch)


def dali(pipeline: Any, batches: int) -> Iterable:
    def epoch() -> Iterator[dict[str, Any]]:
        for _ in range(batches):
            pixels, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield {"pixels": pixels.movedim(-1, -3), "label": labels.flatten()}

    return Epochs(epoch)


@dataclass
class Epochs:
    epoch: Callable[[], Iterator]

    def __iter__(self) -> Iterator:
        return self.epoch()
