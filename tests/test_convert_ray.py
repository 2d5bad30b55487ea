"""--ray, on a real cluster of two nodes."""

import signal
import socket
import time

import psutil
import pytest

from shardflow.convert import convert
from shardflow.errors import UsageError
from tests.examples import ROOT
from tests.ray_cluster import kill_tree, ray_cluster  # noqa: F401
from tests.sources import assert_ended, files_of, numbered_images, run_convert, write_files

# The images format, but the first task on each node notes its process and hangs in the middle of its shard.
READER = b"""
import os, sys, time
from functools import partial
from shardflow.convert import Deferred
from shardflow.convert.readers import images

def build(sample, traps):
    if "ray" in sys.modules and sample.key[-1] in "13579":
        node = sys.modules["ray"].get_runtime_context().get_node_id()
        if not os.path.lexists(trap := f"{traps}/{node}"):
            os.symlink(str(os.getpid()), trap)
            time.sleep(200)
    return sample

def read(source, options):
    for sample in images.read(source, options):
        make = partial(build, sample, os.path.abspath("traps"))
        yield Deferred(sample.key, make, [sample.fields["image"]], sample.kinds)
"""
SCRIPT = ROOT / "scripts/convert_ray.sh"
OPTIONS = ["--shard-size", "12KB", "--short-side", "16"]


@pytest.fixture
def cluster(request):
    return request.getfixturevalue("ray_cluster")


def hanging(cluster, folder, nodes):
    """Start a conversion. Returns it and the workers, once one hangs on each of so many nodes."""
    numbered_images(write_files(folder, {"trapped.py": READER}) / "source", 60)
    (traps := folder / "traps").mkdir()
    command = ["convert", "trapped:read", "source", "out", *OPTIONS, "--ray", cluster.address]
    driver = cluster.start(*command, cwd=folder)
    while len(list(traps.iterdir())) < nodes:
        assert driver.poll() is None, driver.communicate()
        time.sleep(0.05)
    return driver, [psutil.Process(int(str(trap.readlink()))) for trap in traps.iterdir()]


def test_an_address_without_a_cluster_is_refused_at_once(tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="no Ray cluster answers"):
            convert("images", tmp_path, tmp_path / "out", ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_the_launch_script_names_a_bad_file_as_a_local_run_does(cluster, tmp_path):
    source = write_files(numbered_images(tmp_path / "source", 3), {"class0/bad.jpg": b"junk"})
    driver = cluster.start(cluster.address, "images", source, tmp_path / "out", program=SCRIPT)
    assert driver.communicate() == ("", run_convert("images", source, tmp_path / "local").stderr)
    assert driver.returncode == 1


def test_ctrl_c_ends_the_tasks(cluster, tmp_path):
    driver, workers = hanging(cluster, tmp_path, nodes=1)
    driver.send_signal(signal.SIGINT)
    assert driver.communicate(timeout=30) == ("", "")
    assert driver.returncode == 130
    assert_ended(workers)


def test_index_gives_the_bytes_that_conversion_did(cluster, tmp_path):
    convert("images", numbered_images(tmp_path / "source", 20), out := tmp_path / "out", shard_size="12KB")
    before = files_of(out)
    for name in before:
        if not name.endswith(".tar"):
            (out / name).unlink()
    driver = cluster.start("index", out, "--ray", cluster.address)
    assert (driver.communicate()[1], driver.returncode) == ("", 0)
    assert files_of(out) == before


def test_losing_a_worker_and_a_whole_node_changes_no_byte(cluster, tmp_path):
    """Last, since it leaves the cluster with one node."""
    driver, workers = hanging(cluster, tmp_path, nodes=2)
    (on_head,) = (worker for worker in workers if cluster.second_node not in worker.parents())
    assert list((tmp_path / "out").glob(".*.partial"))
    kill_tree(cluster.second_node)
    on_head.kill()
    assert (driver.communicate(timeout=120)[1], driver.returncode) == ("", 0)
    run_convert("trapped:read", "source", "local", *OPTIONS, cwd=tmp_path, check=True)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "local")
