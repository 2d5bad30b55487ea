import math
import random
from functools import partial
from pathlib import Path

from torchvision.transforms import v2

import shardflow as sf
from benchmarks import jpeg_decoders, labelled, peers
from benchmarks.footage import jpeg, photos, write
from benchmarks.labelled import SIDE

TITLE = "Images: 500x375 JPEG, random resized crop to 224"
TARGETS = {"shardflow": 1.5, "shardflow --optimize": 2.5}
SIZE, BATCH = (375, 500), 64
RATIO = (3 / 4, 4 / 3)
WHOLE = {"scale": (1, 1), "ratio": (4 / 3, 4 / 3)}
CROPS = {False: v2.RandomResizedCrop(SIDE), True: v2.RandomResizedCrop(SIDE, **WHOLE)}


def prepare(corpus: Path, folder: Path) -> None:
    for label, photo in enumerate(photos(corpus, SIZE)):
        write(folder / f"distinct/{label:02d}/photo.jpg", jpeg(photo))
    labelled.convert_all("images", folder, copies=64, optimised_copies=64)


def stages(fixed):
    return [sf.Decode(), sf.Augment(sf.RandomResizedCrop(SIDE, **(WHOLE if fixed else {})))]


def draw(fixed):
    """Top, left, height and width. As torchvision draws them."""
    for _ in range(0 if fixed else 10):
        area, ratio = (
            math.prod(SIZE) * random.uniform(0.08, 1),
            math.exp(random.uniform(*map(math.log, RATIO))),
        )
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= SIZE[0] and width <= SIZE[1]:
            return random.randint(0, SIZE[0] - height), random.randint(0, SIZE[1] - width), height, width
    return 0, 0, *SIZE


def with_tensors(decode, files, fixed):
    return CROPS[fixed](decode(files[0]))


def with_pillow(files, fixed):
    return v2.functional.pil_to_tensor(CROPS[fixed](jpeg_decoders.pillow(files[0])))


def with_spdl(files, fixed):
    import spdl.io

    top, left, height, width = draw(fixed)
    filters = f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
    return [spdl.io.decode_packets(spdl.io.demux_image(files[0]), filter_desc=filters)]


def dali(folder, cores, fixed=False):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=cores, device_id=None)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(folder / "source"), random_shuffle=True)
        area, ratio = WHOLE.values() if fixed else ((0.08, 1), RATIO)
        crops = fn.decoders.image_random_crop(files, random_area=area, random_aspect_ratio=ratio)
        return fn.resize(crops, size=[SIDE, SIDE]), labels

    return peers.dali(pipeline(), len(peers.listed(folder / "source")) // BATCH)


peer = partial(labelled.peer, batch=BATCH)
with_torchvision = partial(with_tensors, jpeg_decoders.torchvision)
CONTENDERS = labelled.ours(stages, BATCH) | {
    "loose files + torchvision": peer(peers.loose_files, with_torchvision),
    "loose files + torchcodec": peer(peers.loose_files, partial(with_tensors, jpeg_decoders.torchcodec)),
    "webdataset + torchvision": peer(peers.webdataset, with_torchvision),
    "webdataset + Pillow": peer(peers.webdataset, with_pillow),
    "Energon + torchvision": peer(peers.energon, with_torchvision),
    "LitData + torchvision": peer(peers.litdata, with_torchvision),
    "SPDL": peer(peers.spdl, with_spdl),
    "DALI": dali,
}
count = labelled.count
check = partial(labelled.check_agreement, CONTENDERS)
