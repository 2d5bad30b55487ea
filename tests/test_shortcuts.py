"""Each faster way of loading gives what the general way gives."""

import json
import queue
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.codecs import video
from shardflow.pipeline import executor, sizing
from shardflow.pipeline import pipeline as pipeline_module
from shardflow.pipeline.plain_job import PlainJob
from shardflow.pipeline.plan import Share
from shardflow.sample import Box
from shardflow.shards.writer import Encoded, Sample
from shardflow.stages.fields.warp import Warp
from tests.datasets import frame_folders, images, npy, plain, psnr, videos, write_dataset

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def flip_byte(path, marker):
    data = bytearray(path.read_bytes())
    data[data.rindex(marker)] ^= 1
    path.write_bytes(data)


class TestSmallSamples:
    @pytest.fixture
    def url(self, tmp_path):
        def fields(n):
            text, box = Encoded("txt", f"caption {n}".encode()), Encoded("json", json.dumps([n]).encode())
            return {"text": text, "box": box, "tokens": npy([n, n]), "other": Encoded("bin", bytes([n]))}

        kinds = dict.fromkeys(fields(0), "opaque")
        return write_dataset(tmp_path, [Sample(str(n), fields(n), {"number": n}, kinds) for n in range(9)])

    @pytest.mark.parametrize("stages", [[], [sf.Decode()]])
    @pytest.mark.parametrize("fields", [None, ["text"]])
    def test_they_load_as_others_do(self, url, stages, fields):
        def pipeline(*more):
            return sf.Pipeline(sf.Shards(url, fields=fields), *stages, *more, batch_size=4, shuffle=True)

        quick = pipeline()
        assert type(next(quick.work.plan.steps(Share(0, 0, 1, quick.topology)))[0]) is PlainJob
        assert plain(list(quick)) == plain(list(pipeline(sf.Map(lambda item: item))))

    def test_damage_is_named(self, url, tmp_path):
        flip_byte(tmp_path / "00000.tar", b"caption 5")
        with pytest.raises(sf.BadDataError, match=r"'5' in .*00000.tar, field 'text': its checksum"):
            list(sf.Pipeline(sf.Shards(url), sf.Decode()))


