import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco
from torchvision.transforms import v2

import shardflow as sf
from shardflow.codecs import arrays as npy
from shardflow.codecs import rle
from shardflow.convert import Encoded, Sample, convert
from tests.grounding_files import HEIGHT, WIDTH, compressed, ellipse
from tests.sources import photo, picture_bytes

bitmaps = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 1))


@given(bitmaps, st.integers(1, 40))
def test_a_mask_decodes_to_what_pycocotools_encoded(pixels, zoom):
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    mask = rle.from_segmentation(compressed(pixels), pixels.shape)
    assert np.array_equal(mask.decode(), pixels)
    assert mask.rle() == compressed(pixels)


@given(st.text("0123456789:;<PQR`ao~é", max_size=8))
def test_counts_are_refused_or_read_as_pycocotools_reads_them(counts):
    try:
        mask = rle.from_segmentation({"size": [3, 3], "counts": counts}, (3, 3))
    except sf.BadDataError:
        return
    assert np.array_equal(mask.decode(), coco.decode(mask.rle()))


def test_lists_of_runs_may_hold_empty_ones():
    mask = rle.from_segmentation({"size": [2, 3], "counts": [0, 1, 0, 1, 2, 0, 1, 1]}, (2, 3))
    assert mask.decode().tolist() == [[1, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"size": [4, 4], "counts": "5220"}, "do not add up"),
        ({"size": [4, 4], "counts": [5, 20]}, "do not add up"),
        ({"size": [4, 3], "counts": [12]}, "3x4, but its picture is 4x4"),
        ([[0, 0, 1e9, 0, 2, 2]], "far outside"),
        ([[0, 0, 1, 0, 2]], "odd number"),
        ("mask.png", "neither"),
    ],
)
def test_bad_segmentations(segmentation, message):
    with pytest.raises(sf.BadDataError, match=message):
        rle.from_segmentation(segmentation, (4, 4))


def test_real_masklets(corpus):
    frames = json.loads((corpus / "annotations/sa-v/sav_000001_auto.json").read_text())["masklet"]
    data = rle.encode([[rle.from_segmentation(mask, (848, 480)) for mask in frame] for frame in frames])
    picked, count = rle.pick(data, [120, 0, 57])
    assert count == len(frames) == len(rle.decode(data))
    for masks, number in zip(picked, [120, 0, 57], strict=True):
        assert np.array_equal(np.dstack([mask.decode() for mask in masks]), coco.decode(frames[number]))


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A clip whose two objects are stored both as masks and as an id map."""
    pixels = np.array([[ellipse(number, frame) for number in (0, 3)] for frame in range(6)])
    fields = {
        "video": [Encoded("jpg", picture_bytes(photo(frame, HEIGHT, WIDTH))) for frame in range(6)],
        "masks": Encoded("rle", rle.encode([[*map(rle.Mask.from_pixels, frame)] for frame in pixels])),
        "maps": Encoded("npy", npy.encode(pixels)),
    }
    sample = Sample("a", fields, {}, {"video": "picture/time", "masks": "masks/time", "maps": "id_map/time"})
    folder = tmp_path_factory.mktemp("twins")
    for name, short_side in [("whole", None), ("small", 31)]:
        convert(lambda *_: [sample], tmp_path_factory.mktemp("none"), folder / name, short_side=short_side)
    return folder


@pytest.mark.parametrize(
    "stages",
    [
        [],
        [sf.StrideSample(3, 2, reverse=1), sf.Resize(101, 37)],
        [sf.Letterbox(height=70, width=70, fill=255), sf.Augment(sf.HorizontalFlip(1), sf.RandomCrop(50))],
        [sf.Augment(sf.RandomResizedCrop(33), sf.HorizontalFlip()), sf.Crops(1, 40)],
        [sf.Augment(sf.RandomAffine(30, 0.1)), sf.Letterbox(height=30, width=90)],
        [sf.Augment(v2.RandomRotation(40), v2.RandomCrop(30)), sf.Resize(45)],
        [sf.Views(2, sf.StrideSample(2), sf.Augment(sf.RandomResizedCrop(20)))],
    ],
    ids=repr,
)
@pytest.mark.parametrize("name", ["whole", "small"])
def test_masks_get_the_pixels_that_an_id_map_gets(twins, name, stages):
    pipeline = sf.Pipeline(sf.Shards(str(twins / name)), sf.Decode(), *stages)
    for _ in range(3):
        (item,) = pipeline
        assert item["maps"].shape[-2:] == item["video"].shape[-2:]
        for decode in (rle.Mask.decode, lambda mask: coco.decode(mask.rle())):
            assert torch.equal(torch.from_numpy(np.array(rle.each_mask(item["masks"], decode))), item["maps"])
