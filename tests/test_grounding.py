import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

import shardflow as sf
from shardflow.codecs.rle import Mask
from shardflow.convert import convert
from shardflow.recipes import video_grounding
from tests.examples import run_examples
from tests.grounding_files import (
    HEIGHT,
    PHRASES,
    WIDTH,
    add_prompts,
    converted,
    masklet,
    overlap,
    stills,
    veval,
)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("veval")
    document = veval(folder)
    return folder, document, converted(document, folder)


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    return converted(add_prompts(veval(folder, [8])), folder)


def targets(datapoint):
    """For each query: its frame, its text, and the box, mask and crowd flag of each object."""
    found = []
    for query in datapoint.find_queries:
        assert query.image_id == query.query_processing_order
        objects = [datapoint.images[query.image_id].objects[at] for at in query.object_ids_output]
        found.append(
            (query.image_id, query.query_text, [(o.bbox.tolist(), o.segment, o.is_crowd) for o in objects])
        )
    return found


def plain_targets(document, video, positions):
    expected = []
    for number, at in enumerate(positions):
        for pair in (pair for pair in document["video_np_pairs"] if pair["video_id"] == video):
            objects = []
            for each in document["annotations"]:
                if (each["video_id"], each["category_id"]) == (video, pair["category_id"]) and each["bboxes"][
                    at
                ]:
                    x, y, width, height = each["bboxes"][at]
                    objects.append(
                        ([x, y, x + width, y + height], each["segmentations"][at], each["iscrowd"])
                    )
            expected.append((number, pair["noun_phrase"], objects))
    return expected


def positions_of(datapoint):
    return [image.source_index for image in datapoint.images]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("optimize", [False, True])
def test_items_equal_a_plain_reading(videos, train, optimize):
    folder, document, data = videos
    data = converted(document, folder, f"optimized-{train}", optimize=True) if optimize else data
    datapoints = list(video_grounding(data, train=train))
    assert sorted(datapoint.key for datapoint in datapoints) == ["v0", "v1", "v2"]
    for datapoint in datapoints:
        video, positions = int(datapoint.key[1:]), positions_of(datapoint)
        names = document["videos"][video]["file_names"]
        assert len(positions) == 4 if train else positions == list(range(len(names)))
        assert targets(datapoint) == plain_targets(document, video, positions)
        assert datapoint.raw_images == [image.data for image in datapoint.images]
        for number, (image, at) in enumerate(zip(datapoint.images, positions, strict=True)):
            assert np.array_equal(image.data, Image.open(folder / names[at])) and image.size == (
                HEIGHT,
                WIDTH,
            )
            present = [(masklet, number) for masklet in range(3) if (at + masklet) % 3]
            assert [(each.object_id, each.frame_index) for each in image.objects] == present
        for query in datapoint.find_queries:
            metadata = query.inference_metadata
            assert metadata.coco_image_id == metadata.original_image_id == (-1 if train else video)
            assert PHRASES[metadata.original_category_id] == query.query_text
            assert metadata.frame_index == (query.image_id if query.object_ids_output else -1)


def test_strides_are_drawn_lowered_and_reversed(videos):
    pipeline, strides = video_grounding(videos[2], masks=False), {"v0": set(), "v1": set(), "v2": set()}
    for _ in range(60):
        for datapoint in pipeline:
            (stride,) = set(np.diff(positions_of(datapoint)))
            strides[datapoint.key].add(stride)
            assert all(each.segment is None for image in datapoint.images for each in image.objects)
    assert strides == {"v0": set(range(-5, 6)) - {0}, "v1": {-2, -1, 1, 2}, "v2": {-1, 1}}


def test_the_same_queries_are_drawn_for_every_frame_and_only_their_masks_decoded(videos, monkeypatch):
    decode, decoded, drawn = Mask.decode, [], set()
    monkeypatch.setattr(Mask, "decode", lambda mask: decoded.append(mask) or decode(mask))
    pipeline = video_grounding(videos[2], queries_per_frame=2, size=32)
    datapoints = [datapoint for _ in range(5) for datapoint in pipeline]
    for datapoint in datapoints:
        texts = [query.query_text for query in datapoint.find_queries]
        assert texts == texts[:2] * 4
        drawn.add(tuple(texts[:2]))
    assert len(drawn) == 3
    assert len(decoded) == sum(len(q.object_ids_output) for each in datapoints for q in each.find_queries)


