import json
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import shardflow as sf
from benchmarks import jpeg_decoders, peers
from benchmarks.footage import footage, jpeg, photos, write
from shardflow.convert import convert

TITLE = "frame_manifest: 640x480 stills and sequences of 8 frames at 640x360, in turn, as PIL images"
TARGETS = {"shardflow": 2}  # --optimize leaves baseline JPEG as it is
FRAMES, BATCH, COPIES, SHARDS = 8, 8, 8, 4


def prepare(corpus: Path, folder: Path) -> None:
    from webdataset import ShardWriter

    stills = [jpeg(photo) for photo in photos(corpus, (480, 640), 20)]
    frames = [jpeg(frame) for frame in footage(corpus, (360, 640), FRAMES * len(stills))]
    records = []
    with ShardWriter(f"{folder}/%03d.tar", maxcount=2 * len(stills) * COPIES // SHARDS, verbose=0) as tars:
        for at in [*range(len(stills))] * COPIES:
            for files in ([stills[at]], frames[at * FRAMES :][:FRAMES]):
                key, members = str(len(records)), {f"{n}.jpg": data for n, data in enumerate(files)}
                paths = [f"source/{key}/{name}" for name in members]
                for path, data in zip(paths, files, strict=True):
                    write(folder / path, data)
                record = {"task": "describe", "prompt": f"What happens in clip {key}?", "label": key}
                tars.write({"__key__": key, "json": record, **members})
                records.append(record | ({"frame_paths": paths} if paths[1:] else {"image_path": paths[0]}))
    (folder / "manifest.json").write_text(json.dumps(records))
    convert("manifest", folder / "manifest.json", folder / "shards", root=folder)


def ours(folder, cores):
    return sf.Loader(sf.recipes.frame_manifest(folder / "shards", batch_size=BATCH, shuffle=True))


def with_pillow(file):
    (image := jpeg_decoders.pillow(file)).load()
    return image if image.mode == "RGB" else image.convert("RGB")


def with_simplejpeg(file):
    from simplejpeg import decode_jpeg

    return Image.fromarray(decode_jpeg(peers.as_bytes(file)))


def collate(items):
    return {f"{name}s": [item[name] for item in items] for name in ("frame", "prompt", "label", "task")}


class Records:
    def __init__(self, folder, decode):
        self.folder, self.decode = folder, decode
        self.records = json.loads((folder / "manifest.json").read_text())

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        paths = record.get("frame_paths") or [record["image_path"]]
        return record | {"frame": [self.decode(f"{self.folder}/{path}") for path in paths]}


def loose_files(decode, folder, cores):
    return peers.data_loader(
        Records(folder, decode), cores, batch_size=BATCH, shuffle=True, collate_fn=collate
    )


def from_tar(sample):
    frames = [with_pillow(data) for name, data in sample.items() if name.endswith(".jpg")]
    return json.loads(sample["json"]) | {"frame": frames}


def webdataset(folder, cores):
    from webdataset import WebDataset

    samples = WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=SHARDS).shuffle(100)
    return peers.data_loader(samples.map(from_tar), cores, batch_size=BATCH, collate_fn=collate)


CONTENDERS = {
    "shardflow": ours,
    "loose files + Pillow": partial(loose_files, with_pillow),
    "loose files + simplejpeg": partial(loose_files, with_simplejpeg),
    "webdataset + Pillow": webdataset,
}


def count(batch) -> int:
    return len(batch["labels"])


def check(folder: Path) -> None:
    records = Records(folder, with_pillow)
    for name, contender in CONTENDERS.items():
        batch = next(iter(contender(folder, 1)))
        for frames, prompt, label in zip(batch["frames"], batch["prompts"], batch["labels"], strict=True):
            expected = records[int(label)]
            if prompt != expected["prompt"] or not np.array_equal(
                np.stack(frames), np.stack(expected["frame"])
            ):
                raise SystemExit(f"{name} differs from the files of record {label}.")
