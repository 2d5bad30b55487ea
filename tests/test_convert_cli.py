"""`shardflow convert` as a user runs it."""

import json
import os
import pty
import subprocess
import sys

from tests.examples import run_examples
from tests.sources import COMMAND, items_of, numbered_images, photo, picture_bytes, run_convert, write_files
from tests.videos import make_video

READER = """
from functools import partial
from shardflow.convert import Deferred, Encoded, Sample

def build(line):
    return Sample(line, {"text": Encoded("txt", line.upper().encode())})

def read(source, options):
    for line in source.read_text().split(options.settings.get("separator")):
        yield Deferred(line, partial(build, line), [source], {})
"""

SCRIPT = """
import threading, time
from shardflow.convert import Deferred, Sample, convert

def read(source, options):
    return (Deferred(str(n), lambda n=n: Sample("", {}, {"n": n}), [], {}) for n in range(4))

threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
print(convert(read, ".", "out", shard_size=1, workers=2).shards)
"""


def imported(*arguments):
    result = run_convert(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_loads_nothing_heavy_and_converting_needs_no_torch(tmp_path):
    assert not {"numpy", "pyarrow", "av"} & imported("--help")
    modules = imported("images", numbered_images(tmp_path / "in", 2), tmp_path / "out", "--short-side", 8)
    assert "numpy" in modules and "torch" not in modules


def test_an_error_is_one_line_and_names_stay_text(tmp_path):
    source = write_files(numbered_images(tmp_path / "in", 3), {"class0/[bold]:cat:\x1b[2J.jpg": b"junk"})
    failed = run_convert("images", source, tmp_path / "out", "--optimize")
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert r"[bold]:cat:\x1b[2J.jpg" in failed.stderr

    done = run_convert("images", source, tmp_path / "out", "--optimize", "--skip-bad")
    assert (done.returncode, done.stderr) == (0, "")
    wrote, size, skipped = done.stdout.splitlines()
    assert wrote.startswith("Wrote 3 samples in 1 shard") and size.startswith("Size: ")
    assert skipped == f"Skipped 1 sample (1 bad); the reasons are in {tmp_path}/out/skipped.jsonl."


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "images", numbered_images(tmp_path / "in", 3), tmp_path / "out"]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"Writing" in shown


def test_a_reader_in_the_working_directory_runs_in_the_workers(tmp_path):
    write_files(tmp_path, {"mine.py": READER.encode(), "words": b"a,b,c"})
    options = ["--set", "separator=,", "--shard-size", "1KB"]
    run_convert("mine:read", "words", "out", *options, cwd=tmp_path, check=True)
    assert [item["text"] for item in items_of(tmp_path / "out").values()] == ["A", "B", "C"]


def test_a_script_with_threads_and_no_main_guard_can_convert(tmp_path):
    write_files(tmp_path, {"script.py": SCRIPT.encode()})
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("4\n", "")
    assert [item["n"] for item in items_of(tmp_path / "out").values()] == [0, 1, 2, 3]


def test_the_docs_run(tmp_path):
    rows = [{"name": "a", "file": "a.jpg", "xyxy": [[20, 40, 60, 80]], "label": 3}]
    files = {"videos/walk/a.mp4": make_video(8), "more-videos/run/b.mp4": make_video(6)}
    files |= {
        "photos/a.jpg": picture_bytes(photo(0, 256, 320)),
        "photos/boxes.json": json.dumps(rows).encode(),
    }
    item = run_examples("docs/converting.md", write_files(tmp_path, files))["item"]
    assert (item["image"].shape, item["boxes"].tolist()) == ((3, 128, 160), [[10, 20, 30, 40]])
    names = run_examples("docs/format.md", tmp_path)
    assert names["sample"]["video.mp4"] == files["videos/walk/a.mp4"]
    assert names["rows"]["num_frames"].to_pylist() == [8]
