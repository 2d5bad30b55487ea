"""HoHo's layout, with maps derived from photos: flat label regions, and depth that is smooth within them."""

import io
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import shardflow as sf
from benchmarks import peers
from benchmarks.footage import photos, write
from shardflow.convert import convert
from shardflow.recipes import hoho_scenes

TITLE = "Scenes: 18 PNG maps of 1024x768 with cameras, as PIL images"
TARGETS = {"shardflow": 1.1, "shardflow --optimize": 5.0}
SIZE, VIEWS, SCENES, SHARDS = (768, 1024), 6, 16, 4
MAPS, CAMERA = ("ade", "depth", "gestalt"), ("K", "R", "t", "pose_only_in_colmap")
WIREFRAME = ("wf_vertices", "wf_edges", "wf_classifications")


def regions(photo, blur, classes):
    blurred = photo.filter(ImageFilter.GaussianBlur(blur))
    return np.asarray(blurred.quantize(classes, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE))


def maps_of(photo, rng):
    """Each thing is a tilted plane with the photo's relief, in millimetres. One of them is sky, at 0."""
    things, parts = regions(photo, 12, 8), regions(photo, 6, 12)
    colours = rng.integers(0, 256, (256, 3), np.uint8)
    y, x = np.indices(SIZE, np.float32)
    near, down, across = (rng.uniform(*ends, 256)[things] for ends in [(12_000, 25_000), (-8, 0), (-3, 3)])
    relief = np.asarray(photo.convert("F").reduce(8).resize(photo.size, Image.Resampling.BICUBIC))
    depth = (near + down * y + across * x + 4 * relief) * (things != things[0, 0])
    arrays = {"ade": colours[things], "gestalt": colours[::-1][parts], "depth": depth.astype(np.uint16)}
    return {name: saved(partial(Image.fromarray(array).save, format="PNG")) for name, array in arrays.items()}


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def npy(array):
    return saved(lambda file: np.save(file, array))


def colmap_zip(file, ids, rng, points=3000):
    """Every view sees every point."""
    numbers = range(1, len(ids) + 1)
    seen = (
        " ".join(f"{x:g} {y:g} {n}" for n, (x, y) in enumerate(view))
        for view in rng.uniform(0, 768, (len(ids), points, 2))
    )
    cloud = enumerate(rng.normal(0, 5, (points, 3)))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cameras.txt", "1 SIMPLE_PINHOLE 1024 768 900 512 384\n")
        images = zip(numbers, ids, seen, strict=True)
        archive.writestr(
            "images.txt", "".join(f"{n} 1 0 0 0 0 0 {n} 1 {id}.jpg\n{xy}\n" for n, id, xy in images)
        )
        lines = (
            f"{n} {x:g} {y:g} {z:g} 9 9 9 1 {' '.join(f'{i} {n}' for i in numbers)}\n"
            for n, (x, y, z) in cloud
        )
        archive.writestr("points3D.txt", "".join(lines))


def scene_members(maps, rng):
    ids = sorted(f"{number:011x}" for number in rng.integers(0, 16**11, VIEWS))
    members = {"colmap.zip": saved(partial(colmap_zip, ids=ids, rng=rng))}
    for view, chosen in zip(ids, rng.choice(len(maps), VIEWS, replace=False), strict=True):
        camera = np.array([[900.0, 0, 512], [0, 900, 384], [0, 0, 1]]), np.eye(3), rng.normal(size=3), False
        members |= {f"{name}_{view}.png": data for name, data in maps[chosen].items()}
        members |= {f"{name}_{view}.npy": npy(value) for name, value in zip(CAMERA, camera, strict=True)}
    wireframe = rng.normal(size=(40, 3)).astype("f4"), rng.integers(0, 40, (60, 2)), rng.integers(0, 10, 60)
    return members | {f"{name}.npy": npy(value) for name, value in zip(WIREFRAME, wireframe, strict=True)}


def prepare(corpus: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    maps = [maps_of(photo, rng) for photo in photos(corpus, SIZE, 18)]
    (tars := folder / "published/data/train").mkdir(parents=True)
    for shard in range(SHARDS):
        with tarfile.open(tars / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for order in (f"{number:08x}" for number in range(shard, SCENES, SHARDS)):
                for suffix, data in scene_members(maps, rng).items():
                    write(path := folder / "loose" / order / suffix, data)
                    tar.add(path, f"{order}.{suffix}")
    convert("hoho", folder / "published", folder / "optimised", optimize=True)


def ours(dataset, folder, cores):
    return sf.Loader(hoho_scenes(folder / dataset, split="train", shuffle=True))


def with_pillow(data):
    (image := Image.open(io.BytesIO(data))).load()
    return image


def with_torchvision(data):
    import torch
    from torchvision.io import decode_png

    pixels = decode_png(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())  # it is interleaved already


def entry(decode, sample):
    """From members by their suffix in lower case, as webdataset gives them."""
    ids = sorted(name[6:-4] for name in sample if name.startswith("depth_"))
    arrays = {name[:-4]: np.load(io.BytesIO(data)) for name, data in sample.items() if name.endswith(".npy")}
    scene = {"order_id": sample["__key__"], "image_ids": ids, "colmap": sample["colmap.zip"]}
    scene |= {name: [decode(sample[f"{name}_{view}.png"]) for view in ids] for name in MAPS}
    scene |= {name: [arrays[f"{name.lower()}_{view}"] for view in ids] for name in CAMERA}
    return scene | {name: arrays[name].tolist() for name in WIREFRAME}


def unchanged(scene):
    return scene


def streamed(decode, folder, cores):
    from webdataset import WebDataset

    tars = sorted(map(str, folder.glob("published/data/train/*.tar")))
    scenes = WebDataset(tars, shardshuffle=len(tars)).shuffle(4).map(partial(entry, decode))
    return peers.data_loader(scenes, cores, batch_size=None, collate_fn=unchanged)


class Folders:
    def __init__(self, folder):
        self.scenes = sorted((folder / "loose").iterdir())

    def __len__(self):
        return len(self.scenes)

    def __getitem__(self, index):
        members = {path.name.lower(): path.read_bytes() for path in self.scenes[index].iterdir()}
        return entry(with_pillow, members | {"__key__": self.scenes[index].name})


def loose_files(folder, cores):
    return peers.data_loader(Folders(folder), cores, batch_size=None, shuffle=True, collate_fn=unchanged)


CONTENDERS = {
    "shardflow": partial(ours, "published"),
    "shardflow --optimize": partial(ours, "optimised"),
    "loose files + Pillow": loose_files,
    "webdataset + Pillow": partial(streamed, with_pillow),
    "webdataset + torchvision": partial(streamed, with_torchvision),
}


def count(batch) -> int:
    return 1


def digest(scene):
    maps = [(image.mode, image.size, hash(image.tobytes())) for name in MAPS for image in scene[name]]
    rest = [scene[name] for name in ("order_id", "image_ids", "colmap", *WIREFRAME)]
    return *rest, maps, [np.array(scene[name]).tolist() for name in CAMERA]


def check(folder: Path) -> None:
    epochs = {name: sorted(map(digest, make(folder, 1))) for name, make in CONTENDERS.items()}
    for name, epoch in epochs.items():
        if len(epoch) != SCENES or epoch != epochs["loose files + Pillow"]:
            raise AssertionError(f"{name} does not yield the scenes that Pillow reads from the loose files")
