import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco

import shardflow as sf
from shardflow.convert import Options, convert
from shardflow.convert.readers import ytvis
from shardflow.recipes import video_grounding
from tests.grounding_files import HEIGHT, WIDTH, compressed, converted, ellipse, masklet, stills, veval
from tests.sources import files_of, items_of
from tests.videos import make_video, sequential_frames


def corners(pixels):
    x, y, width, height = coco.toBbox(compressed(pixels))
    return [x, y, x + width, y + height]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("annotated", ["stored", "upright"])
def test_annotations_stay_on_their_object_under_exif(tmp_path, orientation, annotated):
    stored, exif = ellipse(0, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored * 255).save(tmp_path / "a.jpg", quality=100, exif=exif)
    upright = (np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))) > 127).astype(np.uint8)
    given = stored if annotated == "stored" else upright
    mask, (height, width) = compressed(given), given.shape
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": height, "width": width}],
        "categories": [{"id": 1, "name": "spot"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "segmentation": mask, "bbox": [*coco.toBbox(mask)]}
        ],
    }
    told = annotated == "upright" and orientation < 5  # the size cannot show it
    item = items_of(converted(document, tmp_path, settings={"annotated": annotated} if told else {}))["a"]
    assert np.array_equal(item["image"][0] > 127, upright)
    assert np.array_equal(item["masks"][0].decode(), upright)
    assert item["boxes"].tolist() == [corners(upright)]


def test_short_side_scales_boxes_and_masks(tmp_path):
    data = converted(veval(tmp_path, [5]), tmp_path, short_side=24)
    item = items_of(data)["v0"]
    assert item["video"].shape == (5, 3, 24, 32)
    assert np.array_equal(item["masks"][1][0].decode(), ellipse(0, 1)[1::2, 1::2])
    assert (2 * item["boxes"][1, 0]).tolist() == corners(ellipse(0, 1))
    assert item["masks"][0][0] is None and item["boxes"][0, 0].isnan().all()
    (datapoint,) = video_grounding(data, train=False)
    assert datapoint.find_queries[0].inference_metadata.original_size == (HEIGHT, WIDTH)


@pytest.mark.parametrize("numbers", [range(12), [1, 5, 9, 10, 11], [7, 2, 4, 3], [3, 3, 8, 0]])
def test_frames_inside_a_video(tmp_path, numbers):
    document = veval(tmp_path, [len(numbers)])
    (tmp_path / "clip.mp4").write_bytes(encoded := make_video(12, HEIGHT, WIDTH))
    document["videos"][0]["file_names"] = [f"clip.mp4@{number}" for number in numbers]
    data, frames = converted(document, tmp_path), sequential_frames(encoded)
    if len(set(numbers)) == len(numbers):
        assert items_of(data, decode=False)["clip"]["video"] == encoded
    (whole,), (clip,) = video_grounding(data, train=False), video_grounding(data)
    assert [image.source_index for image in whole.images] == list(range(len(numbers)))
    for image in whole.images + clip.images:
        at = image.source_index
        assert np.array_equal(np.array(image.data).transpose(2, 0, 1), frames[numbers[at]])
        masks = [each["segmentations"][at] for each in document["annotations"]]
        assert [each.segment for each in image.objects] == [mask for mask in masks if mask]


def test_stills_inside_a_video(tmp_path):
    document = stills(tmp_path)
    (tmp_path / "clip.mp4").write_bytes(encoded := make_video(12, HEIGHT, WIDTH))
    document["images"][0]["file_name"] = "clip.mp4@11"
    assert np.array_equal(
        items_of(converted(document, tmp_path))["clip@11"]["image"], sequential_frames(encoded)[11]
    )
    document["images"][0]["file_name"] = "clip.mp4@12"
    with pytest.raises(sf.BadDataError, match=r"has 12 frames.*no frame 12"):
        converted(document, tmp_path, "other")


def test_youtube_vis(tmp_path):
    """No phrases, runs as lists, and here no boxes and ids of mixed types."""
    document = veval(tmp_path, [4])
    del document["video_np_pairs"]
    for number, annotation in enumerate(document["annotations"]):
        del annotation["bboxes"]
        annotation |= {"video_id": "0", "iscrowd": 0.0}
        for frame, mask in enumerate(annotation["segmentations"]):
            if mask:
                edges = np.flatnonzero(np.diff(ellipse(number, frame).T.ravel(), prepend=0, append=2))
                mask["counts"] = np.diff(edges, prepend=0).tolist()
    data = converted(document, tmp_path)
    item = items_of(data)["v0"]
    assert np.array_equal(item["masks"][1][0].decode(), ellipse(0, 1))
    assert item["boxes"][1, 0].tolist() == corners(ellipse(0, 1))
    for negatives, asked in [(None, 2), ("all", 4)]:
        (datapoint,) = video_grounding(data, negatives=negatives)
        assert len(datapoint.find_queries) == 4 * asked


