"""Keeps a zipped COLMAP text model in step with pictures that are resized, cropped, padded or flipped."""

import io
import zipfile
from collections.abc import Callable
from posixpath import basename

import numpy as np

from shardflow.codecs.registry import check_inflated_size, guarded
from shardflow.errors import BadDataError
from shardflow.sample import Size

Move = Callable[
    [Size], tuple[np.ndarray, Size]
]  # from a camera's size to a 3x3 map of pixels, and its new size

_FITTING_ERROR = 1e-3  # a torchvision transform's matrix is estimated, and so never quite diagonal
_TWO_FOCAL_LENGTHS = frozenset(
    ["PINHOLE", "OPENCV", "OPENCV_FISHEYE", "FULL_OPENCV", "FOV", "THIN_PRISM_FISHEYE"]
)
# Each model with one focal length, and the one that holds it with two, and so many distortion terms.
_GENERALISED = {
    "SIMPLE_PINHOLE": ("PINHOLE", 0),
    "SIMPLE_RADIAL": ("OPENCV", 4),
    "RADIAL": ("OPENCV", 4),
    "SIMPLE_RADIAL_FISHEYE": ("OPENCV_FISHEYE", 4),
    "RADIAL_FISHEYE": ("OPENCV_FISHEYE", 4),
}


def moved(archive: bytes, move: Move, *, deflate: bool = False) -> bytes:
    """The model with new cameras and image points. Poses and 3D points stay as they are.

    Deflating the new zip costs more than all the rest, so it is for storing alone.
    """
    return guarded(_moved, archive, move, zipfile.ZIP_DEFLATED if deflate else zipfile.ZIP_STORED)


def _moved(archive: bytes, move: Move, compression: int) -> bytes:
    with zipfile.ZipFile(io.BytesIO(archive)) as source:
        check_inflated_size(sum(entry.file_size for entry in source.infolist()))
        files = {name: source.read(name) for name in source.namelist()}
    cameras, images = (
        [name for name in files if basename(name) == own] for own in ("cameras.txt", "images.txt")
    )
    if len(cameras) != 1 or len(images) != 1 or any(basename(name) == "cameras.bin" for name in files):
        raise BadDataError(
            "its cameras can follow the pictures only in a zip of one COLMAP text model "
            "(cameras.txt and images.txt); leave the field out, or keep the pictures as they are"
        )
    camera_lines, matrices = files[cameras[0]].splitlines(), {}
    for at, line in enumerate(camera_lines):
        if _is_entry(line):
            camera_lines[at], matrices[int(line.split()[0])] = _move_camera(line.decode(), move)
    if all((matrix == np.eye(3)).all() for matrix in matrices.values()) and (
        camera_lines == files[cameras[0]].splitlines()
    ):
        return archive
    files[cameras[0]] = b"\n".join([*camera_lines, b""])
    files[images[0]] = _move_images(files[images[0]], matrices)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as result:
        for name, data in files.items():
            result.writestr(zipfile.ZipInfo(name), data, compression)
    return out.getvalue()


def _is_entry(line: bytes) -> bool:
    return line.lstrip()[:1] not in (b"", b"#")


def _move_camera(line: str, move: Move) -> tuple[bytes, np.ndarray]:
    number, model, width, height, *words = line.split()
    old = int(height), int(width)
    matrix, size = move(old)
    if size == old and (matrix == np.eye(3)).all():
        return line.encode(), matrix
    if max(abs(matrix[0, 1]), abs(matrix[1, 0])) > _FITTING_ERROR * abs(matrix.diagonal()[:2]).min():
        raise BadDataError("a COLMAP camera cannot follow a rotation or shear; leave the field out")
    values, scale, shift = [float(word) for word in words], matrix.diagonal()[:2], matrix[:2, 2]
    if model in _GENERALISED and scale[0] != scale[1]:
        model, terms = _GENERALISED[model]
        values = [values[0], *values, *[0.0] * (3 + terms - len(values))]
    if model not in _GENERALISED and model not in _TWO_FOCAL_LENGTHS:
        raise BadDataError(
            f"a COLMAP camera of the model {model} cannot follow its picture; leave the field out"
        )
    focals = 1 if model in _GENERALISED else 2
    values[:focals] = values[:focals] * scale[:focals]
    values[focals : focals + 2] = values[focals : focals + 2] * scale + shift
    return " ".join(map(str, [number, model, size[1], size[0], *map(float, values)])).encode(), matrix


def _move_images(text: bytes, matrices: dict[int, np.ndarray]) -> bytes:
    """An image has a line for its pose and camera, and one, maybe empty, of points as x, y and an id."""
    lines, out = iter(text.splitlines()), []
    for line in lines:
        out.append(line)
        if _is_entry(line):
            matrix, words = matrices[int(line.split()[8])], next(lines, b"").split()
            for axis in (0, 1):
                values = np.array(words[axis::3], float) * matrix[axis, axis] + matrix[axis, 2]
                words[axis::3] = (b"%.4f " * len(values) % tuple(values.tolist())).split()
            out.append(b" ".join(words))
    return b"\n".join([*out, b""])
