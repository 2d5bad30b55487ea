"""Small SA-Co/VEval and COCO files, whose objects are ellipses that move."""

import json

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from shardflow.convert import convert
from tests.sources import photo

HEIGHT, WIDTH = 48, 64
PHRASES = {7: "a cat", 8: "a dog", 9: "a zebra", 10: "ein Käfer"}


def ellipse(number, frame, size=(HEIGHT, WIDTH)):
    image = Image.new("L", size[::-1])
    left, top = 2 + 9 * number + frame, 3 + 5 * number
    ImageDraw.Draw(image).ellipse((left, top, left + 18, top + 12), fill=1)
    return np.array(image)


def compressed(pixels):
    rle = coco.encode(np.asfortranarray(pixels))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def masklet(video, number, category, length):
    """It is absent from every third frame or so."""
    masks = [compressed(ellipse(number, t)) if (t + number) % 3 else None for t in range(length)]
    boxes = [mask and coco.toBbox(mask).tolist() for mask in masks]
    ids = {"id": 100 * video + number, "video_id": video, "category_id": category}
    return ids | {"iscrowd": int(number == 2), "segmentations": masks, "bboxes": boxes}


def veval(folder, lengths=(20, 7, 4)):
    """Every video has two cats and a dog, and is asked for a zebra too."""
    document = {"videos": [], "annotations": [], "video_np_pairs": []}
    document["categories"] = [{"id": id, "name": name} for id, name in PHRASES.items()]
    for video, length in enumerate(lengths):
        names = [f"v{video}/{4 * frame:05d}.jpg" for frame in range(length)]
        (folder / f"v{video}").mkdir(parents=True)
        for frame, name in enumerate(names):
            Image.fromarray(photo(100 * video + frame, HEIGHT, WIDTH)).save(folder / name)
        entry = {"id": video, "video_name": f"v{video}", "file_names": names, "length": length}
        document["videos"].append(entry | {"height": HEIGHT, "width": WIDTH})
        document["annotations"] += [
            masklet(video, n, category, length) for n, category in enumerate([7, 7, 8])
        ]
        for category, count in [(8, 1), (9, 0), (7, 2)]:
            pair = {"video_id": video, "category_id": category, "noun_phrase": PHRASES[category]}
            document["video_np_pairs"].append(pair | {"num_masklets": count})
    return document


def stills(folder, count=2):
    """Every image has a dog, as a polygon, and a cat, as RLE. The polygon's box overhangs the picture."""
    folder.mkdir(parents=True, exist_ok=True)
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": id, "name": name} for id, name in reversed(PHRASES.items())]
    for image in range(count):
        Image.fromarray(photo(image, HEIGHT, WIDTH)).save(folder / f"{image}.jpg")
        document["images"].append(
            {"id": image, "file_name": f"{image}.jpg", "height": HEIGHT, "width": WIDTH}
        )
        mask = compressed(ellipse(1, image))
        dog = {"category_id": 8, "bbox": [40, 20, 30, 20], "segmentation": [[40, 20, 70, 20, 50, 40]]}
        cat = {"category_id": 7, "bbox": coco.toBbox(mask).tolist(), "segmentation": mask}
        document["annotations"] += [each | {"image_id": image, "iscrowd": 0} for each in (dog, cat)]
    return document


def converted(document, folder, name="data", **options):
    (folder / f"{name}.json").write_text(json.dumps(document))
    format = "ytvis" if "videos" in document else "coco"
    convert(format, folder / f"{name}.json", folder / name, workers=1, **options)
    return str(folder / name)


def add_prompts(document):
    """One more query on the first video: the dog again, by a box in odd frames and two points in all."""
    frames = range(document["videos"][0]["length"])
    prompts = {
        "input_box": [[[t, 2, 10, 20]] if t % 2 else None for t in frames],
        "input_box_label": [[0] if t % 2 else None for t in frames],
        "input_points": [[[t, 5, 1], [30, 40, 0]] for t in frames],
    }
    document["video_np_pairs"].append({"video_id": 0, "category_id": 8, "noun_phrase": "visual", **prompts})
    return document


def overlap(first, second):
    first, second = np.asarray(first, bool), np.asarray(second, bool)
    return (first & second).sum() / (first | second).sum()
