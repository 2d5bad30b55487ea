import random
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from benchmarks import clip, jpeg_decoders, labelled, peers
from benchmarks.footage import frames_of, jpeg, videos, write

TITLE = "Clips from JPEG frames: 8 at stride 4 from folders of 96 at 1280x720, letterboxed to 224"
TARGETS = {"shardflow": 2, "shardflow --optimize": 5}
LENGTH = 96


def prepare(corpus: Path, folder: Path) -> None:
    for label, path in enumerate(videos(corpus)):
        for at, frame in enumerate(islice(frames_of(path, (720, 1280)), LENGTH)):
            write(folder / f"distinct/{label}/video/{at:05d}.jpg", jpeg(frame))
    labelled.convert_all("frames", folder, copies=24, optimised_copies=100)


def with_tensors(decode, files, fixed):
    return clip.padded(torch.stack([clip.resized(decode(files[at])) for at in clip.draw(len(files), fixed)]))


def with_pillow(files, fixed, draft=False):
    frames = []
    for at in clip.draw(len(files), fixed):
        image = jpeg_decoders.pillow(files[at])
        if draft:
            image.draft("RGB", clip.CONTENT[::-1])
        frames.append(pil_to_tensor(image.resize(clip.CONTENT[::-1], Image.Resampling.BILINEAR)))
    return clip.padded(torch.stack(frames))


def with_spdl(files, fixed):
    import spdl.io

    chosen = (spdl.io.demux_image(files[at]) for at in clip.draw(len(files), fixed))
    return [spdl.io.decode_packets(packets, filter_desc=clip.FFMPEG_LETTERBOX) for packets in chosen]


def dali(folder, cores, fixed=False):
    """DALI's reader of frame folders is deprecated in favour of an external source, as here."""
    from nvidia.dali import fn, pipeline_def

    samples = peers.listed(folder / "source")

    def batch():
        labels, clips = zip(*random.sample(samples, clip.BATCH), strict=True)
        chosen = [[files[at] for at in clip.draw(len(files), fixed)] for files in clips]
        frames = [[np.fromfile(file, np.uint8) for file in files] for files in zip(*chosen, strict=True)]
        return [np.array(labels), *frames]

    @pipeline_def(batch_size=clip.BATCH, num_threads=cores, device_id=None)
    def pipeline():
        labels, *files = fn.external_source(batch, num_outputs=1 + clip.FRAMES)
        frames = fn.stack(*(fn.resize(fn.decoders.image(file), size=clip.CONTENT) for file in files))
        place = {"start": [-clip.MARGIN], "shape": [labelled.SIDE], "axes": [1]}
        return fn.slice(frames, **place, out_of_bounds_policy="pad"), labels

    return peers.dali(pipeline(), len(samples) // clip.BATCH)


peer = partial(labelled.peer, batch=clip.BATCH)
with_torchvision = partial(with_tensors, jpeg_decoders.torchvision)
with_torchcodec = partial(with_tensors, jpeg_decoders.torchcodec)
CONTENDERS = labelled.ours(clip.stages, clip.BATCH) | {
    "loose files + torchvision": peer(peers.loose_files, with_torchvision),
    "loose files + torchcodec": peer(peers.loose_files, with_torchcodec),
    "webdataset + torchcodec": peer(peers.webdataset, with_torchcodec),
    "webdataset + torchvision": peer(peers.webdataset, with_torchvision),
    "webdataset + Pillow": peer(peers.webdataset, with_pillow),
    "Energon + torchvision": peer(peers.energon, with_torchvision),
    "LitData + torchvision": peer(peers.litdata, with_torchvision),
    "SPDL": peer(peers.spdl, with_spdl),
    "DALI": dali,
    "hand-tuned: Pillow's draft mode": peer(peers.loose_files, partial(with_pillow, draft=True)),
}
count = labelled.count
check = partial(labelled.check_agreement, CONTENDERS)
