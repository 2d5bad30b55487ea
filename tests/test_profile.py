"""`shardflow profile`. Its reasoning is tested on given counters, since times vary."""

import re
import time

import pytest

import shardflow as sf
from shardflow.inspecting import advice
from shardflow.inspecting.demand import demand_of
from shardflow.inspecting.measuring import Measurement, measure
from shardflow.inspecting.profile_text import profile_text
from shardflow.pipeline.stats import Stats
from shardflow.shards.writer import Encoded, Sample
from tests.commands import shardflow
from tests.datasets import images, videos, write_dataset
from tests.videos import make_video


def measured(seconds, *, cpu=10.0, workers=0, remote=False):
    """1,000 items in 10 s on four threads."""
    return Measurement(Stats(items=1000, seconds=seconds), 10, cpu, 0, 0, 4, workers, remote)


def clips(folder, gop, *stages):
    video = Encoded("mp4", make_video(96, 96, 128, gop=gop, options={"bf": "0", "sc_threshold": "0"}))
    url = write_dataset(folder, [Sample("a", {"video": video}, {}, {"video": "picture/time"})])
    return sf.Pipeline(sf.Shards(url), sf.Decode(), sf.StrideSample(2, "spread"), *stages)


def advised(pipeline, measurement):
    return " ".join(advice.advise(pipeline, measurement, demand_of(pipeline)))


@pytest.mark.parametrize(
    ("measurement", "limit"),
    [
        (measured({"plan": 1, "read": 30, "decode": 9}), "storage"),
        (measured({"plan": 1, "read": 9, "decode": 30}), "decoding"),
        (measured({"plan": 1, "decode": 9, "Map(f)": 30}), "Map(f)"),
        (measured({"plan": 9, "decode": 12}, remote=True), "planning"),
        (measured({"plan": 9, "decode": 1}, cpu=2, remote=True), "storage"),
    ],
)
def test_the_limit(measurement, limit):
    assert measurement.limit == limit


def test_long_gops_and_large_pictures_get_advice_and_short_and_small_ones_none(tmp_path):
    decoding = measured({"decode": 40})
    wasteful = clips(tmp_path / "long", 96, sf.Resize(30))
    demand = demand_of(wasteful)
    assert (demand.frames_wanted, demand.frames_decoded) == (2, 96)
    assert re.search(r"96 frames apart, so 48 .*--optimize.*--short-side 32\.", advised(wasteful, decoding))
    assert advised(clips(tmp_path / "short", 8, sf.Crops(1, 30)), decoding) == ""
    assert "--optimize" not in advised(wasteful, measured({"decode": 1, "collate": 39}))


@pytest.mark.parametrize(("stage", "frames"), [(sf.ToPIL(), 2), (sf.TemporalDifference(), 4)])
def test_frames_behind_other_work_are_counted(tmp_path, stage, frames):
    demand = demand_of(clips(tmp_path, 96, stage))
    assert (demand.frames_wanted, demand.frames_decoded) == (frames, 96)


def test_a_streams_traffic_is_reported(tmp_path):
    pipeline = sf.Pipeline(sf.Stream(write_dataset(tmp_path, images(2))))
    text = profile_text(measure(sf.Loader(pipeline), 0, lambda *_: None), demand_of(pipeline), [], rate=10)
    assert re.search(r"[1-9][\d.]* kB in 1 request", text) and "kB/s from storage" in text


def test_a_map_that_holds_the_interpreter_gets_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "own_cores", lambda: 4)
    pipeline, seconds = clips(tmp_path, 8, sf.Map(dict), sf.Resize(30)), {"Map(dict)": 30, "Resize": 5}
    assert "Loader(workers=4)" in advised(pipeline, measured(seconds))
    assert "Move Resize ahead of Map(dict)" in advised(pipeline, measured(seconds))
    assert "workers" not in advised(pipeline, measured(seconds, cpu=39))
    assert "workers" not in advised(pipeline, measured(seconds, workers=2))


def test_the_cores_and_traffic_for_a_rate(tmp_path):
    samples = list(images(1))
    pipeline = sf.Pipeline(sf.Shards(write_dataset(tmp_path, samples), fields=["image"]), sf.Decode())
    demand = demand_of(pipeline)
    assert 0 <= demand.bytes - len(samples[0].fields["image"].data) < 20  # its metadata
    text = profile_text(measured({"decode": 40}, cpu=25), demand, [], rate=1000)
    assert "100 items/s" in text and f"need 25 cores like these, and {demand.bytes / 1000:.1f} MB/s" in text


def test_slow_storage_is_found_and_a_cache_advised(http, http_proxy, tmp_path):
    write_dataset(http.root / "data", images(4))
    http_proxy.configure(latency=0.2)
    report = shardflow("profile", f"{http_proxy.url}/data", "--seconds", 0, "--rate", 100)
    assert "The limit is storage." in report and "cache=" in report and "region" in report
    cached = sf.Pipeline(sf.Shards(f"{http.url}/data", cache=tmp_path))
    assert "cache=" not in advised(cached, measured({"read": 40}))


def test_a_workers_error_is_still_one_sentence(tmp_path):
    url, tar = write_dataset(tmp_path, images(2)), tmp_path / "00000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"IDAT", b"idat"))
    with pytest.raises(sf.BadDataError, match=r"\Abad sample .*\Z"):
        shardflow("profile", url, "--workers", 1)


def burn(item):
    until = time.thread_time() + 0.1
    while time.thread_time() < until:
        pass
    return item


@pytest.mark.parametrize("workers", [0, 1])
def test_the_processor_time_of_workers_is_counted(tmp_path, workers):
    pipeline = sf.Pipeline(sf.Shards(write_dataset(tmp_path, videos([4, 4]))), sf.Map(burn), batch_size=2)
    result = measure(sf.Loader(pipeline, workers=workers), 0, lambda *_: None)
    assert result.stats.items == 2 and result.cpu_seconds >= 0.18 and result.stats.bytes > 0
