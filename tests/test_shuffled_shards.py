"""What a shuffled epoch gives and reads, on real tars."""

from itertools import islice

import numpy as np

import shardflow as sf
from tests.datasets import images, numbered, plain, write_dataset


def test_a_batch_of_64_from_100_one_class_shards_has_at_least_43_classes(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, numbered(5000), [50] * 100))
    batches = sf.Pipeline(source, batch_size=64, shuffle=True, drop_last=True)
    assert np.mean([len((batch["number"] // 50).unique()) for batch in batches]) >= 43


def test_random_crops_resume_from_two_ranks_onto_three_with_the_consumed_bytes_gone(tmp_path):
    def loaders(world_size):
        stages = sf.Shards(tmp_path), sf.Decode(), sf.Augment(sf.RandomResizedCrop(8))
        options = {"global_batch_size": 6, "shuffle": True, "collate": list, "world_size": world_size}
        return [sf.Loader(sf.Pipeline(*stages, rank=rank, **options)) for rank in range(world_size)]

    def items(ranks):
        return [item for step in zip(*ranks, strict=True) for own in step for item in own]

    samples = {sample.key: sample for sample in images(48)}
    write_dataset(tmp_path, samples.values())
    expected, before, after = items(loaders(1)), loaders(2), loaders(3)
    seen, tar = items(islice(loader, 3) for loader in before), tmp_path / "00000.tar"
    for item in seen:
        data = samples[item["__key__"]].fields["image"].data
        tar.write_bytes(tar.read_bytes().replace(data, bytes(len(data))))
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert plain(seen + items(after)) == plain(expected)
