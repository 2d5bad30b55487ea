"""Loader(device="cuda"). All but the last test need a GPU."""

from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_map_only

import shardflow as sf
from tests.datasets import images, plain, videos, write_dataset

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return sf.Shards(write_dataset(tmp_path_factory.mktemp("clips"), videos([40, 24, 32])))


def pipeline(clips, *stages):
    windows = sf.Decode(), sf.Window(4, step=2), sf.Augment(sf.RandomResizedCrop(128))
    return sf.Pipeline(clips, *windows, *stages, batch_size=4, shuffle=True)


def on_cpu(batches):
    return plain(tree_map_only(torch.Tensor, torch.Tensor.cpu, list(batches)))


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_unchanged(clips, workers):
    batches = list(sf.Loader(pipeline(clips), device="cuda", workers=workers))
    assert all(batch["video"].is_cuda and batch["__padding__"].is_cuda for batch in batches)
    assert on_cpu(batches) == plain(list(pipeline(clips)))


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_pictures_are_normalised_on_the_device(clips, dtype, tolerance):
    loader = sf.Loader(pipeline(clips), device="cuda", dtype=dtype, normalize=(0.5, 0.25))
    for batch, raw in zip(loader, pipeline(clips), strict=True):
        assert batch["video"].is_cuda and batch["video"].dtype == dtype
        assert torch.allclose(batch["video"].cpu().float(), (raw["video"] / 255 - 0.5) / 0.25, atol=tolerance)


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_batch_is_not_overwritten_while_a_slow_trainer_has_yet_to_read_it(clips, own_stream):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in sf.Loader(pipeline(clips), device="cuda"):
            torch.cuda._sleep(200_000_000)  # cycles, in which the host frees this batch and copies later ones
            sums.append(batch["video"].sum())
    torch.cuda.synchronize()
    assert [each.item() for each in sums] == [batch["video"].sum().item() for batch in pipeline(clips)]


@needs_gpu
def test_the_batch_that_is_copied_ahead_is_not_counted_as_received(clips):
    stopped, resumed = (sf.Loader(pipeline(clips), device="cuda") for _ in range(2))
    seen = list(islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert on_cpu([*seen, *resumed]) == plain(list(pipeline(clips)))


@needs_gpu
def test_a_map_may_put_tensors_on_the_gpu_itself(clips):
    stage = sf.Map(lambda item: item | {"twice": item["frame_indices"].cuda() * 2})
    for batch in sf.Loader(pipeline(clips, stage), device="cuda"):
        assert torch.equal(batch["twice"], batch["frame_indices"] * 2)


@needs_gpu
def test_the_batch_before_an_error_arrives(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, images(3)))
    stage = sf.Map(lambda item: item | {"share": 1 / (2 - item["number"])})
    batches = iter(sf.Loader(sf.Pipeline(source, sf.Decode(), stage, batch_size=2), device="cuda"))
    assert next(batches)["number"].tolist() == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_loader_says_so(clips):
    with pytest.raises(sf.UsageError, match="finds no GPU"):
        sf.Loader(pipeline(clips), device="cuda")
