"""The dispatcher, on a virtual clock and on random plans."""

import numpy as np
import pytest

from support.fleet import Fleet, long_tailed_lengths
from tokenmill.rows.plan import Plan
from tokenmill.runtime.dispatch import MAX_CHUNK_BYTES, MAX_CHUNK_SEQUENCES, Dispatcher, Load


@pytest.mark.parametrize(
    ("num_replicas", "slots", "num_rows", "lengths_are_known"),
    [
        (16, 64, 10_000, True),  # the longest request sets the ideal
        (16, 64, 40_000, True),  # both terms of the ideal are about equal, which is the hardest
        (16, 64, 100_000, True),
        (16, 16, 250_000, False),
        (1024, 16, 50_000, True),
        pytest.param(1024, 4, 200_000, True, marks=pytest.mark.slow),
    ],
)
def test_a_fleet_with_a_slow_replica_ends_within_5_percent_of_ideal(num_replicas, slots, num_rows, lengths_are_known):
    fleet = Fleet(long_tailed_lengths(num_rows), num_replicas, slots, lengths_are_known=lengths_are_known)
    assert fleet.run() <= 1.05 * fleet.ideal_seconds
    assert (fleet.times_run == 1).all()


def uniform_plan(num_rows, *, group=1, samples=1, nbytes=100):
    ones = np.ones(num_rows, np.int64)
    return Plan(np.arange(num_rows), ones * 1.0, ones * samples, ones * nbytes, np.arange(num_rows) % group > 0)


def handout_of(plan):
    dispatcher = Dispatcher(len(plan.order))
    dispatcher.open_window(plan)
    return dispatcher


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_each_window_in_order_and_are_bounded(seed):
    rng = np.random.default_rng(seed)
    sizes, num_replicas = rng.integers(1, 3000, 3), int(rng.integers(1, 9))
    dispatcher = Dispatcher(int(sizes.sum()))
    for size in sizes:
        samples, nbytes = (
            rng.integers(1, 2 ** rng.integers(1, 14), size),
            rng.integers(1, 2 ** rng.integers(1, 25), size),
        )
        dispatcher.open_window(Plan(np.arange(size), 1 + rng.pareto(1, size), samples, nbytes, rng.random(size) < 0.8))
        position = 0
        while dispatcher.has_rows:
            replica = int(rng.integers(num_replicas))
            dispatcher.note_load(replica, Load(held=0, pace=rng.choice([0, 1, 50])))
            cut = dispatcher.cut(replica, int(rng.integers(1, 20_000)), num_replicas)
            assert position == cut.span.start < cut.span.stop and cut.reserve >= 1
            if cut.span.stop - position > 1:
                assert samples[cut.span].sum() <= 2 * MAX_CHUNK_SEQUENCES
                assert nbytes[cut.span].sum() <= 2 * MAX_CHUNK_BYTES
            position = cut.span.stop
        assert position == size


def test_the_first_replica_to_load_cannot_take_the_whole_job():
    dispatcher, taken = handout_of(uniform_plan(8000)), 0
    while cut := dispatcher.cut(0, 8192, num_replicas=8):
        taken = cut.span.stop
    assert 1000 <= taken <= 1125


def test_rows_that_share_a_prefix_stay_in_one_chunk():
    dispatcher = handout_of(uniform_plan(16_000, group=16))
    stops = [dispatcher.cut(replica, 100, num_replicas=4).span.stop for replica in range(4)]
    assert stops == [112, 224, 336, 448]


def test_the_short_last_chunk_of_a_window_does_not_lower_the_reserve():
    dispatcher = Dispatcher(1_000_000)
    dispatcher.open_window(uniform_plan(1001))
    cuts = [dispatcher.cut(0, 1000, num_replicas=1) for _ in range(2)]
    assert [(cut.span, cut.reserve) for cut in cuts] == [(slice(0, 1000), 1000), (slice(1000, 1001), 1000)]
