"""Tars as other programs write them."""

import gzip
import io
import json
import tarfile

import shardflow as sf
from tests.datasets import picture
from tests.videos import moving_frames


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """From (name, bytes) pairs. In place of bytes, (tarfile type, target) makes a link or a folder."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (entry.type, entry.linkname), data = data, b""
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT, *, zipped=False):
    data = tar_bytes(members, format)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if zipped else data)
    return str(path)


def photos(numbers):
    for n in numbers:
        yield f"{n:04d}.cls", b"%d" % (n % 3)
        yield (
            f"{n:04d}.jpg",
            picture(moving_frames(1, *((24, 32) if n % 2 else (32, 24)), seed=n)[0], "jpg").data,
        )
        yield f"{n:04d}.json", json.dumps({"n": n} | ({"score": n / 10} if n % 5 else {})).encode()
        yield f"{n:04d}.txt", f"photo {n}".encode()


def photo_tars(folder, sizes, **options):
    starts = [sum(sizes[:at]) for at in range(len(sizes))]
    return [
        write_tar(folder / f"{at:03d}.tar", photos(range(start, start + size)), **options)
        for at, (start, size) in enumerate(zip(starts, sizes, strict=True))
    ]


def items(source, *stages, **options):
    """Without `__padding__`."""
    loaded = sf.Pipeline(source, *stages, **options)
    return [{name: value for name, value in item.items() if name != "__padding__"} for item in loaded]
