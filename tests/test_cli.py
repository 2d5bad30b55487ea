"""The manners that all commands share, seen from outside their process."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from shardflow.cli import COMMANDS
from tests.datasets import images, write_dataset
from tests.sources import numbered_images

PYTHON = [sys.executable, "-m", "shardflow"]
# Makes the package named first look as if it were not installed.
WITHOUT = "import sys; sys.modules[sys.argv.pop(1)] = None; from shardflow.cli import main; main()"
ENDLESS = """
import pathlib, shardflow as sf

def mark(item):
    pathlib.Path("running").touch()
    return item

def make():
    return sf.Pipeline(sf.Mix([sf.Shards("data")], epoch_size=10**9), sf.Map(mark), batch_size=2)
"""


def run(*arguments, cwd, command=PYTHON, **environment):
    command = [*command, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


def imports_and_errors(result):
    lines = result.stderr.splitlines()
    timed = [line for line in lines if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip() for line in timed}, [line for line in lines if line not in timed]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manners")
    samples = list(images(4))
    samples[0].metadata["caption"] = "猫"
    write_dataset(folder / "data", samples)
    numbered_images(folder / "photos", 2)
    (folder / "endless.py").write_text(ENDLESS)
    return folder


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_loads_nothing_heavy(folder, command):
    result = run(*command, "--help", cwd=folder, PYTHONPROFILEIMPORTTIME="1")
    modules, errors = imports_and_errors(result)
    assert result.stdout.startswith("Usage: shardflow") and not errors and "typer" in modules
    assert not modules & {"numpy", "pyarrow", "av", "PIL", "torch", "fsspec", "rich.console"}


def test_help_takes_under_three_tenths_of_a_second_of_processor_time(folder):
    def cost():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run("--help", cwd=folder).check_returncode()
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    assert any(cost() < 0.3 for _ in range(5))  # the first may have to compile


@pytest.mark.parametrize(
    ("arguments", "needs_torch"),
    [
        ("convert images photos converted", False),
        ("index data --out indexed", False),
        ("info data", False),
        ("verify data", False),
        ("preview data --out page.html", True),
        ("profile data --seconds 0", True),
    ],
)
def test_off_a_terminal_output_is_plain_and_torch_is_loaded_only_if_needed(folder, arguments, needs_torch):
    result = run(*arguments.split(), cwd=folder, PYTHONPROFILEIMPORTTIME="1", TERM="xterm")
    modules, errors = imports_and_errors(result)
    assert (result.returncode, errors, "torch" in modules) == (0, [], needs_torch)
    assert result.stdout and all(line.isprintable() for line in result.stdout.split("\n"))


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_the_json(folder):
    ours, theirs = pty.openpty()
    command, environment = [*PYTHON, "info", "data", "--json"], os.environ | {"TERM": "xterm"}
    printed = subprocess.check_output(command, cwd=folder, stderr=theirs, env=environment)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"Reading the index" in shown and json.loads(printed)["samples"] == 4


def test_an_ascii_terminal_gets_escapes(folder):
    assert r"\u732b" in run("info", "data", cwd=folder, PYTHONIOENCODING="ascii").stdout


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        ("demo endless.py", "name another folder"),
        ("convert image photos out", "images"),
        ("index photos", "name a dataset's folder"),
        ("info photos", "name a dataset's folder"),
        ("info data --storage-option secret", "name=value"),
        ("verify photos", "name a dataset's folder"),
        ("preview data --out sheet.jpg", ".png or .html"),
        ("profile endless:missing", "check the name"),
    ],
)
def test_an_error_is_one_sentence_with_the_way_out(folder, arguments, way_out):
    result = run(*arguments.split(), cwd=folder)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("Error: ") and way_out in result.stderr and ". " not in result.stderr


@pytest.mark.parametrize(
    ("package", "arguments", "extra"),
    [
        ("s3fs", "info s3://bucket/data --storage-option endpoint_url=http://127.0.0.1:1", "s3"),
        ("aiohttp", "info http://127.0.0.1:1/data", "http"),
        ("ray", "convert images photos out --ray 127.0.0.1:1", "ray"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(folder, package, arguments, extra):
    result = run(package, *arguments.split(), cwd=folder, command=[sys.executable, "-c", WITHOUT])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"pip install 'shardflow[{extra}]'" in result.stderr


def test_ctrl_c_stops_a_command_and_its_workers(folder):
    command = [*PYTHON, "profile", "endless:make", "--seconds", "1000", "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, cwd=folder, start_new_session=True, text=True, **pipes) as process:
        try:
            while not ((folder / "running").exists() and len(workers := process.children(True)) >= 2):
                assert process.poll() is None
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, errors.strip()) == (130, "")
    assert not psutil.wait_procs(workers, timeout=5)[1]