@pytest.mark.parametrize(
    ("options", "skipped", "kept"),
    [
        ({}, {}, 3),
        ({"frames": 5}, {"fewer than 5 frames": 1}, 2),
        ({"train": False, "max_queries": 20}, {"over max_queries=20": 2}, 1),
        ({"train": False, "max_queries": 20, "negatives": "none"}, {"over max_queries=20": 1}, 2),
        ({"train": False, "max_queries": 20, "queries_per_frame": 1}, {}, 3),
    ],
)
def test_limits_are_applied_on_the_index_and_counted(videos, options, skipped, kept, caplog):
    pipeline = video_grounding(videos[2], **options)
    assert pipeline.skipped == skipped and len(pipeline) == kept == len({each.key for each in pipeline})
    assert all(reason in caplog.text for reason in skipped)


def test_the_cap_counts_masklets_that_the_first_frame_lacks(videos):
    with pytest.raises(sf.UsageError, match="3 with over max_masklets=2"):
        video_grounding(videos[2], train=False, max_masklets=2)


def test_evaluation_keeps_long_and_crowded_videos(tmp_path):
    document = veval(tmp_path, [101, 2])  # 303 queries over the first one's frames
    document["annotations"] += [masklet(1, 1, 8, 2) | {"id": 1000 + n} for n in range(300)]
    document["video_np_pairs"][3]["num_masklets"] = 301
    pipeline = video_grounding(converted(document, tmp_path), train=False, masks=False)
    long, crowded = pipeline
    assert (pipeline.skipped, len(long.find_queries), len(crowded.images[0].objects)) == ({}, 303, 302)


def test_the_cap_on_a_training_clip_counts_the_masklets_in_it(videos):
    _, document, data = videos
    for datapoint in video_grounding(data, frames=1, max_masklets=2):  # a frame shows two of the three
        assert targets(datapoint) == plain_targets(document, int(datapoint.key[1:]), positions_of(datapoint))
    pipeline, asked = video_grounding(data, max_masklets=2), set()
    for datapoint in (datapoint for _ in range(5) for datapoint in pipeline):
        asked.add(texts := frozenset(query.query_text for query in datapoint.find_queries))
        assert len({each.object_id for image in datapoint.images for each in image.objects}) <= 2
        whole = plain_targets(document, int(datapoint.key[1:]), positions_of(datapoint))
        assert targets(datapoint) == [target for target in whole if target[1] in texts]
    assert {frozenset({"a cat", "a zebra"}), frozenset({"a dog", "a zebra"})} <= asked


def test_a_query_that_alone_exceeds_the_cap_is_no_longer_exhaustive(tmp_path):
    document = veval(tmp_path, [4])
    document["annotations"], document["video_np_pairs"] = (
        document["annotations"][:2],
        document["video_np_pairs"][2:],
    )
    (datapoint,) = video_grounding(converted(document, tmp_path), max_masklets=1, exhaustive=True)
    assert {each.object_id for image in datapoint.images for each in image.objects} == {0}
    assert [query.is_exhaustive for query in datapoint.find_queries] == [False] * 4


def test_excluded_samples_do_not_count_as_skipped(videos):
    pipeline = video_grounding(videos[2], frames=8, exclude=["v1"])
    assert pipeline.skipped == {"fewer than 8 frames": 1} and [each.key for each in pipeline] == ["v0"]


def test_exhaustive_override(tmp_path):
    document = veval(tmp_path, [4])
    document["video_np_pairs"][0]["is_exhaustive"] = False
    data = converted(document, tmp_path)
    for exhaustive, first in [(False, (False, None)), (True, (True, True))]:
        (datapoint,) = video_grounding(data, exhaustive=exhaustive)
        flags = [(query.is_exhaustive, query.is_pixel_exhaustive) for query in datapoint.find_queries]
        assert flags == [first, (True, True), (True, True)] * 4


def test_geometric_queries_follow_their_frames_or_are_dropped(prompted):
    (datapoint,) = video_grounding(prompted, stride=1, stages=[sf.Augment(sf.HorizontalFlip(1))])
    for query, at in zip(datapoint.find_queries[3::4], positions_of(datapoint), strict=True):
        assert query.input_points.tolist() == [[[WIDTH - at, 5, 1], [WIDTH - 30, 40, 0]]]
        if at % 2:
            assert query.input_bbox.tolist() == [[WIDTH - at - 10, 2, WIDTH - at, 22]]
            assert query.input_bbox_label.tolist() == [0] and query.input_bbox_label.dtype == torch.int64
        else:
            assert query.input_bbox is query.input_bbox_label is None
    (datapoint,) = video_grounding(prompted, geometric=False, max_queries=12)
    assert [query.input_points for query in datapoint.find_queries] == [None] * 12


def test_an_object_that_is_cropped_away_is_no_target(videos):
    middle = [sf.Crops(1, (HEIGHT, 2))]
    for datapoint in video_grounding(videos[2], train=False, stages=middle):
        for at, image in enumerate(datapoint.images):
            inside = [n for n in range(3) if (at + n) % 3 and 12 < 2 + 9 * n + at < 33]
            assert [each.object_id for each in image.objects] == inside


