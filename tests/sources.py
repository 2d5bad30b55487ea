"""Small folders of source files, and ways to look at what conversion made of them."""

import io
import json
import subprocess
import sys
import time

import numpy as np
import psutil
from PIL import Image

import shardflow as sf

COMMAND = [sys.executable, "-m", "shardflow", "convert"]


def photo(seed=0, height=24, width=32):
    """Smooth RGB [H, W, 3], different for each seed."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(60, 180, (4, 4, 1)) + rng.integers(0, 30, (4, 4, 3))
    return np.array(
        Image.fromarray(blocks.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    )


def picture_bytes(pixels, format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def write_files(folder, files):
    """`files` maps names to bytes, or just lists names, each of which then gets a JPEG of its own."""
    for number, name in enumerate(files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files[name] if isinstance(files, dict) else picture_bytes(photo(number)))
    return folder


def numbered_images(folder, count):
    return write_files(folder, [f"class{number % 3}/{number:04d}.jpg" for number in range(count)])


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def info_of(dataset):
    return json.loads((dataset / "shardflow.json").read_text())["info"]


def items_of(dataset, *, decode=True, **options):
    stages = [sf.Decode()] if decode else []
    return {item["__key__"]: item for item in sf.Pipeline(sf.Shards(str(dataset), **options), *stages)}


def run_convert(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def assert_ended(processes):
    deadline = time.monotonic() + 10
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            pass
