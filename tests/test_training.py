"""The example trainer and the demo."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

import shardflow as sf
from shardflow.cli.demo import demo
from shardflow.convert import convert
from shardflow.training.model import masked_loss
from shardflow.training.settings import Settings
from tests.datasets import keys_of, numbered, write_dataset
from tests.examples import run_examples
from tests.launch import ENVIRONMENT, train_here, write_clips
from tests.videos import make_video, moving_frames

SMALL = Settings(epochs=1, global_batch_size=4, frames=2, size=8)


def converted(folder, format, names):
    """Sources that differ in size and length, the first being shorter than a clip."""
    for number, name in enumerate(names):
        path, shape = folder / "source" / name, (1 + number, 16, 16 + 2 * number)
        (path if format == "frames" else path.parent).mkdir(parents=True, exist_ok=True)
        if format == "videos":
            path.with_suffix(".mp4").write_bytes(make_video(*shape))
        for at, frame in enumerate(moving_frames(*shape) if format != "videos" else []):
            Image.fromarray(frame).save(
                path / f"{at}.jpg" if format == "frames" else path.with_suffix(".png")
            )
    convert(format, folder / "source", folder / "dataset", workers=1)
    return str(folder / "dataset")


@pytest.mark.parametrize("format", ["videos", "frames", "images"])
@pytest.mark.parametrize(("names", "classes"), [(["cat/a", "cat/b", "dog/c"], 2), (["a", "b", "c"], 3)])
def test_any_converted_dataset_trains(tmp_path, format, names, classes):
    run, steps = train_here(converted(tmp_path, format, names), SMALL)
    assert run.task.classes == classes
    assert sorted(keys_of(step.batch for step in steps)) == names
    assert all(0 < step.loss < 10 for step in steps)


def test_samples_beside_the_class_folders_are_left_out_and_counted(tmp_path):
    run, steps = train_here(converted(tmp_path, "images", ["cat/a", "dog/b", "stray"]), SMALL)
    assert sorted(keys_of(step.batch for step in steps)) == ["cat/a", "dog/b"]
    assert "leaving out 1 without a class" in run.task.description


def test_a_dataset_without_pictures_is_refused(tmp_path):
    with pytest.raises(sf.UsageError, match="no field 'video' or 'image'"):
        train_here(write_dataset(tmp_path, numbered(3)), SMALL)


def test_padding_adds_nothing_to_the_loss():
    logits, labels = torch.tensor([[2.0, 0], [0, 1], [9, 0]]), torch.tensor([0, 0, 1])
    loss = masked_loss(logits, labels, torch.tensor([False, False, True]))
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits[:2], labels[:2]))
    assert masked_loss(logits, labels, torch.ones(3, dtype=torch.bool)) == 0


def test_a_finished_run_goes_on_only_with_more_epochs_and_the_same_plan(tmp_path):
    url, settings = write_clips(tmp_path / "clips", 11), replace(SMALL, checkpoint=str(tmp_path / "a/run.pt"))
    assert {step.epoch for step in train_here(url, settings)[1]} == {0}
    assert train_here(url, settings)[1] == []
    with pytest.raises(sf.UsageError, match="seed was 0 and is now 1"):
        train_here(url, replace(settings, seed=1))
    assert {step.epoch for step in train_here(url, replace(settings, epochs=2))[1]} == {1}


def test_a_file_that_is_not_a_checkpoint_is_refused_and_kept(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sf.UsageError, match=r"notes\.txt is not a checkpoint"):
        train_here(write_clips(tmp_path / "clips", 11), replace(SMALL, checkpoint=str(notes)))
    assert notes.read_text() == "mine"


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "shardflow", "demo", "demo"]
    done = subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def test_the_demos_loss_falls_on_two_ranks(demo_run):
    losses = [float(loss) for loss in re.findall(r"  loss ([\d.]+)", demo_run[1])]
    assert "on 2 x cpu" in demo_run[1]
    assert losses[-1] < losses[0] / 2


def test_the_demo_leaves_a_users_folder_alone(tmp_path):
    (tmp_path / "videos").mkdir()
    with pytest.raises(sf.UsageError, match="would write over"):
        demo(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["videos"]


def test_the_docs_run_on_the_demos_dataset(demo_run):
    run_examples("docs/distributed.md", demo_run[0])
