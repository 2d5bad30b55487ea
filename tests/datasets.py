"""Small real datasets for tests."""

import io

import numpy as np
import torch
from PIL import Image

from shardflow.codecs import arrays
from shardflow.shards.index_file import parse_receipt
from shardflow.shards.manifest import Manifest, index_path
from shardflow.shards.planning_tables import gather
from shardflow.shards.writer import Encoded, Sample, TarWriter
from shardflow.storage import Storage, join, normalize
from tests.videos import make_video, moving_frames


def picture(pixels, extension="png", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, {"jpg": "JPEG"}.get(extension, extension), **options)
    return Encoded(extension, file.getvalue())


def npy(array):
    return Encoded("npy", arrays.encode(np.asarray(array)))


def write_shard(storage, folder, path, samples, schema):
    with storage.create(join(folder, path)) as file:
        writer = TarWriter(file, schema, {})
        for sample in samples:
            writer.add(sample)
        shard, index_file = writer.finish(path)
    storage.write(join(folder, index_path(path)), index_file)
    return shard


def write_dataset(folder, samples, shard_sizes=None, *, storage_options=None):
    """Store the samples in shards of these sizes, or in one. Returns the dataset's URL."""
    samples, folder, storage = list(samples), normalize(folder), Storage(storage_options)
    schema = {name: kind for sample in samples for name, kind in sample.kinds.items()}
    ends = np.cumsum(shard_sizes or [len(samples)]).tolist()
    shards = [
        write_shard(storage, folder, f"{number:05d}.tar", samples[start:end], schema)
        for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
    receipts = (parse_receipt(storage.read(join(folder, shard.index_path))) for shard in shards)
    gather(storage, folder, receipts, Manifest([], [])).write(storage, folder)
    return folder


def numbered(count, prefix=""):
    """Samples that are nothing but a number."""
    return [Sample(f"{prefix}{n:05d}", {}, {"number": n}) for n in range(count)]


def images(count, size=(24, 32), extension="png"):
    """`size` may be a function of the sample's number."""
    for n in range(count):
        pixels = moving_frames(1, *(size(n) if callable(size) else size), seed=n)[0]
        yield Sample(f"{n:05d}", {"image": picture(pixels, extension)}, {"number": n}, {"image": "picture"})


def videos(lengths, height=48, width=64):
    for n, length in enumerate(lengths):
        video = Encoded("mp4", make_video(length, height, width, seed=n))
        yield Sample(f"v{n:04d}", {"video": video}, {"number": n}, {"video": "picture/time"})


def frame_folders(lengths, height=24, width=32, extension="png", fps=25):
    for n, length in enumerate(lengths):
        frames = [picture(frame, extension) for frame in moving_frames(length, height, width, seed=n)]
        yield Sample(f"f{n:04d}", {"video": frames}, {"number": n, "fps": fps}, {"video": "picture/time"})


def keys_of(batches):
    """Every key in these batches, padding aside."""
    return [
        key
        for batch in batches
        for key, padding in zip(batch["__key__"], batch["__padding__"], strict=True)
        if not padding
    ]


def plain(value):
    """Batches as nested lists and bytes, which compare with `==`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        return array.shape, str(array.dtype), array.tobytes()
    if isinstance(value, dict):
        return {name: plain(entry) for name, entry in value.items()}
    return [plain(entry) for entry in value] if isinstance(value, list | tuple) else value


def psnr(first, second):
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))
