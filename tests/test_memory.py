"""Memory is reused, but never while anything still refers to it."""

import gc
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageDraw
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.codecs import pool
from shardflow.codecs.rgb_image import image_memory, rgb_image
from shardflow.pipeline.batch import Buffers
from shardflow.pipeline.memory import plain_memory, shared_memory
from tests.datasets import images, plain, write_dataset

MB = 1 << 20


def test_a_block_comes_back_with_its_last_view():
    own = pool.Pool()
    array = own.empty((4, MB), np.uint8)
    address, view = array.ctypes.data, torch.from_numpy(array[1:])[2]
    del array
    assert own.idle_bytes == 0
    del view
    assert own.empty((MB - 5,), np.float32).ctypes.data == address


@given(st.lists(st.tuples(st.integers(1, 30 * MB), st.integers(0, 3)), max_size=40))
def test_arrays_never_overlap_and_idle_memory_is_bounded(steps):
    own, held, most = pool.Pool(), {}, 0
    for size, place in steps:
        array = own.empty((size,), np.uint8)
        assert not any(np.may_share_memory(array, other) for other in held.values())
        most = max(most, size + sum(map(len, held.values())))
        held[place] = array
    held = array = None
    assert own.idle_bytes <= most * 9 / 8 * 5 / 4 + 16 * MB


def test_dropping_a_pipeline_frees_what_its_batches_left(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, images(8, (128, 128))))
    pipeline = sf.Pipeline(source, sf.Decode(), batch_size=4)
    gc.collect()
    assert sum(len(batch["image"]) for batch in pipeline) == 8
    assert pool.POOL.idle_bytes
    del pipeline
    gc.collect()
    assert not pool.POOL.idle_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reuses shared memory")
def test_shared_memory_waits_for_both_the_tensor_and_the_array():
    empty = shared_memory()
    tensor, array = empty(MB)
    array[:], address = 7, array.ctypes.data
    assert tensor.is_shared()
    assert tensor.eq(7).all()
    row = array[5:9]
    del tensor, array
    other = empty(MB)
    assert other.array.ctypes.data != address
    del row
    tensor, array = empty(MB - 9)
    assert array.ctypes.data == address
    del array
    empty(MB).array[:] = 8
    assert tensor.eq(7).all()


def as_floats(item):
    return item | {
        "image": item["image"].to(torch.bfloat16).transpose(1, 2),
        "small": torch.ones(2).bfloat16(),
    }


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
@pytest.mark.parametrize("stages", [[], [sf.Map(as_floats)]], ids=["painted", "stacked"])
@pytest.mark.parametrize("through", ["threads", "workers", "DataLoader"])
def test_batches_that_the_trainer_keeps_stay_as_they_came(tmp_path, monkeypatch, through, stages, strategy):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    source = sf.Shards(write_dataset(tmp_path, images(120, (160, 160), "jpg")))

    def pipeline(**options):
        return sf.Pipeline(source, sf.Decode(), *stages, **options)

    expected = torch.stack([item["image"] for item in pipeline()]).unflatten(0, (-1, 2))
    if through == "DataLoader":
        loader = DataLoader(pipeline(batch_size=2), None, num_workers=2, multiprocessing_context="fork")
    else:
        loader = sf.Loader(pipeline(batch_size=2), **{through: 2})
    kept = {step: batch["image"][1, 2] for step, batch in enumerate(loader) if step % 7 == 0}
    assert len(kept) == 9
    assert all(torch.equal(plane, expected[step, 1, 2]) for step, plane in kept.items())


@pytest.mark.parametrize("workers", [0, 1])
def test_large_tensors_collate_as_small_ones_do(tmp_path, workers):
    def add(item):
        number = int(item["__key__"][-1])
        ones = torch.ones(100, 100)
        return {
            "same": ones * number,
            "ragged": ones[number:],
            "mixed": ones.to([torch.int32, torch.float32][number % 2]),
        }

    source = sf.Shards(write_dataset(tmp_path, images(4)))
    (batch,) = sf.Loader(sf.Pipeline(source, sf.Map(add), batch_size=4), workers=workers)
    items = list(sf.Pipeline(source, sf.Map(add)))
    assert plain(batch["ragged"]) == plain([item["ragged"] for item in items])
    for name in ("same", "mixed"):
        torch.testing.assert_close(batch[name], torch.stack([item[name] for item in items]))


def test_changing_an_image_leaves_another_of_the_same_frame_alone():
    (memory := image_memory(4, 6))[...] = 255
    images = [rgb_image(memory.transpose(2, 0, 1)[:3]) for _ in range(4)]
    images[0].putpixel((0, 0), (1, 2, 3))
    images[1].paste("red", (0, 0, 2, 2))
    ImageDraw.Draw(images[2]).point((0, 0), "blue")
    assert [image.getpixel((0, 0)) for image in images] == [(1, 2, 3), (255, 0, 0), (0, 0, 255), (255,) * 3]
    memory[0, 0, 0] = 9
    assert images[3].getpixel((0, 0)) == (9, 255, 255)  # it was not copied


def test_a_field_of_many_sizes_reserves_no_batch_until_it_stacks_again():
    asked, ragged = [], set()

    def batch(*sizes):
        buffers = Buffers(len(sizes), lambda size: asked.append(size) or plain_memory(size), ragged)
        items = [{"image": torch.full((size, 1024), size)} for size in sizes]
        for slot, item in enumerate(items):
            buffers.keep(slot, item)
        images = buffers.collate(items)["image"]
        assert [(len(image), int(image.min())) for image in images] == [(size, size) for size in sizes]
        return type(images), len(asked)

    assert [batch(8, 9), batch(9, 8)] == [(list, 1), (list, 1)]
    assert [batch(8, 8), batch(9, 9)] == [(torch.Tensor, 1), (torch.Tensor, 2)]


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}])
def test_sizes_may_be_numpys_integers(tmp_path, options):
    source = sf.Shards(write_dataset(tmp_path, images(2, (400, 400), "jpg")))

    def batches(side):
        stages = sf.Augment(sf.RandomCrop(side)), sf.Resize(side + 1, side + 1)
        return plain(list(sf.Pipeline(source, sf.Decode(), *stages, **options)))

    assert batches(np.int64(256)) == batches(256)
