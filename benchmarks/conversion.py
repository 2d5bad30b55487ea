"""Times `shardflow convert` beside webdataset + `energon prepare` and LitData's `optimize`.

    python -m benchmarks.conversion CORPUS             # CORPUS holds some MP4 footage and JPEG photos
    python -m benchmarks.conversion CORPUS --scaling   # 100,000 against 1,000,000 files

shardflow is timed as a whole command, from starting Python until its files are flushed to disk. A peer is
timed twice over: its work alone, with imports loaded and nothing flushed, and with those two added.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.footage import footage, frames_of, jpeg, photos, videos, write, write_h264

CORES = len(os.sched_getaffinity(0))
CLASSES = 10
CLIP_FRAMES = 64


def make_images(corpus, folder, scale):
    files = cycle(map(jpeg, photos(corpus, (375, 500))))
    for number, data in enumerate(islice(files, round(20_000 * scale))):
        write(folder / f"class{number % CLASSES}/{number}.jpg", data)


def make_frames(corpus, folder, scale):
    frames = list(map(jpeg, footage(corpus, (720, 1280), CLIP_FRAMES)))
    for number in range(round(150 * scale)):
        for position, data in enumerate(frames):
            write(folder / f"class{number % CLASSES}/{number}/{position:05d}.jpg", data)


def make_videos(corpus, folder, scale):
    clips = []
    for path in videos(corpus):
        write_h264(clip := folder / "clip.mp4", islice(frames_of(path, (360, 640)), 150))
        clips.append(clip.read_bytes())
        clip.unlink()
    for number, data in enumerate(islice(cycle(clips), round(1_000 * scale))):
        write(folder / f"class{number % CLASSES}/{number}.mp4", data)


def listed(source):
    """Each sample's label and its file or folder."""
    classes = sorted(source.iterdir())
    return [(label, str(path)) for label, folder in enumerate(classes) for path in sorted(folder.iterdir())]


def members(path):
    if os.path.isdir(path):
        return {name: Path(path, name).read_bytes() for name in sorted(os.listdir(path))}
    return {path.rpartition(".")[2]: Path(path).read_bytes()}


def run_shardflow(format, source, dest):
    subprocess.run([sys.executable, "-m", "shardflow", "convert", format, source, dest], check=True)


def run_energon(format, source, dest):
    import webdataset
    from megatron.energon.cli.main import main as energon

    dest.mkdir()
    with webdataset.ShardWriter(f"{dest}/%06d.tar", maxsize=64e6, verbose=0) as writer:
        for number, (label, path) in enumerate(listed(source)):
            writer.write({"__key__": str(number), "cls": label, **members(path)})
    options = f"--non-interactive --no-progress --split-ratio 1,0,0 --skip-dataset-yaml --num-workers {CORES}"
    media = ["--media-metadata-by-extension"] if format == "videos" else []
    energon(["prepare", str(dest), *options.split(), *media], standalone_mode=False)


def litdata_sample(entry):
    label, path = entry
    files = list(members(path).values())
    return {"label": label, "data": files if len(files) > 1 else files[0]}


def run_litdata(format, source, dest):
    import litdata

    options = {"chunk_bytes": "64MB", "num_workers": CORES, "start_method": "fork", "verbose": False}
    litdata.optimize(litdata_sample, listed(source), str(dest), **options)


# A name, the function, and what it imports.
PEERS = [
    ("webdataset + energon", run_energon, "webdataset, megatron.energon.cli.main"),
    ("litdata", run_litdata, "litdata"),
]
# How to make the source, the peers, and the wanted ratio of their time to shardflow's.
WORKLOADS = {
    "images": (make_images, PEERS, 2),
    "frames": (make_frames, PEERS, 2),
    "videos": (make_videos, PEERS[:1], 1),
}


def quietly(function, *arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    function(*arguments)


def timed(function, format, source, dest):
    """Seconds until it returns, until its files are on disk, and of CPU, in a process of its own."""
    os.sync()
    before, start = os.times(), time.perf_counter()
    process = multiprocessing.get_context("fork").Process(
        target=quietly, args=(function, format, source, dest)
    )
    process.start()
    process.join()
    wall, after = time.perf_counter() - start, os.times()
    os.sync()
    flushed = time.perf_counter() - start
    if process.exitcode or folder_bytes(dest) < folder_bytes(source):
        sys.exit(f"{function.__name__} did not convert all of {source}.")
    shutil.rmtree(dest)
    return wall, flushed, sum(after[2:4]) - sum(before[2:4])


def folder_bytes(folder):
    return sum(os.path.getsize(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)


def import_seconds(modules):
    """In a new process. The modules are loaded into this one first, which also warms the file cache."""
    for module in modules.split(", "):
        __import__(module)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import os, {modules}; os._exit(0)"], check=True)
    return time.perf_counter() - start


def compare(corpus, scratch, formats, scale, repeats):
    os.environ |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "DATA_OPTIMIZER_CACHE_FOLDER": str(scratch / "litdata-chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(scratch / "litdata-data"),
    }
    imports = {name: import_seconds(modules) for name, _, modules in PEERS}
    for format in formats:
        make, peers, target = WORKLOADS[format]
        make(corpus, source := scratch / format, scale)
        size = f"{len(listed(source)):,} samples, {folder_bytes(source) / 1e6:,.0f} MB"
        print(f"\n{format}: {size}, {CORES} cores; the target is {target}x")
        runs = {name: (function, []) for name, function, _ in [("shardflow", run_shardflow, ""), *peers]}
        for _ in range(repeats):
            for function, times in runs.values():
                times.append(timed(function, format, source, scratch / "out"))
        ours = statistics.median(wall for wall, *_ in runs["shardflow"][1])
        for name, (_, times) in runs.items():
            wall, flushed, cpu = map(statistics.median, zip(*times, strict=True))
            line = f"  {name:21}{wall:6.2f} s ({min(times)[0]:.2f} to {max(times)[0]:.2f}), CPU {cpu:5.2f} s"
            if name in imports:
                whole = flushed + imports[name]
                line += f": {wall / ours:.2f}x; with imports and flush {whole:.2f} s: {whole / ours:.2f}x"
            print(line, flush=True)
        shutil.rmtree(source)


def scaling(corpus, scratch, scale):
    data = jpeg(next(photos(corpus, (32, 32))))
    source, made = scratch / "tiny", 0
    for files in (round(100_000 * scale), round(1_000_000 * scale)):
        for number in range(made, made := files):  # links, to spare the disk's inodes
            path = source / f"class{number // 1000}/{number}.jpg"
            if number % 1000:
                os.link(path.with_stem(str(number // 1000 * 1000)), path)
            else:
                write(path, data)
        start, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", "shardflow", "convert", "images", source, scratch / "out"]
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            peak = max(peak, driver.memory_info().rss)
            time.sleep(0.02)
        if driver.returncode:
            sys.exit("The conversion failed.")
        wall = time.perf_counter() - start
        print(
            f"{files:>9,} files: {wall:.1f} s, {wall / files * 1e6:.0f} us a file, driver {peak / 1e6:.0f} MB"
        )
        shutil.rmtree(scratch / "out")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of samples")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to test")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        if arguments.scaling:
            scaling(arguments.corpus, Path(scratch), arguments.scale)
        else:
            compare(arguments.corpus, Path(scratch), arguments.only, arguments.scale, arguments.repeats)


if __name__ == "__main__":
    main()
