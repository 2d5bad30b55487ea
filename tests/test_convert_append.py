"""--append, and the jobs that read a dataset while it grows."""

import json
import subprocess
import sys

import pytest

import shardflow as sf
from shardflow.convert import Sample, convert
from shardflow.errors import UsageError
from tests.sources import files_of, info_of, items_of, numbered_images, write_files


def test_append_adds_new_keys_and_classes_and_touches_nothing_old(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"
    convert("images", write_files(source, ["cat/1.jpg", "dog/1.jpg"]), dest)
    before = files_of(dest)
    del before["shardflow.json"]
    report = convert("images", write_files(source, ["ant/1.jpg", "dog/2.jpg"]), dest, append=True)
    assert (report.samples, report.already_there) == (2, 2)
    assert files_of(dest).items() > before.items()
    labels = {key: item["label"] for key, item in items_of(dest).items()}
    assert labels == {"cat/1": 0, "dog/1": 1, "ant/1": 2, "dog/2": 1}
    assert info_of(dest)["classes"] == ["cat", "dog", "ant"]

    before = files_of(dest)
    assert convert("images", source, dest, append=True).samples == 0
    assert files_of(dest) == before


def test_append_refuses_classes_numbered_otherwise(tmp_path):
    source, dest = tmp_path / "source", tmp_path / "dest"

    def read(source, options):
        options.info["classes"] = ["dog", "cat"]
        yield Sample("new", {}, {"label": 0})

    convert("images", write_files(source, ["cat/1.jpg", "dog/1.jpg"]), dest)
    with pytest.raises(UsageError, match="number their classes differently"):
        convert(read, source, dest, append=True)


def test_a_running_or_resuming_job_keeps_its_version(tmp_path):
    def loader():
        return sf.Loader(sf.Pipeline(sf.Shards(dest), sf.Decode(), batch_size=2, shuffle=True))

    def keys(batches):
        return [key for batch in batches for key in batch["__key__"]]

    source, dest = numbered_images(tmp_path / "source", 12), tmp_path / "dest"
    convert("images", source, dest, shard_size="8KB", workers=1)
    undisturbed = loader()
    first, second = keys(undisturbed), keys(undisturbed)
    running = loader()
    batches = iter(running)
    next(batches)
    state = json.loads(json.dumps(running.state_dict()))

    convert("images", numbered_images(source, 20), dest, append=True, workers=1)
    assert (keys(batches), keys(running)) == (first[2:], second)
    resumed = loader()
    resumed.load_state_dict(state)
    assert (keys(resumed), keys(resumed)) == (first[2:], second)
    assert len(keys(loader())) == 20


def test_an_append_that_finds_only_bad_files_changes_no_data(tmp_path):
    source, dest = write_files(write_files(tmp_path / "source", ["a.jpg"]), {"b.jpg": b""}), tmp_path / "dest"
    convert("images", source, dest, skip_bad=True)
    before = files_of(dest)
    report = convert("images", source, dest, append=True, skip_bad=True)
    assert (report.samples, report.shards, len(report.skipped)) == (0, 0, 1)
    assert files_of(dest) == before | {"skipped-000001.jsonl": before["skipped.jsonl"]}


def test_append_spares_shards_after_a_gap_and_those_that_the_manifest_lacks(tmp_path):
    source, dest = numbered_images(tmp_path / "source", 3), tmp_path / "dest"
    convert("images", source, dest, shard_size=1, workers=1)
    (lost := dest / "shard-000000.tar").rename(aside := tmp_path / "aside")
    (dest / "shardflow.json").unlink()
    subprocess.run([sys.executable, "-m", "shardflow", "index", dest], check=True)
    aside.rename(lost)
    with pytest.raises(UsageError, match="without a manifest entry"):
        convert("images", source, dest, append=True)
    lost.unlink()
    assert convert("images", source, dest, append=True).samples == 1
    assert list(items_of(dest)) == ["class1/0001", "class2/0002", "class0/0000"]
