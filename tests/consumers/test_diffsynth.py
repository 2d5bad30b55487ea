"""DiffSynth-Studio's own launcher, preprocessing and dataset."""

import os
import zlib

import numpy as np
import pytest
import torch

from shardflow.convert import convert
from shardflow.recipes.vace import vace_windows
from tests.datasets import psnr
from tests.vace_sources import COLOURS, ids, pixels, read_video, write_bundles

os.environ["HF_HUB_OFFLINE"] = "1"
pytest.importorskip("diffsynth")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diffsynth")
    convert("vace", write_bundles(folder / "source", [9, 9, 11]), folder / "windows", workers=1)
    return folder


@pytest.fixture(scope="module")
def pipe():
    from diffsynth.pipelines.wan_video import WanVideoPipeline

    return WanVideoPipeline(device="cpu", torch_dtype=torch.float32)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stock_launcher_sees_every_window_with_new_draws_in_each_epoch(folder, pipe, tmp_path, workers):
    from accelerate import Accelerator
    from diffsynth.diffusion import DiffusionTrainingModule, ModelLogger, launch_training_task

    seen = []

    class Toy(DiffusionTrainingModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv3d(3, 3, 1)

        def forward(self, data):
            target, control = pipe.preprocess_video(data["video"]), pipe.preprocess_video(data["vace_video"])
            seen.append((data["_window_name"], zlib.crc32(target.numpy()), zlib.crc32(control.numpy())))
            return (self.layer(control) - target).square().mean()

    model = Toy()
    before = model.layer.weight.clone()
    dataset = vace_windows(folder / "windows", mask=True, jitter=True, noise=True).as_map()
    launch_training_task(
        Accelerator(cpu=True), dataset, model, ModelLogger(tmp_path), num_workers=workers, num_epochs=3
    )
    names, targets, controls = zip(*seen, strict=True)
    assert [sorted(names[at : at + 3]) for at in (0, 3, 6)] == [[f"vace/window_00{n}" for n in range(3)]] * 3
    assert (len(set(targets)), len(set(controls))) == (3, 9)
    assert not torch.equal(before, model.layer.weight) and (tmp_path / "epoch-2.safetensors").exists()


def test_preprocess_video_gives_the_source_pixels(folder, pipe):
    item, bundle = vace_windows(folder / "windows", mask=True).as_map()[2], folder / "source/vace/window_002"
    assert pipe.check_resize_height_width(48, 64, len(item["video"])) == (48, 64, 9)
    for name, frames in {
        "video": read_video(bundle / "target.mp4")[:9],
        "vace_video": COLOURS[ids(9, 2)],
    }.items():
        expected = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
        torch.testing.assert_close(pipe.preprocess_video(item[name]), expected)
    mask = pipe.preprocess_video(item["vace_video_mask"], min_value=0, max_value=1)
    assert mask.shape == (1, 3, 9, 48, 64) and mask.unique().tolist() == [0, 1]
    assert pipe.preprocess_video(item["vace_reference_image"]).shape == (1, 3, 1, 48, 64)


@pytest.mark.parametrize("size", [(48, 64), (32, 32)])
def test_a_table_gives_what_the_stock_dataset_does(folder, tmp_path, size):
    from diffsynth.core import UnifiedDataset

    root, table = folder / "source/vace", tmp_path / "metadata.csv"
    table.write_text(
        'video,vace_video,prompt\nwindow_002/target.mp4,window_002/control.mp4,"an arm, lifting"\n'
    )
    operator = UnifiedDataset.default_video_operator(str(root), height=size[0], width=size[1])
    stock = UnifiedDataset(
        str(root), str(table), data_file_keys=["video", "vace_video"], main_data_operator=operator
    )
    convert("vace", table, tmp_path / "out", root=root, workers=1)
    (item,) = vace_windows(tmp_path / "out", height=size[0], width=size[1])
    assert item["prompt"] == stock[0]["prompt"]
    for name in ("video", "vace_video"):
        own, theirs = pixels(item[name]), np.stack(stock[0][name])
        assert own.shape == theirs.shape and psnr(own, theirs) > 30
