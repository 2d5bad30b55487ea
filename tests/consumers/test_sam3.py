"""SAM 3's own dataset, transforms and collator, beside `video_grounding`."""

import os
from dataclasses import asdict, fields
from functools import partial

import numpy as np
import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
pytest.importorskip("sam3")

from sam3.train.data import sam3_image_dataset as upstream
from sam3.train.data.coco_json_loaders import SAM3_VEVAL_API_FROM_JSON_NP
from sam3.train.data.collator import collate_fn_api
from sam3.train.data.sam3_video_dataset import VideoGroundingDataset
from sam3.train.transforms import basic_for_api as api
from sam3.train.transforms.segmentation import DecodeRle

from shardflow.convert import convert
from shardflow.recipes import video_grounding
from shardflow.stages.grounding import datapoint as ours
from tests.grounding_files import add_prompts, converted, overlap, stills, veval

COLLATE = partial(collate_fn_api, dict_key="all", with_seg_masks=True, input_points_embedding_dim=3)


def transforms(size, *geometry):
    resize = api.RandomResizeAPI(size, consistent_transform=True, square=True)
    steps = [DecodeRle(), *geometry, resize, api.ToTensorAPI(), api.NormalizeAPI([0.5] * 3, [0.5] * 3)]
    return [api.ComposeAPI(steps)]


def assert_same_batch(first, second, *, pixels=0.0, least_overlap=1.0):
    first, second = first["all"], second["all"]
    assert first.find_text_batch == second.find_text_batch
    torch.testing.assert_close(first.img_batch, second.img_batch, atol=pixels, rtol=0)
    for part in ("find_inputs", "find_targets", "find_metadatas"):
        for one, other in zip(getattr(first, part), getattr(second, part), strict=True):
            one, other = asdict(one), asdict(other)
            masks = [each.pop("segments", torch.zeros(0)) for each in (one, other)]
            assert masks[0].shape == masks[1].shape and masks[0].dtype == masks[1].dtype
            assert all(overlap(*pair) >= least_overlap for pair in zip(*masks, strict=True))
            torch.testing.assert_close(one, other)


@pytest.mark.parametrize("name", ["Datapoint", "Image", "Object", "FindQueryLoaded", "InferenceMetadata"])
def test_the_look_alikes_have_every_field(name):
    theirs, own = ([field.name for field in fields(getattr(module, name))] for module in (upstream, ours))
    assert own[: len(theirs)] == theirs


def test_stills_equal_those_of_sam3s_dataset(tmp_path):
    data = converted(stills(tmp_path), tmp_path)
    dataset = upstream.Sam3ImageDataset(
        tmp_path, str(tmp_path / "data.json"), transforms(96), 100, 1, False, True
    )
    options = {"train": False, "batch_size": 2, "collate": COLLATE}
    (batch,) = video_grounding(data, transforms=transforms(96), **options)
    assert_same_batch(batch, COLLATE([dataset[0], dataset[1]]))
    (fast,) = video_grounding(data, size=96, train=False, batch_size=2, collate=list)
    # The dog's box overhangs, and SAM 3 measures it before clamping; so compare the cat's area.
    assert fast[0].images[0].objects[0].area == pytest.approx(dataset[0].images[0].objects[0].area)


def test_evaluation_videos_ask_what_sam3s_dataset_asks(tmp_path):
    data = converted(veval(tmp_path, [5]), tmp_path)
    expected = VideoGroundingDataset(
        img_folder=tmp_path,
        ann_file=str(tmp_path / "data.json"),
        transforms=[],
        max_ann_per_img=100,
        multiplier=1,
        training=False,
        coco_json_loader=SAM3_VEVAL_API_FROM_JSON_NP,
    )[0]
    (datapoint,) = video_grounding(data, train=False)
    assert np.array_equal(datapoint.raw_images, expected.raw_images)
    for query, other in zip(datapoint.find_queries, expected.find_queries, strict=True):
        query.object_ids_output = []  # SAM 3's reader ignores the annotations
        query.inference_metadata.object_id = query.inference_metadata.frame_index = -1
        assert asdict(query) == asdict(other)


@pytest.mark.parametrize("source", ["videos", "tiles"])
def test_size_equals_sam3s_transforms(tmp_path, source):
    document = add_prompts(veval(tmp_path, [8, 5])) if source == "videos" else stills(tmp_path)
    data = converted(document, tmp_path)
    options = {"tile": source == "tiles", "batch_size": 1, "collate": COLLATE}
    slow, fast = (
        video_grounding(data, transforms=transforms(96), **options),
        video_grounding(data, size=96, **options),
    )
    for first, second in zip(slow, fast, strict=True):
        assert first["all"].img_batch.shape == (4, 3, 96, 96)
        assert_same_batch(first, second, pixels=0.01, least_overlap=0.85)  # these objects are mostly outline


def test_size_equals_sam3s_transforms_on_real_photos(corpus, tmp_path):
    folder = corpus / "annotations/dali-coco-pixelwise"
    convert("coco", folder / "instances.json", tmp_path / "data", root=folder / "images", workers=1)
    recipe = partial(video_grounding, tmp_path / "data", batch_size=2, collate=COLLATE)
    for first, second in zip(recipe(transforms=transforms(1008)), recipe(size=1008), strict=True):
        assert_same_batch(first, second, pixels=0.01, least_overlap=0.99)


def test_the_trainers_loop_with_random_transforms(tmp_path):
    flip = api.RandomHorizontalFlip(consistent_transform=True)
    data = converted(veval(tmp_path), tmp_path)
    dataset = video_grounding(data, transforms=transforms(32, flip), batch_size=2, collate=COLLATE, workers=2)
    loader = dataset.get_loader(epoch=3)
    assert len(loader) == 2
    batches = list(loader)
    assert [len(batch["all"].img_batch) for batch in batches] == [8, 4]
    dataset.workers = 0
    for first, second in zip(batches, dataset.get_loader(epoch=3), strict=True):
        assert_same_batch(first, second)