def test_size_gives_what_the_collator_takes(videos):
    for plain, fast in zip(*(video_grounding(videos[2], size=size) for size in (None, 128)), strict=True):
        for before, after in zip(plain.images, fast.images, strict=True):
            expected = np.array(before.data.resize((128, 128), Image.Resampling.BILINEAR)) / 127.5 - 1
            assert after.data.dtype == torch.float32 and after.data.is_contiguous()
            assert np.abs(after.data.numpy().transpose(1, 2, 0) - expected).max() < 0.01
            for old, new in zip(before.objects, after.objects, strict=True):
                x0, y0, x1, y1 = (old.bbox / torch.tensor([WIDTH, HEIGHT] * 2)).tolist()
                assert np.allclose(new.bbox, [[(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]])
                resized = Image.fromarray(coco.decode(old.segment)).resize(
                    (128, 128), Image.Resampling.NEAREST
                )
                assert new.segment.dtype == torch.uint8 and overlap(new.segment, resized) > 0.99


def test_stills_ask_every_category_and_can_be_tiled(tmp_path):
    data = converted(stills(tmp_path, 1), tmp_path)
    (still,), (clip,) = video_grounding(data), video_grounding(data, tile=True, frames=3)
    assert [(text, len(found)) for _, text, found in targets(still)] == [
        *zip(PHRASES.values(), [1, 1, 0, 0], strict=True)
    ]
    assert targets(still)[1][2][0][0] == [40, 20, WIDTH, 40]
    assert targets(clip) == [(number, *rest) for number in range(3) for _, *rest in targets(still)]
    assert [image.objects[1].frame_index for image in still.images + clip.images] == [-1, 0, 1, 2]
    assert all(np.array_equal(image.data, still.images[0].data) for image in clip.images)
    clip.images[0].objects[0].bbox += 1  # as a transform might
    assert targets(clip)[4][1:] == targets(still)[0][1:]
    (positives,) = video_grounding(data, negatives="none")
    assert targets(positives) == targets(still)[:2]
    first, second = video_grounding(data, category_chunk_size=3, shuffle=False)
    assert (targets(first), targets(second)) == (targets(still)[:3], targets(still)[3:])


def test_real_coco(corpus, tmp_path):
    folder = corpus / "annotations/dali-coco-pixelwise"
    convert("coco", folder / "instances.json", tmp_path / "data", root=folder / "images", workers=1)
    api, seen = COCO(folder / "instances.json"), 0
    for query, image in (
        (q, d.images[0]) for d in video_grounding(tmp_path / "data", train=False) for q in d.find_queries
    ):
        ids = query.inference_metadata.coco_image_id, query.inference_metadata.original_category_id
        for at, annotation in zip(query.object_ids_output, api.loadAnns(api.getAnnIds(*ids)), strict=True):
            assert np.array_equal(coco.decode(image.objects[at].segment), api.annToMask(annotation))
            assert np.allclose(image.objects[at].bbox[:2], annotation["bbox"][:2])
            seen += 1
    assert seen == 12


def note_draws(datapoint, epoch):
    return (
        datapoint.key,
        epoch,
        random.random(),
        np.random.rand(),
        torch.rand(1).item(),
        *positions_of(datapoint),
    )


def test_get_loader_is_repeatable_by_epoch_on_any_workers_and_ranks(videos):
    def epoch(number, **options):
        loader = video_grounding(videos[2], transforms=[note_draws], **options).get_loader(epoch=number)
        items = list(loader)
        assert len(items) == len(loader)
        return items

    state, fifth = random.getstate(), epoch(5, workers=0)
    assert random.getstate() == state and {item[1] for item in fifth} == {5}
    assert fifth == epoch(5, workers=2)
    assert Counter(fifth) == Counter(
        item for rank in range(3) for item in epoch(5, workers=0, rank=rank, world_size=3)
    )
    assert len({item[2] for item in fifth + epoch(6, workers=0)}) == 6


def test_the_pipeline_can_be_sent_to_a_spawned_worker(videos):
    pipeline = video_grounding(videos[2])
    assert [*map(targets, pickle.loads(pickle.dumps(pipeline)))] == [*map(targets, pipeline)]


def test_docs(tmp_path):
    (tmp_path / "veval.json").write_text(json.dumps(veval(tmp_path / "frames", [5, 4])))
    (tmp_path / "instances.json").write_text(json.dumps(stills(tmp_path / "images")))
    names = run_examples("docs/grounding.md", tmp_path)
    assert names["datapoint"].images[0].data.shape == (3, 1008, 1008)