def test_images_that_name_their_phrase(tmp_path):
    stills(tmp_path)
    images = [
        {"id": n, "file_name": "0.jpg", "text_input": f"text {n}", "queried_category": str(n)} for n in (4, 5)
    ]
    datapoints = list(video_grounding(converted({"images": images}, tmp_path), train=False))
    assert [datapoint.key for datapoint in datapoints] == ["0#4", "0#5"]
    (query,) = datapoints[1].find_queries
    assert (query.query_text, query.object_ids_output) == ("text 5", [])
    assert query.inference_metadata.original_category_id == query.inference_metadata.coco_image_id == 5


def test_unused_categories_are_not_stored(tmp_path):
    converted(veval(tmp_path, [4]), tmp_path)
    stored = b"".join(files_of(tmp_path / "data").values())
    assert b"a zebra" in stored and b"ein K" not in stored


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["annotations"][0]["bboxes"].pop(), "v0: annotation 0: .* 3 entries for 4 frames"),
        (lambda d: d["videos"][0].update(width=63), "v0: it is annotated at 63x48, but its picture is 64x48"),
        (
            lambda d: d["annotations"][1].update(segmentations=[compressed(ellipse(0, 0, (48, 63)))] * 4),
            "v0: annotation 1: a mask is 63x48, but its picture is 64x48",
        ),
        (lambda d: d["annotations"].pop(0), "'a cat' should have 2 masklets, and has 1"),
        (lambda d: d["annotations"].append(masklet(0, 3, 99, 4)), "category 99 is not among"),
        (lambda d: d["videos"][0]["file_names"].append("v0/gone.jpg"), "gone.jpg"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, damage, message):
    damage(document := veval(tmp_path, [4, 4]))
    with pytest.raises(sf.BadDataError, match=message):
        converted(document, tmp_path)
    assert list(items_of(converted(document, tmp_path, "rest", skip_bad=True))) == ["v1"]


def test_files_that_cannot_be_used(tmp_path):
    document = veval(tmp_path / "frames", [4])
    with pytest.raises(sf.UsageError, match="pass --root"):
        converted(document, tmp_path)
    with pytest.raises(sf.UsageError, match="convert it as ytvis"):
        convert("coco", tmp_path / "data.json", tmp_path / "a")
    with pytest.raises(sf.UsageError, match="id 0 twice"):
        converted(document | {"videos": document["videos"] * 2}, tmp_path, "b", root=tmp_path / "frames")
    (tmp_path / "cut.json").write_text(json.dumps(document)[:-9])
    with pytest.raises(sf.UsageError, match="truncated"):
        convert("ytvis", tmp_path / "cut.json", tmp_path / "c")
    with pytest.raises(sf.UsageError, match="at 'NaN"):
        converted(document | {"version": float("nan")}, tmp_path, "d")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    document = veval(tmp_path, [4])
    clean = items_of(converted(document, tmp_path))["v0"]
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("v0/", ".\\\\v0\\\\")
    (tmp_path / "windows.json").write_text(text, encoding, newline="\r\n")
    convert("ytvis", tmp_path / "windows.json", tmp_path / "windows")
    item = items_of(tmp_path / "windows")["v0"]
    assert item["queries"] == clean["queries"] and torch.equal(item["video"], clean["video"])


def test_other_categories_are_not_appended(tmp_path):
    document = stills(tmp_path)
    converted(document, tmp_path)
    document["categories"].append({"id": 11, "name": "never looked for"})
    with pytest.raises(sf.UsageError, match="use Mix"):
        converted(document, tmp_path, append=True)


def test_listing_takes_little_more_memory_than_the_file(tmp_path):
    document = veval(tmp_path, [30])
    document["videos"] = [document["videos"][0] | {"id": video} for video in range(200)]
    document["annotations"] = [each | {"video_id": v} for each in document["annotations"] for v in range(200)]
    size = (tmp_path / "a.json").write_text(json.dumps(document))
    tracemalloc.start()
    listed = sum(1 for _ in ytvis.read(tmp_path / "a.json", Options()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert listed == 200 and peak < 1.5 * size
