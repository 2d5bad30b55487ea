"""Ranks, workers, epochs and resume, with every rank simulated in this process."""

import json
import pickle
from collections import Counter
from itertools import islice

import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.pipeline import item_table
from shardflow.pipeline.topology import detect_topology
from tests.datasets import frame_folders, images, keys_of, numbered, plain, videos, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RANDOM_CLIPS = (
    sf.Decode(),
    sf.Window(6, step=3),
    sf.StrideSample(2, (1, 3)),
    sf.Augment(sf.RandomResizedCrop(8)),
)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return sf.Shards(write_dataset(tmp_path_factory.mktemp("numbers"), numbered(120), [50, 1, 69]))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return sf.Shards(write_dataset(tmp_path_factory.mktemp("clips"), videos([30, 12, 21, 4, 40]), [2, 3]))


def ranks(world_size, *parts, **options):
    return [sf.Pipeline(*parts, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def joined(loaders):
    """Each step's real items over all ranks. Fails unless the ranks take equal steps."""
    return [
        [
            plain({name: values[slot] for name, values in batch.items()})
            for batch in step
            for slot in (~batch["__padding__"]).nonzero()[:, 0].tolist()
        ]
        for step in zip(*loaders, strict=True)
    ]


def through_workers(pipeline, workers, **options):
    return DataLoader(pipeline, batch_size=None, num_workers=workers, **options)


@settings(max_examples=25)
@given(
    shards=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    world_size=st.integers(1, 4),
    batch_size=st.integers(1, 5),
    every=st.integers(1, 3),
)
def test_ranks_take_len_steps_and_see_each_item_once(tmp_path_factory, shards, world_size, batch_size, every):
    source = sf.Shards(write_dataset(tmp_path_factory.mktemp("any"), numbered(sum(shards)), shards))
    keep = sf.Filter(lambda number: number % every == 0)
    pipelines = ranks(world_size, source, keep, batch_size=batch_size, shuffle=True)
    batches = [list(pipeline) for pipeline in pipelines]
    assert {len(own) for own in batches} == {len(pipeline) for pipeline in pipelines} == {len(batches[0])}
    assert sorted(keys_of(sum(batches, []))) == [f"{n:05d}" for n in range(0, sum(shards), every)]  # noqa: RUF017


@pytest.mark.parametrize(("samples", "steps", "padding"), [(101, 26, 3), (3, 1, 1)])
def test_evaluation_pads_only_ranks_that_would_get_nothing(tmp_path, samples, steps, padding):
    pipelines = ranks(4, sf.Shards(write_dataset(tmp_path, numbered(samples))), batch_size=1)
    batches = [batch for step in zip(*pipelines, strict=True) for batch in step]
    assert len(batches) == 4 * steps
    assert sum(batch["__padding__"].sum() for batch in batches) == padding
    assert keys_of(batches) == [f"{n:05d}" for n in range(samples)]


def test_one_shard_on_two_ranks_with_any_workers_takes_200_steps_in_disjoint_halves(tmp_path):
    source, halves = sf.Shards(write_dataset(tmp_path, numbered(8000))), []
    for workers in (0, 2, 4):
        loaders = [through_workers(p, workers) for p in ranks(2, source, batch_size=20, shuffle=True)]
        batches = [list(loader) for loader in loaders]
        assert [*map(len, loaders), *map(len, batches)] == [200] * 4
        halves.append([keys_of(own) for own in batches])
    assert halves[0] == halves[1] == halves[2]
    assert len({*halves[0][0], *halves[0][1]}) == 8000


def test_pixels_are_the_same_on_any_ranks_threads_and_workers(clips):
    def run(world_size, wrap):
        return joined(map(wrap, ranks(world_size, clips, *RANDOM_CLIPS, global_batch_size=6, shuffle=True)))

    expected = run(1, iter)
    assert run(3, lambda pipeline: sf.Loader(pipeline, threads=4)) == expected
    assert run(2, lambda pipeline: sf.Loader(pipeline, workers=2)) == expected
    assert run(1, lambda pipeline: through_workers(pipeline, 1, multiprocessing_context="spawn")) == expected


def test_every_pass_is_a_new_epoch_however_it_is_loaded(numbers):
    def epochs(wrap):
        loader = wrap(sf.Pipeline(numbers, batch_size=8, shuffle=True))
        return [tuple(keys_of(loader)) for _ in range(3)]

    expected = epochs(lambda pipeline: pipeline)
    assert len(set(expected)) == 3
    assert epochs(sf.Loader) == expected
    assert epochs(lambda pipeline: through_workers(pipeline, 2)) == expected
    assert epochs(lambda pipeline: through_workers(pipeline, 2, persistent_workers=True)) == expected


@pytest.mark.parametrize("wrap", [sf.Loader, lambda p: through_workers(p, 2, persistent_workers=True)])
def test_set_epoch_on_the_pipeline_reaches_whatever_loads_it(numbers, wrap):
    reference, pipeline = (sf.Pipeline(numbers, batch_size=8, shuffle=True) for _ in range(2))
    loader = wrap(pipeline)
    for epoch in (5, 5, 2):
        reference.set_epoch(epoch)
        pipeline.set_epoch(epoch)
        assert keys_of(loader) == keys_of(reference)


@pytest.mark.parametrize(
    "wrap",
    [sf.Loader, *(lambda p, w=w: through_workers(p, w, persistent_workers=w == 1) for w in (0, 1, 2))],
)
def test_a_peek_on_one_rank_and_early_stops_keep_ranks_in_step(numbers, wrap):
    loaders = [wrap(pipeline) for pipeline in ranks(2, numbers, batch_size=2, shuffle=True)]
    next(iter(loaders[0]))
    for epoch in range(3):
        reference = sf.Pipeline(numbers, batch_size=4, shuffle=True)
        reference.set_epoch(epoch)
        assert joined(islice(loader, 8) for loader in loaders) == joined([islice(reference, 8)])


def test_windows_of_many_videos_share_a_batch(tmp_path):
    source = sf.Shards(write_dataset(tmp_path, frame_folders([20] * 50, 2, 2)))
    batches = list(sf.Pipeline(source, sf.Window(1), batch_size=8, shuffle=True))
    assert sum(len(set(batch["__key__"])) for batch in batches) / len(batches) >= 7


def test_explicit_ranks_give_equal_batches_within_a_model_parallel_group(numbers, monkeypatch):
    seen = []
    for launched in range(4):  # groups {0, 2} and {1, 3}
        monkeypatch.setenv("RANK", str(launched))
        monkeypatch.setenv("WORLD_SIZE", "4")
        seen.append(
            keys_of(sf.Pipeline(numbers, batch_size=5, shuffle=True, rank=launched % 2, world_size=2))
        )
    assert (seen[0], seen[1]) == (seen[2], seen[3])
    assert len({*seen[0], *seen[1]}) == len(seen[0] + seen[1]) == 120


def test_a_batch_script_without_srun_is_one_rank(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert detect_topology() == (0, 1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert detect_topology() == (0, 8)


def test_buckets_give_every_rank_one_shape_at_each_step(tmp_path):
    shapes = [(20, 36)] * 7 + [(24, 24)] * 2 + [(40, 22)]
    source = sf.Shards(write_dataset(tmp_path, images(100, lambda n: shapes[n % 10])))
    bucket = sf.Bucket([(9, 16), (12, 12), (16, 9)])
    sizes = Counter()
    for step in zip(*ranks(2, source, sf.Decode(), bucket, batch_size=4, shuffle=True), strict=True):
        (size,) = {batch["image"].shape[-2:] for batch in step}
        sizes[size] += len(keys_of(step))
    assert sizes == {(9, 16): 70, (12, 12): 20, (16, 9): 10}


def test_buckets_by_frame_count(clips):
    pipeline = sf.Pipeline(clips, sf.Decode(), sf.Bucket(frames=[9, 21]), batch_size=5)
    found = {batch["video"].shape[1]: batch["number"].tolist() for batch in pipeline}
    assert found == {9: [1, 3], 21: [0, 2, 4]}


def test_a_mix_keeps_proportions_and_each_sources_stages(numbers, clips):
    sources = {"numbers": numbers, "clips": sf.Pipeline(clips, sf.Decode(), sf.StrideSample(2))}
    mix = sf.Mix(sources, {"clips": 1, "numbers": 3}, epoch_size=40)
    batches = list(sf.Pipeline(mix, batch_size=8, shuffle=True, collate=list))
    assert [Counter(item["__source__"] for item in batch) for batch in batches] == [
        {"numbers": 6, "clips": 2}
    ] * 5
    drawn = [item for batch in batches for item in batch if item["__source__"] == "clips"]
    assert [sorted(item["number"] for item in half) for half in (drawn[:5], drawn[5:])] == [
        [0, 1, 2, 3, 4]
    ] * 2
    assert all(len(item["video"]) == 2 for item in drawn)


@pytest.mark.parametrize("stop", [0, 1, 4, 7, 8, 11])
def test_a_mixed_bucketed_run_resumes_from_two_ranks_onto_three(clips, stop):
    def loaders(world_size):
        mix = sf.Mix(
            [sf.Pipeline(clips, *RANDOM_CLIPS), sf.Pipeline(clips, sf.Decode())], [3, 1], epoch_size=36
        )
        stages = sf.Filter(pc.field("number") != 2), sf.Bucket([(8, 8)], frames=[2, 12])
        return [sf.Loader(p) for p in ranks(world_size, mix, *stages, global_batch_size=6, shuffle=True)]

    def forever(loader):
        while True:
            yield from loader

    expected = joined(islice(forever(loader), 14) for loader in loaders(1))
    before, after = loaders(2), loaders(3)
    assert joined(islice(forever(loader), stop) for loader in before) == expected[:stop]
    assert before[0].state_dict() == before[1].state_dict()
    state = json.dumps(before[0].state_dict())
    assert len(state) < 1000
    for loader in after:
        loader.load_state_dict(json.loads(state))
        loader.set_epoch(loader.epoch)
    assert joined(islice(forever(loader), 14 - stop) for loader in after) == expected[stop:]


def test_resuming_reads_nothing_that_was_consumed(tmp_path):
    url = write_dataset(tmp_path, images(40), [20, 20])
    first = sf.Loader(sf.Pipeline(sf.Shards(url), sf.Decode(), batch_size=4))
    list(islice(first, 5))
    (tmp_path / "00000.tar").unlink()
    resumed = sf.Loader(sf.Pipeline(sf.Shards(url), sf.Decode(), batch_size=4))
    resumed.load_state_dict(first.state_dict())
    assert keys_of(resumed) == [f"{n:05d}" for n in range(20, 40)]


@pytest.mark.parametrize(
    ("stages", "options", "difference"),
    [
        ([], {"seed": 1}, "seed was 0 and is now 1"),
        ([], {"rank": 0, "world_size": 3}, "global batch size.* was 2 and is now 6"),
        ([sf.Filter(lambda number: number != 3)], {}, "items that filters"),
        ([sf.StrideSample(2)], {}, "stages that select.*StrideSample"),
    ],
)
def test_a_state_from_another_plan_is_refused_with_the_difference(clips, stages, options, difference):
    state = sf.Loader(sf.Pipeline(clips, batch_size=2)).state_dict()
    with pytest.raises(sf.UsageError, match=difference):
        sf.Loader(sf.Pipeline(clips, *stages, batch_size=2, **options)).load_state_dict(state)


def test_a_state_from_another_dataset_is_refused(numbers, tmp_path):
    other = sf.Shards(write_dataset(tmp_path, numbered(120, "other"), [50, 1, 69]))
    with pytest.raises(sf.UsageError, match="the dataset"):
        sf.Loader(sf.Pipeline(other)).load_state_dict(sf.Loader(sf.Pipeline(numbers)).state_dict())


def test_a_resumed_run_keeps_the_version_that_it_started_with(tmp_path):
    def loader():
        keep = sf.Filter(pc.field("number") > 1)
        return sf.Loader(sf.Pipeline(sf.Shards(tmp_path), keep, batch_size=4, shuffle=True))

    write_dataset(tmp_path, numbered(30), [20, 10])
    expected, running = keys_of(loader()), loader()
    seen = keys_of(islice(running, 3))
    write_dataset(tmp_path, numbered(45), [20, 10, 15])
    resumed = loader()
    assert len(resumed) == 11
    resumed.load_state_dict(running.state_dict())
    assert seen + keys_of(resumed) == expected


def test_a_pipeline_behind_workers_will_not_guess_its_position(numbers):
    list(islice(through_workers(pipeline := sf.Pipeline(numbers), 1), 3))
    with pytest.raises(sf.UsageError, match="StatefulDataLoader"):
        pipeline.state_dict()


def test_a_large_plan_is_kept_on_disk_and_a_functions_is_never_reused(numbers, monkeypatch):
    monkeypatch.setattr(item_table, "_IN_MEMORY_SAMPLES", 10)
    odd = sf.Filter(pc.bit_wise_and(pc.field("number"), 1) == 1)
    first = sf.Pipeline(numbers, odd, batch_size=7)
    with monkeypatch.context() as patched:
        patched.delattr(sf.Shards, "scan")
        again = pickle.loads(pickle.dumps(sf.Pipeline(numbers, odd, batch_size=7)))
    assert keys_of(first) == keys_of(again) == [f"{n:05d}" for n in range(1, 120, 2)]
    for limit in (5, 9):
        assert len(sf.Pipeline(numbers, sf.Filter(lambda number: number < limit))) == limit  # noqa: B023


def test_as_map_gives_every_item_and_draws_anew_each_epoch(clips):
    pipeline = sf.Pipeline(clips, *RANDOM_CLIPS)
    dataset = pipeline.as_map()
    epochs = [plain(list(DataLoader(dataset, batch_size=None, num_workers=workers))) for workers in (0, 2)]
    assert [plain(list(through_workers(pipeline, 0))) for _ in range(2)] == epochs
    assert epochs[0] != epochs[1]
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_the_loader_converts_pictures_alone(clips):
    pipeline = sf.Pipeline(clips, *RANDOM_CLIPS, batch_size=3)
    raw = next(iter(sf.Loader(pipeline)))
    batch = next(iter(sf.Loader(pipeline, normalize=((0.5, 0.4, 0.3), 0.25))))
    expected = (raw["video"] / 255 - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25
    assert torch.allclose(batch["video"], expected, atol=1e-5)
    assert torch.equal(batch["frame_indices"], raw["frame_indices"])
