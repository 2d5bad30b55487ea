import math
import random
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torchvision.transforms import v2

import shardflow as sf
from benchmarks import jpeg_decoders, labelled, peers
from benchmarks.footage import frames_of, jpeg, videos, write
from benchmarks.labelled import SIDE

TITLE = (
    "frame_clips: 8 frames of 2 s from 640x360 JPEG folders, a fifth as differences, cropped to 224, float"
)
TARGETS = {"shardflow": 2, "shardflow --optimize": 2}
SIZE, LENGTH, FPS, SECONDS, FRAMES, BATCH, DIFFERENCE = (360, 640), 90, 30, 2, 8, 8, 0.2
WHOLE = {"scale": (1, 1), "ratio": (16 / 9, 16 / 9)}
CROPS = {False: v2.RandomResizedCrop(SIDE), True: v2.RandomResizedCrop(SIDE, **WHOLE)}


def prepare(corpus: Path, folder: Path) -> None:
    for label, path in enumerate(videos(corpus)):
        for at, frame in enumerate(islice(frames_of(path, SIZE), LENGTH), 1):
            write(folder / f"distinct/{label}/video/{at:08d}.jpg", jpeg(frame))
    labelled.convert_all("frames", folder, copies=32, optimised_copies=32)


def ours(subfolder, folder, cores, fixed=False, difference=DIFFERENCE):
    pipeline = sf.recipes.frame_clips(
        folder / subfolder / "shards",
        fps=FPS,
        seconds=SECONDS,
        sampler="constant" if fixed else "random",
        frames=FRAMES,
        time_difference=difference,
        stages=[sf.Augment(sf.RandomResizedCrop(SIDE, **(WHOLE if fixed else {})))],
        decode_float=True,
        batch_size=BATCH,
        shuffle=True,
    )
    return sf.Loader(pipeline)


def load_clip(decode, files, fixed, difference):
    first = 0 if fixed else math.ceil(random.uniform(0, len(files) - FPS * SECONDS))
    indices = [first + step * (FPS * SECONDS - 1) // (FRAMES - 1) for step in range(FRAMES)]
    if random.random() < difference:
        indices[-1] -= 1
        earlier, later = (
            torch.cat([v2.functional.rgb_to_grayscale(decode(files[at + offset])) for at in indices]).short()
            for offset in (0, 1)
        )
        frames = ((earlier - later + 255) / 2).round_().byte()[:, None]  # cropped as one channel
    else:
        frames = torch.stack([decode(files[at]) for at in indices])
    return CROPS[fixed](frames).transpose(0, 1).expand(3, -1, -1, -1).float()


def peer(loader, decode, folder, cores, fixed=False, difference=DIFFERENCE):
    return loader(folder, cores, partial(load_clip, decode, fixed=fixed, difference=difference), BATCH)


def with_pillow(file):
    return v2.functional.pil_to_tensor(jpeg_decoders.pillow(file).convert("RGB"))


CONTENDERS = {
    "shardflow": partial(ours, ""),
    "shardflow --optimize": partial(ours, "optimised"),
    "loose files + Pillow": partial(peer, peers.loose_files, with_pillow),
    "loose files + torchvision": partial(peer, peers.loose_files, jpeg_decoders.torchvision),
    "loose files + torchcodec": partial(peer, peers.loose_files, jpeg_decoders.torchcodec),
    "webdataset + torchvision": partial(peer, peers.webdataset, jpeg_decoders.torchvision),
}
count = labelled.count


def check(folder: Path) -> None:
    def renamed(contender, difference, *arguments, **options):
        for batch in contender(*arguments, difference=difference, **options):
            yield {"pixels": batch.get("input"), **batch}

    for difference in (0, 1):
        contenders = {name: partial(renamed, each, difference) for name, each in CONTENDERS.items()}
        labelled.check_agreement(contenders, folder)
