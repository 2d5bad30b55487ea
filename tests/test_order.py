"""The arithmetic of an epoch, with no files."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardflow.order.epoch import Epoch, Order, Supply, apportion
from shardflow.order.interleave import Interleave
from shardflow.order.permutation import permute
from shardflow.order.runs import lane_count, shuffle_in_runs

keys = st.integers(0, 2**64 - 1)
bucket_sizes = st.lists(st.integers(0, 700), min_size=3, max_size=3).filter(any).map(tuple)


def global_batches(order, epoch, world_size, first=0):
    """Per step, (source, bucket, item) of rank 0's items, then rank 1's, padding aside."""
    plan = Epoch(order, epoch)
    batches = [[] for _ in range(first, plan.steps)]
    for rank in range(world_size):
        picks = plan.picks(np.arange(first, plan.steps), rank, world_size)
        assert (picks.step_sizes > 0).all()
        steps = np.repeat(np.arange(len(batches)), picks.step_sizes)
        for step, *item in np.stack([steps, picks.source, picks.bucket, picks.item], 1)[
            ~picks.padding
        ].tolist():
            batches[step].append(tuple(item))
    return batches


@given(st.integers(1, 20_000), keys, st.integers(1, 24), st.integers(1, 300))
def test_a_shuffle_is_a_permutation(size, key, run_length, batch):
    shuffled = shuffle_in_runs(np.arange(size), size, key, run_length, lane_count(batch))
    assert np.array_equal(np.sort(shuffled), np.arange(size))


def test_the_order_is_pinned_since_saved_states_depend_on_it():
    order = Order((Supply((10, 0), 10), Supply((10**9, 7), 30, 24)), 4, seed=7, shuffle=True)
    assert permute(np.arange(8), 8, 1).tolist() == [0, 5, 4, 1, 2, 6, 7, 3]
    assert global_batches(order, 3, 1)[5] == [
        (0, 0, 9),
        (1, 0, 305827223),
        (1, 0, 193570490),
        (1, 0, 133257294),
    ]


@pytest.mark.parametrize("size", [64, 5000, 70_000])
def test_every_item_is_equally_likely_anywhere_and_neighbours_are_unrelated(size):
    places = np.array([permute(np.arange(2), size, key) for key in range(1600)]) * 4 // size
    counts = np.bincount(places[:, 0] * 4 + places[:, 1], minlength=16)
    assert ((counts - 100) ** 2 / 100).sum() < 40  # chi-squared, 15 degrees of freedom


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9), keys)
def test_interleaving_keeps_each_sequence_in_order_and_in_proportion(lengths, key):
    merge, total = Interleave(lengths, key), sum(lengths)
    sequences, indices = merge.locate(np.arange(total))
    for number, length in enumerate(lengths):
        assert indices[sequences == number].tolist() == list(range(length))
    for prefix in {total // 3, total // 2, total} - {0}:
        assert merge.taken(prefix) == np.bincount(sequences[:prefix], minlength=len(lengths)).tolist()
        assert np.abs(np.array(merge.taken(prefix)) - np.array(lengths) * prefix / total).max() < 3


def test_interleaving_is_exact_beyond_64_bit_products():
    sequences, indices = Interleave([3 * 10**12, 10**12], 0).locate(4 * 10**12 - 4 + np.arange(4))
    assert indices[sequences == 0].tolist() == [3 * 10**12 - 3, 3 * 10**12 - 2, 3 * 10**12 - 1]


@given(bucket_sizes, st.sampled_from([6, 12, 60]), st.booleans(), st.sampled_from([1, 24]), st.data())
def test_every_item_comes_once_in_the_same_batches_on_any_ranks_from_any_stop(
    sizes, batch, shuffle, run, data
):
    order = Order((Supply(sizes, sum(sizes), run),), batch, data.draw(keys), shuffle)
    batches = global_batches(order, 2, 1)
    everything = [(0, bucket, item) for bucket, size in enumerate(sizes) for item in range(size)]
    assert sorted(item for step in batches for item in step) == everything
    assert all(len({bucket for _, bucket, _ in step}) == 1 for step in batches)
    assert len(batches) == sum(-(-size // batch) for size in sizes)
    stop = data.draw(st.integers(0, len(batches)))
    assert global_batches(order, 2, data.draw(st.sampled_from([2, 3, 6])), stop) == batches[stop:]


def test_1024_ranks_agree_with_one_and_split_the_last_step_evenly():
    order = Order((Supply((4 * 4096 + 1500, 700), 4 * 4096 + 2200, 24),), 4096, shuffle=True)
    assert global_batches(order, 0, 1024) == global_batches(order, 0, 1)
    plan = Epoch(order, 0)
    sizes = np.array(
        [plan.picks(np.arange(plan.steps), rank, 1024).step_sizes for rank in range(0, 1024, 31)]
    )
    assert np.ptp(sizes, axis=0).max() == 1


@given(st.lists(st.tuples(bucket_sizes, st.integers(1, 400)), min_size=2, max_size=3), keys)
def test_a_mixed_source_is_used_up_before_it_repeats(supplies, seed):
    order = Order(tuple(Supply(*supply) for supply in supplies), 12, seed, shuffle=True)
    seen = Counter()
    for epoch in range(4):
        batches = global_batches(order, epoch, 3)
        assert batches == global_batches(order, epoch, 1)
        seen.update(item for step in batches for item in step)
        for source, (sizes, per_epoch) in enumerate(supplies):
            counts = [seen[source, bucket, item] for bucket, size in enumerate(sizes) for item in range(size)]
            assert sum(counts) == per_epoch * (epoch + 1)
            assert max(counts) - min(counts) <= 1


@given(st.integers(0, 10**12), st.lists(st.floats(0.001, 1000), min_size=1, max_size=6))
def test_apportioning_loses_nothing(total, weights):
    counts = apportion(total, weights)
    assert sum(counts) == total
    assert np.abs(np.array(counts) - total * np.array(weights) / sum(weights)).max() <= 1.001


@pytest.mark.parametrize("per_class", [20, 200, 10_000])
def test_a_batch_of_64_from_100_sorted_classes_has_at_least_43(per_class):
    plan = Epoch(Order((Supply((100 * per_class,), 100 * per_class, 24),), 64, shuffle=True), 0)
    classes = plan.picks(np.arange(min(plan.steps - 1, 400)), 0, 1).item.reshape(-1, 64) // per_class
    assert np.mean([len(set(batch)) for batch in classes.tolist()]) >= 43


def test_each_rank_reads_whole_runs():
    plan = Epoch(Order((Supply((100_000,), 100_000, 24),), 32, shuffle=True), 0)
    items = np.sort(plan.picks(np.arange(1000), 3, 8).item)
    assert len(items) / (np.diff(items) > 1).sum() > 16
