"""Whole jobs as the manual describes them, and the mistakes that a new user makes."""

import json
import multiprocessing
from collections import Counter, UserDict
from itertools import islice

import pytest
import torch
import webdataset as wds

import shardflow as sf
from tests.datasets import images, videos, write_dataset


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clips"), videos([24, 6, 30, 13, 24]))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    with wds.TarWriter(str(folder / "000.tar")) as tar:
        for sample in images(4, extension="jpg"):
            jpeg = sample.fields["image"].data
            tar.write({"__key__": sample.key, "jpg": jpeg, "png": jpeg, "txt": f"photo {sample.key}"})
    return folder


def first_batch(folder, *stages, collate=None, fields=None, **options):
    source = sf.Shards(folder, fields=fields or {"image": "jpg", "text": "txt"})
    pipeline = sf.Pipeline(source, sf.Decode(), *stages, batch_size=4, collate=collate)
    return next(iter(sf.Loader(pipeline, **options)))


def tokenize(text):
    """Like transformers' BatchEncoding, the result is a UserDict."""
    return UserDict(input_ids=torch.tensor([ord(letter) for letter in text]))


def test_captioned_videos_resume_from_a_bucket_on_two_ranks(s3):
    url = write_dataset(f"{s3.url}/clips", videos([12] * 6), storage_options=s3.options)
    captions = {"key": [f"v{n:04d}" for n in range(6)], "caption": list("abcdef")}

    def loader(**rank):
        source = sf.Shards(url, storage_options=s3.options, columns=captions)
        stages = sf.Decode(), sf.StrideSample(3, stride=(1, 3)), sf.Augment(sf.RandomResizedCrop(16))
        return sf.Loader(sf.Pipeline(source, *stages, global_batch_size=2, shuffle=True, **rank))

    stopped, ranks = loader(), [loader(rank=rank, world_size=2) for rank in (0, 1)]
    list(islice(stopped, 2))
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    (left,), (right,), last = *ranks, list(loader())[-1]
    assert left["caption"] + right["caption"] == last["caption"]
    assert torch.equal(torch.cat([left["video"], right["video"]]), last["video"])


def test_every_video_is_scored_on_ten_clips_over_all_ranks(clips):
    stages = sf.Window(8, count=10), sf.StrideSample(4, stride=2, start="first"), sf.Crops(3, 32)
    counts, repeats = Counter(), 0
    for rank in range(3):
        data = sf.Pipeline(sf.Shards(clips), sf.Decode(), *stages, batch_size=8, rank=rank, world_size=3)
        for batch in sf.Loader(data):
            assert batch["video"].shape[1:] == (3, 4, 3, 32, 32)
            rows = zip(batch["__key__"], batch["__padding__"], strict=True)
            counts.update(key for key, padding in rows if not padding)
            repeats += int(batch["__padding__"].sum())
    assert list(counts.values()) == [10] * 5 and repeats == 1


def test_a_tokenizers_mapping_from_map_is_an_item(pairs):
    add_tokens = sf.Map(lambda item: item | tokenize(item["text"]))
    batch = first_batch(pairs, add_tokens, sf.Resize(8, 8), normalize=(0.5, 0.25))
    plain = first_batch(pairs, sf.Map(dict), sf.Resize(8, 8))
    torch.testing.assert_close(batch["image"], (plain["image"] / 255 - 0.5) / 0.25)
    assert batch["input_ids"].shape == (4, 11)
    assert "__padding__" in first_batch(pairs, sf.Map(lambda item: tokenize(item["text"])))


def test_a_tokenizers_mapping_from_collate_reaches_the_device(pairs):
    def collate(items):
        return sf.collate(items) | tokenize("flat") | {"nested": tokenize("nested")}

    batch = first_batch(pairs, collate=collate, device="meta", dtype=torch.float16)
    assert batch["input_ids"].is_meta and batch["nested"]["input_ids"].is_meta
    assert isinstance(batch, UserDict) and batch["image"].dtype == torch.float16


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda item: (item["image"], item["text"]), "find no picture"),
        (lambda item: {"pixels": item["image"]}, "find no picture"),
        (lambda item: item | {"image": item["image"] / 255}, "takes uint8"),
    ],
)
def test_normalize_is_never_silently_skipped(pairs, function, message):
    with pytest.raises(sf.UsageError, match=message):
        first_batch(pairs, sf.Map(function), normalize=(0.5, 0.5))


def test_a_renamed_picture_is_normalized_once_declared(pairs):
    rename = sf.Map(lambda item: {"pixels": item["image"]}, kinds={"pixels": "picture"})
    assert first_batch(pairs, rename, normalize=(0.5, 0.5))["pixels"].min() < 0


@pytest.mark.parametrize("normalize", [True, [0.485, 0.456, 0.406], ([124, 116, 104], [58, 57, 57])])
def test_a_wrong_normalization_is_refused(pairs, normalize):
    with pytest.raises(sf.UsageError, match="scale of 0 to 1"):
        first_batch(pairs, normalize=normalize)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (sf.ToPIL, r"write ToPIL\(\.\.\.\)"),
        ([sf.Resize(8)], "unpack it"),
        (sf.Filter(lambda item: item["width"] > 8), "as in `lambda width"),
    ],
)
def test_a_miswritten_stage_is_told_the_way_out(pairs, stage, message):
    with pytest.raises(sf.UsageError, match=message):
        first_batch(pairs, stage)


def test_one_field_name_is_not_matched_as_a_substring(pairs):
    fields = {"image": "jpg", "small_image": "png"}
    batch = first_batch(pairs, sf.Resize(8, 8, fields="small_image"), fields=fields)
    assert batch["image"].shape[-2:] == (24, 32) and batch["small_image"].shape[-2:] == (8, 8)


def test_workers_run_a_lambda_whatever_pythons_default_start_method(pairs, monkeypatch):
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_default_context", multiprocessing.get_context("forkserver"))  # as in 3.14
    monkeypatch.setattr(default, "_actual_context", None)
    batch = first_batch(pairs, sf.Map(lambda item: {"length": len(item["text"])}), workers=1)
    assert batch["length"].tolist() == [11] * 4
