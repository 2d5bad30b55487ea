from pathlib import Path

import shardflow as sf
from benchmarks import peers

TITLE = "Tiny samples: two members of under 200 bytes, not decoded"
TARGETS = {"shardflow": 5}
SAMPLES, BATCH = 40_000, 256


def sample(number: int) -> dict[str, bytes]:
    return {"txt": f"This is caption {number}. ".encode() * 6, "cls": str(number % 1000).encode()}


def prepare(corpus: Path, folder: Path) -> None:
    import webdataset

    (folder / "tars").mkdir()
    with webdataset.ShardWriter(f"{folder}/tars/%03d.tar", maxcount=SAMPLES // 4, verbose=0) as writer:
        for number in range(SAMPLES):
            writer.write({"__key__": str(number), **sample(number)})
    peers.write_litdata(folder, list(range(SAMPLES)), sample)


def pipeline(folder: Path) -> sf.Pipeline:
    return sf.Pipeline(sf.Shards(folder / "tars"), batch_size=BATCH, shuffle=True)


def with_webdataset(folder, cores):
    from webdataset import WebDataset

    samples = WebDataset(sorted(map(str, folder.glob("tars/*.tar"))), shardshuffle=4).shuffle(1000)
    return peers.data_loader(samples.batched(BATCH), cores, batch_size=None, collate_fn=lambda batch: batch)


CONTENDERS = {
    "shardflow": lambda folder, cores: sf.Loader(pipeline(folder)),
    "shardflow in a DataLoader": lambda folder, cores: peers.data_loader(
        pipeline(folder), cores, batch_size=None
    ),
    "webdataset": with_webdataset,
    "LitData": lambda folder, cores: peers.litdata(folder, cores, None, BATCH),
}


def count(batch):
    return len(batch["txt"])


def check(folder: Path) -> None:
    expected = sorted(tuple(sample(number).values()) for number in range(SAMPLES))
    for name, contender in CONTENDERS.items():
        pairs = (
            pair for batch in contender(folder, 1) for pair in zip(batch["txt"], batch["cls"], strict=True)
        )
        if sorted((bytes(text), bytes(label)) for text, label in pairs) != expected:
            raise SystemExit(f"{name} does not give every sample once.")
