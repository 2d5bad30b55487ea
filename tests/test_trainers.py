"""Lightning, accelerate and Hugging Face's Trainer, on two real processes."""

from importlib.util import find_spec
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import shardflow as sf
from shardflow.training.model import NORMALIZE
from shardflow.training.settings import Settings
from tests.datasets import numbered, write_dataset
from tests.launch import global_batches, run_job, uninterrupted, write_clips

ITEMS = 21  # with two workers, the last batches of each rank's 11 would be short twice over


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    clips = write_clips(tmp_path_factory.mktemp("clips"), 25)  # steps of 12, 12 and 1
    return clips, write_dataset(tmp_path_factory.mktemp("numbers"), numbered(ITEMS), [11, 7, 3])


@pytest.fixture(scope="module")
def expected(datasets):
    pipeline = sf.Pipeline(sf.Shards(datasets[1]), global_batch_size=8, shuffle=True)
    return [[batch["number"].tolist() for batch in pipeline] for _ in range(3)]


def launch(job, libraries, tmp_path_factory, datasets):
    if missing := [name for name in libraries if not find_spec(name)]:  # importing them takes seconds
        pytest.skip(f"{missing[0]} is not installed")
    return run_job(job, tmp_path_factory.mktemp(job), *datasets, ranks=2)


@pytest.fixture(scope="module")
def lightning(tmp_path_factory, datasets):
    return launch("under_lightning", ["lightning"], tmp_path_factory, datasets)


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory, datasets):
    return launch("under_accelerate", ["accelerate", "transformers"], tmp_path_factory, datasets)


def joined(ranks, case):
    """For each epoch or piece of a run, its global batches."""
    return [global_batches(part) for part in zip(*(rank[case] for rank in ranks), strict=True)]


def items_of(epoch):
    return [item for batch in epoch for item in batch]


def check_example(ranks, case, clips):
    """Saved every 2 steps, and cut off after 5 and after 7: it resumes inside an epoch, then at an end."""
    batches = uninterrupted(clips, Settings(), 3, normalize=NORMALIZE)
    assert joined(ranks, case) == [batches[:5], batches[4:7], batches[6:]]


@pytest.mark.parametrize("case", ["loader", "pipeline", "rebuilt each epoch", "DataLoader"])
def test_lightning_sees_the_epochs_of_a_plain_loop(lightning, expected, case):
    assert joined(lightning, case) == expected


def test_lightning_starts_a_new_epoch_after_a_short_one(lightning, expected):
    assert joined(lightning, "cut short") == [epoch[:1] for epoch in expected]


def test_lightning_loses_no_item_that_a_data_loaders_workers_batch(lightning):
    epochs = [items_of(epoch) for epoch in joined(lightning, "DataLoader of items")]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ITEMS))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("case", ["DataLoader resumed", "StatefulDataLoader"])
def test_lightning_is_refused_a_resume_that_would_repeat_the_first_epoch(lightning, case):
    assert all("give Lightning shardflow.Loader" in rank[case] for rank in lightning)


def test_the_lightning_example_resumes_exactly(lightning, datasets):
    check_example(lightning, "example", datasets[0])


@pytest.mark.parametrize("case", ["loader", "pipeline"])
def test_accelerate_leaves_a_loader_or_a_pipeline_as_it_is(accelerate, expected, case):
    assert joined(accelerate, case) == expected


@pytest.mark.parametrize("case", ["dispatched", "sharded", "wrapped", "Trainer, items", "Trainer, batches"])
def test_a_double_split_is_refused_on_every_rank(accelerate, case):
    assert all("split it again" in rank[case] and "as_map()" in rank[case] for rank in accelerate)


def test_the_trainer_is_told_what_to_take_instead_of_a_loader(accelerate):
    assert all("as_map()" in rank["Trainer, loader"] for rank in accelerate)


def test_the_trainer_sees_every_item_of_a_map_in_a_new_order(accelerate):
    epochs = [items_of(epoch) for epoch in joined(accelerate, "Trainer, as_map")]
    assert [set(epoch) for epoch in epochs] == [set(range(ITEMS))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("case", ["accelerate example", "Trainer example"])
def test_the_accelerate_and_trainer_examples_resume_exactly(accelerate, datasets, case):
    check_example(accelerate, case, datasets[0])


def test_on_one_process_accelerate_neither_repeats_an_epoch_nor_undoes_a_resume(datasets, expected):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    pipeline = sf.Pipeline(sf.Shards(datasets[1]), batch_size=8, shuffle=True)
    loader = prepare(DataLoader(pipeline, batch_size=None))
    stopped_early = [[batch["number"].tolist() for batch in islice(loader, 1)] for _ in range(2)]
    assert stopped_early == [epoch[:1] for epoch in expected[:2]]
    pipeline.load_state_dict(pipeline.state_at(2, 1))
    assert [batch["number"].tolist() for batch in loader] == expected[2][1:]
