"""A conversion that is interrupted in any way can be finished, and then has the same bytes."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

from shardflow.convert import convert, driver
from shardflow.errors import BadDataError, StorageError, UsageError
from shardflow.storage import Retry, Storage
from tests.sources import COMMAND, assert_ended, files_of, items_of, numbered_images, run_convert, write_files

SMALL = {"shard_size": "8KB", "workers": 1}


class Crash(BaseException):
    pass


def interrupt(source, dest, after, **options):
    def crash(phase, done, total):
        if phase == "Writing" and done >= after:
            raise Crash

    with pytest.raises(Crash):
        convert("images", source, dest, progress=crash, **SMALL | options)


@pytest.fixture
def source(tmp_path):
    return numbered_images(tmp_path / "source", 18)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def uninterrupted(source, **options):
    convert("images", source, clean := source.parent / "clean", overwrite=True, **SMALL | options)
    return files_of(clean)


def test_finished_shards_are_kept(source, dest):
    interrupt(source, dest, after=6)
    with pytest.raises(UsageError, match=r"is unfinished; run .* again"):
        items_of(dest)
    inodes = {path: path.stat().st_ino for path in dest.glob("*.tar")}
    assert convert("images", source, dest, **SMALL).kept_shards == len(inodes) > 1
    assert all(path.stat().st_ino == inode for path, inode in inodes.items())
    assert files_of(dest) == uninterrupted(source)


def test_a_changed_source_has_its_shard_written_again(source, dest):
    interrupt(source, dest, after=18)
    changed = source / "class0/0003.jpg"
    data = bytearray(changed.read_bytes())
    data[-5] ^= 1
    changed.write_bytes(data)
    report = convert("images", source, dest, **SMALL)
    assert report.kept_shards == report.shards - 1
    assert files_of(dest) == uninterrupted(source)


def test_removed_sources_leave_no_shard_behind(source, dest):
    interrupt(source, dest, after=18)
    for path in sorted(source.glob("class2/*"))[1:]:
        path.unlink()
    convert("images", source, dest, **SMALL)
    assert files_of(dest) == uninterrupted(source)


def test_changed_options_are_named(source, dest):
    interrupt(source, dest, after=6)
    with pytest.raises(UsageError, match="short_side=None, not 16"):
        convert("images", source, dest, short_side=16, **SMALL)
    convert("images", source, dest, short_side=16, overwrite=True, **SMALL)
    assert files_of(dest) == uninterrupted(source, short_side=16)


def test_samples_skipped_by_an_earlier_run_still_need_skip_bad(source, dest):
    write_files(source, {"class0/0000.jpg": b"junk"})
    interrupt(source, dest, after=6, skip_bad=True)
    with pytest.raises(BadDataError, match=r"0000\.jpg"):
        convert("images", source, dest, **SMALL)


@pytest.mark.parametrize("mode", ["new", "append", "overwrite"])
def test_a_crash_before_any_change_to_storage_can_be_recovered_from(tmp_path, monkeypatch, mode):
    old = write_files(tmp_path / "old", ["a/1.jpg"])
    new = write_files(tmp_path / "new", ["b/1.jpg", "b/2.jpg"])
    options = {"append": mode == "append", "overwrite": mode == "overwrite", "shard_size": 1, "workers": 1}
    changes_left = [float("inf")]

    def counted(method):
        def call(*arguments):
            changes_left[0] -= 1
            if changes_left[0] == -1:
                raise Crash
            return method(*arguments)

        return call

    for name in ("create", "write", "remove"):
        monkeypatch.setattr(Storage, name, counted(getattr(Storage, name)))
    results = []
    for changes in range(100):
        dest = tmp_path / str(changes)
        if mode != "new":
            convert("images", old, dest)
        changes_left[0] = changes
        try:
            convert("images", new, dest, **options)
            break
        except Crash:
            if mode == "append":
                assert list(items_of(dest)) in (["a/1"], ["a/1", "b/1", "b/2"])
            convert("images", new, dest, **options)
            results.append(files_of(dest))
    assert len(results) > 6
    assert all(result == files_of(dest) for result in results)


def flags_for(storage_options):
    return [f"--storage-option={name}={value}" for name, value in storage_options.items()]


def files_at(storage, url):
    urls = storage.list(url) + storage.list(f"{url}/index")
    return {each.removeprefix(f"{url}/"): storage.read(each) for each in urls}


def start(source, dest, *options):
    arguments = ["images", source, dest, "--shard-size", "8KB", "--workers", "2", *options]
    return psutil.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    )


def wait_for_shards(process, count, list_names):
    while process.poll() is None and sum(name.endswith(".tar") for name in list_names()) < count:
        time.sleep(0.01)
    return process.children(recursive=True)


@pytest.mark.parametrize("remote", [False, True])
def test_kills_at_random_moments_lose_nothing(tmp_path, request, remote):
    source, rng = numbered_images(tmp_path / "source", 60), random.Random(0)
    url, options = str(tmp_path / "dest"), {}
    if remote:
        bucket = request.getfixturevalue("s3")
        url, options = f"{bucket.url}/data", bucket.options
    storage, flags = Storage(options), flags_for(options)
    for shards in (2, 10) if remote else (1, 6, 12):
        process = start(source, url, *flags)
        workers = wait_for_shards(process, shards, lambda: storage.list(url))
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.communicate()
        assert_ended(workers)
    assert convert("images", source, url, storage_options=options, **SMALL).kept_shards > 5
    assert files_at(storage, url) == uninterrupted(source)


@pytest.mark.parametrize("stop", ["ctrl-c", "worker"])
def test_ctrl_c_or_a_killed_worker_ends_every_process(tmp_path, dest, stop):
    process = start(numbered_images(tmp_path / "source", 300), dest)
    workers = wait_for_shards(process, 3, lambda: map(str, dest.glob("*")))
    if stop == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        max(workers, key=lambda worker: worker.pid).kill()
    _, errors = process.communicate(timeout=20)
    assert process.returncode == (130 if stop == "ctrl-c" else 1)
    assert errors.strip() == "" if stop == "ctrl-c" else errors.startswith("Error: a worker process died")
    assert errors.count("\n") <= 1
    assert_ended(workers)
    assert not (dest / "shardflow.json").exists()


# In a mount namespace of its own, convert onto a disk that is too small, enlarge it, and convert again.
FULL_DISK = """
mount -t tmpfs -o size=64k tmpfs disk || exit 77
"$@" 2> errors && exit 1
cp -r disk/out early
mount -o remount,size=4m disk && "$@" && cp -r disk/out late
"""


def test_a_full_disk_is_an_error_even_with_skip_bad(source, tmp_path):
    (tmp_path / "disk").mkdir()
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    ):
        pytest.skip("no mount namespace can be made here")
    command = [*COMMAND, "images", source, "disk/out", "--shard-size", "8KB", "--workers", "2", "--skip-bad"]
    result = subprocess.run(["unshare", "-m", "sh", "-c", FULL_DISK, "-", *command], cwd=tmp_path)
    if result.returncode == 77:
        pytest.skip("no disk can be mounted here")
    assert result.returncode == 0
    (error,) = (tmp_path / "errors").read_text().splitlines()
    assert error.startswith("Error: Cannot write") and "No space left" in error
    clean = uninterrupted(source)
    tars = {name: data for name, data in files_of(tmp_path / "early").items() if name.endswith(".tar")}
    assert tars and tars.items() < clean.items()
    assert files_of(tmp_path / "late") == clean


@pytest.mark.parametrize(("room", "named"), [(20_000, "shard-000000.tar"), (1_000, "the list of samples")])
def test_a_full_temporary_folder_is_an_error_on_the_way_to_s3(source, s3, room, named):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    failed = run_convert(
        "images", source, s3.url, "--skip-bad", *flags_for(s3.options), preexec_fn=limit_files
    )
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: Cannot write") and named in failed.stderr
    assert not [name for name in Storage(s3.options).list(s3.url) if name.endswith(".tar")]


def test_a_bucket_that_fills_up_can_be_finished_later(source, s3, s3_proxy, monkeypatch):
    def fill_up(phase, done, total):
        if phase == "Writing" and done >= 6:
            s3_proxy.script(200, *[507] * 100)  # the worker still finds the marker

    monkeypatch.setattr(driver, "Storage", partial(Storage, retry=Retry(patience_seconds=0.3)))
    options = SMALL | {"storage_options": s3.through(s3_proxy).options, "skip_bad": True}
    with pytest.raises(StorageError, match=r"Cannot write .*shard-000003\.tar"):
        convert("images", source, s3.url, progress=fill_up, **options)
    s3_proxy.script()
    assert convert("images", source, s3.url, **options).kept_shards == 3
    assert files_at(Storage(s3.options), s3.url) == uninterrupted(source)


def test_a_second_conversion_into_the_same_folder_is_noticed(source, dest, tmp_path):
    def intrude(phase, done, total):
        if phase == "Writing" and done == total:
            interrupt(write_files(tmp_path / "other", ["x.jpg"]), dest, after=1, overwrite=True)

    with pytest.raises(StorageError, match="another conversion"):
        convert("images", source, dest, progress=intrude, **SMALL)
    assert not (dest / "shardflow.json").exists()


def test_the_marker_holds_no_credentials(source, s3):
    interrupt(source, s3.url, after=1, storage_options=s3.options)
    marker = Storage(s3.options).read(f"{s3.url}/unfinished.json").decode()
    assert json.loads(marker)["stamps"] and s3.options["secret"] not in marker
