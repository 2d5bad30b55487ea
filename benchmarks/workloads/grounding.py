"""SAM 3 training clips: 4 JPEG frames of 1280x720 and their masks, as its collator takes them.

The masklets are the five of SA-V's sample file (Meta, CC BY 4.0), stretched over the footage.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco

import shardflow as sf
from benchmarks.footage import footage, jpeg, largest, write
from benchmarks.peers import data_loader
from shardflow.convert import convert
from shardflow.recipes import video_grounding
from shardflow.stages.grounding import datapoint as sam

TITLE = "SAM 3 clips with masks, at 1008 square"
TARGETS = {"shardflow": 2.0}

SOURCE, SIZE, VIDEOS, LENGTH, FRAMES = (720, 1280), 1008, 24, 30, 4
PHRASES = ["the first", "the second", "the third", "nothing here"]


def prepare(corpus: Path, folder: Path) -> None:
    pictures = [jpeg(frame) for frame in footage(corpus, SOURCE, 120)]
    real = json.loads(largest(corpus, "_manual.json", 1)[0].read_text())["masklet"][:120]
    masks = [[stretched(mask) for mask in frame] for frame in real]
    document = {"videos": [], "annotations": [], "video_np_pairs": []}
    document["categories"] = [{"id": id, "name": name} for id, name in enumerate(PHRASES)]
    for video in range(VIDEOS):
        frames = range(first := video * LENGTH % 120, first + LENGTH)
        names = [f"{video}/{frame:05d}.jpg" for frame in frames]
        for name, frame in zip(names, frames, strict=True):
            write(folder / "frames" / name, pictures[frame])
        document["videos"].append({"id": video, "file_names": names, "height": SOURCE[0], "width": SOURCE[1]})
        for number in range(len(masks[0])):
            own = [masks[frame][number] for frame in frames]
            boxes = [mask and coco.toBbox(mask).tolist() for mask in own]
            ids = {"id": len(document["annotations"]), "video_id": video, "category_id": number // 2}
            document["annotations"].append(ids | {"segmentations": own, "bboxes": boxes})
        for id, name in enumerate(PHRASES):
            document["video_np_pairs"].append({"video_id": video, "category_id": id, "noun_phrase": name})
    (folder / "veval.json").write_text(json.dumps(document))
    convert("ytvis", folder / "veval.json", folder / "shards", root=folder / "frames")


def stretched(mask: dict) -> dict | None:
    if not coco.area(mask):
        return None
    pixels = Image.fromarray(coco.decode(mask)).resize(SOURCE[::-1], Image.Resampling.NEAREST)
    return {"size": SOURCE, "counts": coco.encode(np.asfortranarray(pixels))["counts"].decode()}


class PillowClips(torch.utils.data.Dataset):
    """Decodes, resizes and normalises with the calls that SAM 3's transforms make."""

    def __init__(self, folder: Path) -> None:
        self.folder, document = folder, json.loads((folder / "veval.json").read_text())
        self.videos = document["videos"]
        self.masklets, self.pairs = (
            [[each for each in document[part] if each["video_id"] == video["id"]] for video in self.videos]
            for part in ("annotations", "video_np_pairs")
        )

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, video: int) -> sam.Datapoint:
        stride = random.randint(1, 5)
        start = random.randint(0, LENGTH - 1 - (FRAMES - 1) * stride)
        return self.clip(video, range(start, start + FRAMES * stride, stride)[:: random.choice([1, -1])])

    def clip(self, video: int, frames: range | list[int]) -> sam.Datapoint:
        datapoint = sam.Datapoint([], [])
        for number, frame in enumerate(frames):
            shown = [(id, each) for id, each in enumerate(self.masklets[video]) if each["bboxes"][frame]]
            objects = []
            for id, each in shown:
                x, y, width, height = np.divide(each["bboxes"][frame], SOURCE[::-1] * 2).tolist()
                box = torch.tensor([[x + width / 2, y + height / 2, width, height]])
                area = width * height * SIZE**2 / (SOURCE[0] * SOURCE[1])
                objects.append(sam.Object(box, area, id, number, self.mask(each["segmentations"][frame])))
            pixels = self.picture(self.folder / "frames" / self.videos[video]["file_names"][frame])
            datapoint.images.append(sam.Image(pixels, objects, (SIZE, SIZE)))
            for pair in self.pairs[video]:
                own = [at for at, (_, each) in enumerate(shown) if each["category_id"] == pair["category_id"]]
                query = sam.FindQueryLoaded(
                    pair["noun_phrase"], number, own, True, number, is_pixel_exhaustive=True
                )
                first = (shown[own[0]][0], number) if own else (-1, -1)
                query.inference_metadata = sam.InferenceMetadata(-1, -1, pair["category_id"], SOURCE, *first)
                datapoint.find_queries.append(query)
        return datapoint

    def picture(self, path: Path) -> torch.Tensor:
        from torchvision.transforms import functional

        resized = functional.resize(Image.open(path).convert("RGB"), (SIZE, SIZE))
        return functional.normalize(functional.to_tensor(resized), [0.5] * 3, [0.5] * 3)

    def mask(self, rle: dict) -> torch.Tensor:
        from torchvision.transforms import functional

        return functional.resize(torch.tensor(coco.decode(rle))[None, None], (SIZE, SIZE)).squeeze()


class TorchvisionClips(PillowClips):
    """Normalises in place with the channels interleaved. NumPy resizes masks twice as fast as torch does."""

    def picture(self, path: Path) -> torch.Tensor:
        from torchvision.io import decode_jpeg, read_file
        from torchvision.transforms.v2 import functional

        resized = functional.resize(decode_jpeg(read_file(path), "RGB"), (SIZE, SIZE))
        return resized.float().mul_(2 / 255).sub_(1)

    def mask(self, rle: dict) -> torch.Tensor:
        rows, columns = ((2 * np.arange(SIZE) + 1) * side // (2 * SIZE) for side in rle["size"])
        return torch.from_numpy(np.ascontiguousarray(coco.decode(rle).T[columns].T)[rows])


def ours(folder: Path, cores: int) -> sf.Loader:
    return sf.Loader(video_grounding(folder / "shards", size=SIZE, batch_size=1, collate=list))


def peer(dataset: type[PillowClips]):
    return lambda folder, cores: data_loader(dataset(folder), cores, shuffle=True, collate_fn=list)


CONTENDERS = {
    "shardflow": ours,
    "map-style, Pillow": peer(PillowClips),
    "map-style, torchvision": peer(TorchvisionClips),
}


def count(batch: list) -> int:
    return len(batch)


def check(folder: Path) -> None:
    for (own,), _ in zip(ours(folder, 1), range(3), strict=False):
        for dataset in (PillowClips, TorchvisionClips):
            other = dataset(folder).clip(int(own.key), [image.source_index for image in own.images])
            assert own.find_queries == other.find_queries
            for first, second in zip(own.images, other.images, strict=True):
                torch.testing.assert_close(first.data, second.data, atol=0.02, rtol=0)
                for one, two in zip(first.objects, second.objects, strict=True):
                    torch.testing.assert_close((one.bbox, one.area), (two.bbox, two.area), atol=1e-5, rtol=0)
                    assert (one.segment != two.segment).sum() <= 0.05 * two.segment.sum()
