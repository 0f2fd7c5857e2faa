from collections import Counter
from random import Random

import numpy as np
import pytest

from headrace.pipelines.plan import Plan


def shares(samples, batch_size, world_size, train, drop_last=False):
    """Each rank's batches of indices."""
    plans = [
        Plan(samples, samples, train, 1, batch_size, rank, world_size, drop_last)
        for rank in range(world_size)
    ]
    return [[p.indices(3, p.positions(b)).tolist() for b in range(len(p))] for p in plans]


def in_global_order(ranks):
    steps = range(max(map(len, ranks)))
    return [i for step in steps for rank in ranks if step < len(rank) for i in rank[step]]


@pytest.mark.parametrize("seed", range(3))
def test_ranks_share_one_order(seed):
    rng = Random(seed)
    for _ in range(100):
        samples, batch_size, world_size = rng.randint(1, 300), rng.randint(1, 20), rng.randint(1, 9)
        evaluation = shares(samples, batch_size, world_size, train=False)
        assert in_global_order(evaluation) == list(range(samples))
        training = shares(samples, batch_size, world_size, train=True)
        (alone,) = shares(samples, samples, 1, train=True)[0]
        assert sorted(alone) == list(range(samples))
        assert in_global_order(training)[:samples] == alone
        assert len(in_global_order(training)) < samples + world_size
        assert len(set(map(len, training))) == 1
        assert all(0 < len(batch) <= batch_size for rank in training + evaluation for batch in rank)
        dropped = in_global_order(shares(samples, batch_size, world_size, True, drop_last=True))
        assert dropped == alone[: samples - samples % (batch_size * world_size)]


def test_every_order_of_a_small_set_is_equally_likely():
    plan = Plan(4, 4, True, 0, 4)
    counts = Counter(tuple(plan.indices(epoch, range(4))) for epoch in range(12000))
    chi_squared = sum((count - 500) ** 2 / 500 for count in counts.values())
    assert len(counts) == 24 and chi_squared < 50  # The 99.9th percentile, for 23 degrees.


def test_the_shuffle_is_global_and_changes_with_epoch_and_seed():
    orders = [
        Plan(10**6, 10**6, True, seed, 1).indices(epoch, range(5000))
        for seed, epoch in [(0, 0), (0, 1), (1, 0), (-1, 0)]
    ]
    assert np.histogram(orders[0], 10, (0, 10**6))[0].min() > 400
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1), np.arange(5000)])
    assert np.abs(correlations - np.eye(6)).max() < 0.06


def test_a_fraction_is_one_fixed_subset():
    plan = Plan(1000, 100, True, 5, 10)
    first, second = (plan.indices(epoch, range(100)).tolist() for epoch in (0, 1))
    assert first != second and set(first) == set(second) == set(plan.subset().tolist())
    assert len(set(first)) == 100 and max(first) > 900


def test_draws_differ_by_seed_epoch_position_and_stream():
    draws = {
        Plan(9, 9, True, seed, 1).create_streams(epoch, range(position, 9), stream).random()[0]
        for seed in range(4)
        for epoch in range(4)
        for position in range(4)
        for stream in range(2)
    }
    assert len(draws) == 128


def test_a_numpy_seed_draws_as_a_plain_one():
    plain, scalar = (Plan(9, 9, True, seed, 1) for seed in (3, np.int64(3)))
    assert scalar.create_streams(1, range(1)).random() == plain.create_streams(1, range(1)).random()
