"""A Pipeline inside torch's DataLoader and torchdata's StatefulDataLoader."""

import copy
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from tests.datasets import keys_of, numbered, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return sf.Shards(write_dataset(tmp_path_factory.mktemp("numbers"), numbered(43), [30, 13]))


def numbers_of(batches):
    return [batch["number"].tolist() for batch in batches]


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (4, 0), (4, 1)])
def test_batching_batches_again_is_refused(numbers, batch_size, workers):
    with pytest.raises(sf.UsageError, match="batch_size=None"):
        next(iter(DataLoader(sf.Pipeline(numbers, batch_size=8), batch_size, num_workers=workers)))


def test_a_batch_of_one_that_is_unwrapped_again_is_allowed(numbers):
    loader = DataLoader(sf.Pipeline(numbers, batch_size=8), collate_fn=lambda batches: batches[0])
    assert len(keys_of(loader)) == 43


@pytest.mark.parametrize(("batch_size", "workers"), [(4, 0), (4, 3), (7, 2), (20, 3), (43, 2)])
def test_workers_that_batch_items_take_len_steps_and_lose_none(numbers, batch_size, workers):
    loader = DataLoader(sf.Pipeline(numbers, shuffle=True), batch_size, num_workers=workers)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(keys_of(batches)) == [f"{n:05d}" for n in range(43)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_at_a_batch_of_items_keeps_a_rank_in_step(numbers, workers):
    peeked, untouched = (
        DataLoader(sf.Pipeline(numbers, shuffle=True, rank=0, world_size=2), 2, num_workers=workers)
        for _ in range(2)
    )
    next(iter(peeked))
    epochs = [numbers_of(untouched) for _ in range(2)]
    assert [numbers_of(peeked) for _ in range(2)] == epochs
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    "stop", [0, 3, 5, 6, None], ids="stop={}".format
)  # of 6 steps; None runs the loop out
@pytest.mark.parametrize(
    ("own_batch", "options"),
    [
        (8, {"batch_size": None}),
        (8, {"batch_size": None, "num_workers": 2, "persistent_workers": True}),
        (None, {"batch_size": 8, "num_workers": 2}),
    ],
    ids=["no workers", "workers", "workers that batch"],
)
def test_a_stateful_data_loader_resumes_exactly(numbers, own_batch, options, stop):
    def loader():
        return StatefulDataLoader(sf.Pipeline(numbers, batch_size=own_batch, shuffle=True), **options)

    first = loader()
    epochs = [numbers_of(first) for _ in range(3)]
    (stopped := loader()).dataset.set_epoch(1)
    seen = numbers_of(islice(iter(stopped), stop))
    (resumed := loader()).load_state_dict(copy.deepcopy(stopped.state_dict()))
    if stop is not None:
        seen += numbers_of(resumed)
    assert [seen, numbers_of(resumed)] == epochs[1:]
