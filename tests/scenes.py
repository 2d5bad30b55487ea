"""Small scenes in the layout of the published HoHo tars."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

from tests.datasets import npy, picture

IDS = ["0a1b2c3d4e5", "316540519e5", "89240277672", "f00000000ab"]  # two of them look like numbers
MAPS = ("depth", "ade", "gestalt")
COLOURS = np.array([[0, 0, 0], [255, 254, 1], [7, 200, 90], [128, 0, 255]], np.uint8)
DEPTHS = np.array([0, 255, 256, 65535], np.uint16)
POINT = np.array([0.1, -0.05, 1.0])  # every camera is at the origin, and sees this


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def intrinsics(size):
    return np.array([[50.0, 0, size[1] / 2], [0, 50, size[0] / 2], [0, 0, 1]])


def model(sizes):
    """A COLMAP model with a camera for each view, whose sizes are given by id."""
    cameras = images = "# a comment\n"
    for number, (view, (height, width)) in enumerate(sizes.items(), 1):
        x, y, _ = intrinsics((height, width)) @ POINT
        cameras += f"{number} SIMPLE_PINHOLE {width} {height} 50 {width / 2} {height / 2}\n"
        images += f"{number} 1 0 0 0 0 0 0 {number} {view}.jpg\n{x} {y} 1\n"
    track = " ".join(f"{number + 1} 0" for number in range(len(sizes)))
    points = f"1 {' '.join(map(str, POINT))} 9 9 9 0.5 {track}\n"
    return zipped({"cameras.txt": cameras, "images.txt": images, "points3D.txt": points})


def cameras_of(archive):
    """For each image of a pinhole model: its camera's size and matrix, and its first point."""
    files = unzipped(archive)
    cameras, images = (
        [line.split() for line in files[name].splitlines() if not line.startswith("#")]
        for name in ("cameras.txt", "images.txt")
    )
    found = {}
    for pose, points in zip(images[::2], images[1::2], strict=True):
        _, _, width, height, *focal, x, y = next(camera for camera in cameras if camera[0] == pose[8])
        matrix = np.array([[focal[0], 0, x], [0, focal[-1], y], [0, 0, 1]], float)
        found[pose[9].removesuffix(".jpg")] = (int(height), int(width)), matrix, np.array(points[:2], float)
    return found


def scene(seed, sizes=((24, 32),) * 4):
    """Members by suffix. Gestalt maps have a palette, and the last view's pose is only in COLMAP."""
    rng, sizes = np.random.default_rng(seed), dict(zip(IDS, sizes, strict=False))
    members = {"colmap.zip": model(sizes)}
    for view, size in sizes.items():
        depth, ade, gestalt = rng.integers(0, 4, (3, *size), np.uint8)
        (gestalt := Image.fromarray(gestalt)).putpalette(COLOURS.tobytes())
        posed = view != IDS[-1]
        maps = {"gestalt": gestalt, "ade": COLOURS[ade], "depth": DEPTHS[depth]}
        camera = {"K": intrinsics(size), "R": rng.normal(size=(3, 3)), "t": rng.normal(size=3)}
        members |= {f"{name}_{view}.png": picture(pixels).data for name, pixels in maps.items()}
        members |= {f"{name}_{view}.npy": npy(value * posed).data for name, value in camera.items()}
        members[f"pose_only_in_colmap_{view}.npy"] = npy(not posed).data
    return members | {
        "wf_vertices.npy": npy(rng.normal(size=(5, 3)).astype(np.float32)).data,
        "wf_edges.npy": npy(rng.integers(0, 5, (4, 2))).data,
        "wf_classifications.npy": npy(rng.integers(0, 10, 4)).data,
    }


def named(scenes):
    return [(f"{order}.{suffix}", data) for order, own in scenes.items() for suffix, data in own.items()]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def publish(folder, **splits):
    for split, scenes in splits.items():
        write_tar(folder / "data" / split / "0.tar", named(scenes))
    return folder


def plain_entry(order, members, ids=IDS):
    """What Pillow and NumPy make of the members."""

    def load(suffix):
        if suffix not in members:
            return None
        file = io.BytesIO(members[suffix])
        if suffix.endswith("npy"):
            return np.load(file)
        return Image.open(file) if suffix.startswith("depth") else Image.open(file).convert("RGB")

    entry = {"order_id": order, "image_ids": ids, "colmap": members["colmap.zip"]}
    entry |= {name: [load(f"{name}_{view}.png") for view in ids] for name in MAPS}
    entry |= {name: [load(f"{name}_{view}.npy") for view in ids] for name in "KRt"}
    entry["pose_only_in_colmap"] = [load(f"pose_only_in_colmap_{view}.npy").item() for view in ids]
    return entry | {name[:-4]: load(name).tolist() for name in members if name.startswith("wf_")}


def comparable(value):
    """With its types, so that a tensor does not pass for an array."""
    if isinstance(value, dict):
        return {name: comparable(own) for name, own in value.items() if name[:2] != "__" and name != "split"}
    if isinstance(value, list):
        return [comparable(entry) for entry in value]
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else (type(value), value)