class TestSharedDecodes:
    @pytest.mark.parametrize(
        "stages",
        [[], [sf.Letterbox(32, 32)], [sf.Augment(sf.RandomResizedCrop(24, (0.9, 1)))], [sf.Crops(3, 32)]],
    )
    def test_windows_get_the_same_pixels_from_fewer_decodes(self, tmp_path, monkeypatch, stages):
        source, calls, decode = sf.Shards(write_dataset(tmp_path, videos([40, 25]))), [], video.decode
        monkeypatch.setattr(video, "decode", lambda *a, **k: calls.append(1) or decode(*a, **k))
        stages = sf.Decode(), sf.Window(6, step=1), *stages
        alone = torch.stack([item["video"] for item in sf.Pipeline(source, *stages)])
        calls.clear()
        together = torch.cat([batch["video"] for batch in sf.Pipeline(source, *stages, batch_size=16)])
        assert torch.equal(alone, together)
        assert len(calls) < len(alone) / 2

    def test_damage_costs_only_the_windows_that_need_the_damaged_packet(self, tmp_path):
        (sample,) = videos([40])
        source, data = sf.Shards(write_dataset(tmp_path, [sample])), sample.fields["video"].data
        offset, size, *_ = video.probe(data).packets[-3].tolist()
        flip_byte(tmp_path / "00000.tar", data[offset + size // 2 : offset + size])

        def replaced(size):
            stages = sf.Decode(), sf.Window(2, step=1)
            batches = sf.Pipeline(source, *stages, batch_size=size, on_error="replace")
            return torch.cat([batch["__padding__"] for batch in batches]).tolist()

        assert replaced(39) == replaced(1)
        assert 0 < sum(replaced(39)) < 8


@pytest.mark.parametrize("device", DEVICES)
class TestDecodingOnTheDevice:
    @pytest.mark.parametrize(
        "stages",
        [
            [],
            [sf.Letterbox(40, 40, fill=(200, 9, 60)), sf.Augment(sf.HorizontalFlip())],
            [
                sf.Augment(
                    sf.RandomResizedCrop(32), sf.ColorJitter(0.4), sf.RandomAffine(10), sf.RandomCrop(24)
                )
            ],
            [sf.Resize(40), sf.Crops(3, 32)],
        ],
    )
    @pytest.mark.parametrize("name", ["image", "video"])
    def test_it_agrees_with_the_default(self, tmp_path, device, stages, name):
        clips = frame_folders([3] * 4, 48, 64, "jpg")
        mixed = [*images(3, (48, 64), "jpg"), list(images(4, (48, 64), "png"))[3]]
        source = sf.Shards(write_dataset(tmp_path, clips if name == "video" else mixed))
        pipeline = sf.Pipeline(source, sf.Decode(), *stages, batch_size=4)
        (expected,), (batch,) = sf.Loader(pipeline), sf.Loader(pipeline, device=device, decode_on_device=True)
        assert (batch[name].device.type, batch[name].dtype) == (device, torch.uint8)
        assert batch[name].shape == expected[name].shape
        # On a GPU it is another decoder, and small pictures of strong colours show any difference in chroma.
        assert psnr(batch[name].cpu(), expected[name]) > (45 if device == "cpu" else 25)

    def test_a_map_is_refused(self, tmp_path, device):
        pipeline = sf.Pipeline(sf.Shards(write_dataset(tmp_path, images(1))), sf.Decode(), sf.Map(dict))
        with pytest.raises(sf.UsageError, match="leave out workers, collate, Map"):
            sf.Loader(pipeline, device=device, decode_on_device=True)


def test_many_cores_are_shared_among_processes_unless_a_users_function_runs(tmp_path, monkeypatch):
    source = sf.Shards(write_dataset(tmp_path, images(12, (96, 96))))

    def loader(*stages):
        crop = sf.Augment(sf.RandomResizedCrop(16))
        return sf.Loader(sf.Pipeline(source, sf.Decode(), crop, *stages, batch_size=2, shuffle=True))

    expected = plain(list(loader()))
    monkeypatch.setattr(pipeline_module, "own_cores", lambda: 8)
    monkeypatch.setattr(sizing, "_SHARED_MEMORY_BYTES", 0)
    assert loader().workers == 0  # its batches are too small to be worth sending
    monkeypatch.setattr(sizing, "_LEAST_BATCH_BYTES", 0)
    if not sizing._can_fork():
        pytest.skip("processes do not start by fork")
    assert (loader().workers, loader().threads) == (2, 4)
    assert plain(list(loader())) == expected
    assert (loader(sf.Map(dict)).workers, loader(sf.Map(dict)).threads) == (0, 8)
    monkeypatch.setattr(sizing, "_ITEMS_PER_FORK", 1)  # in a long epoch, small samples get more processes
    assert (loader().workers, loader().threads) == (8, 1)


@pytest.mark.parametrize(("budget", "expected"), [(2**30, range(24, 28)), (4 * 24 * 32 * 3, range(4, 8))])
def test_threads_run_ahead_only_as_far_as_memory_allows(tmp_path, monkeypatch, budget, expected):
    monkeypatch.setattr(executor, "_AHEAD_BYTES", budget)
    loaded = queue.SimpleQueue()
    count = sf.Map(lambda item: loaded.put(1) or item)
    pipeline = sf.Pipeline(sf.Shards(write_dataset(tmp_path, images(60))), sf.Decode(), count)
    next(items := iter(sf.Loader(pipeline, threads=8)))
    for _ in range(expected.start):
        loaded.get(timeout=60)
    time.sleep(0.3)
    assert expected.start + loaded.qsize() in expected
    items.close()


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 2), st.booleans(), st.booleans(), st.booleans())
def test_a_decoders_four_channels_are_painted_as_three_planes_are(height, width, margin, resize, flip, pad):
    pixels = np.random.default_rng(0).integers(0, 256, (height + margin, width + margin, 4), np.uint8)
    size = (5, 7) if resize else (height, width)
    warp = Warp.crop(pixels.shape[:2], Box(margin, margin, height, width), size)._replace(flip=flip)
    warp = warp.centred_on((8, 6), (1, 2, 3)) if pad else warp
    own, expected = np.zeros((2, 3, *warp.canvas), np.uint8)
    warp.paint(pixels.transpose(2, 0, 1), own)
    warp.paint(pixels.transpose(2, 0, 1)[:3].copy(), expected)
    assert np.array_equal(own, expected)


def test_small_frames_count_as_small_however_many_a_sample_has(tmp_path, monkeypatch):
    source = sf.Shards(write_dataset(tmp_path, frame_folders([60] * 8)))
    monkeypatch.setattr(pipeline_module, "own_cores", lambda: 8)
    monkeypatch.setattr(sizing, "_can_fork", lambda: True)
    monkeypatch.setattr(sizing, "_ITEMS_PER_FORK", 1)
    assert source.dataset.sample_bytes > 3 * sizing._PICTURE_BYTES_PER_THREAD
    assert sf.Loader(sf.Pipeline(source, sf.Decode(), batch_size=8)).workers == 8


def test_remote_data_gets_processes_in_a_long_epoch(http, monkeypatch):
    write_dataset(http.root / "set", images(16, (96, 96)))
    source = sf.Shards(f"{http.url}/set")

    def workers(source, **options):
        return sf.Loader(sf.Pipeline(source, sf.Decode(), batch_size=3, **options)).workers

    monkeypatch.setattr(pipeline_module, "own_cores", lambda: 16)
    monkeypatch.setattr(sizing, "_can_fork", lambda: True)
    monkeypatch.setattr(sizing, "_LEAST_BATCH_BYTES", int(source.dataset.sample_bytes))
    assert workers(source) == 0
    monkeypatch.setattr(sizing, "_ITEMS_PER_FORK", 1)
    assert (workers(source), workers(source, shuffle=True)) == (4, 3)
    assert workers(sf.Mix([sf.Pipeline(source)] * 2), shuffle=True) == 0
