"""Poison rows are found, and only they."""

import math
import random

import pytest

from tokenmill.runtime.replica.crash_bisector import CrashBisector


def run(num_rows, poison, rng, accidents=()):
    """An engine finishes some of the good rows, then dies on a poison one or by accident."""
    bisector, finished, found, crashes = CrashBisector(), [], [], 0
    bisector.add(range(num_rows))
    for turn in range(100_000):
        rows = bisector.next_rows()
        if not rows:
            return finished, found, crashes
        dies = turn in accidents or not poison.isdisjoint(rows)
        done = [row for row in rows if row not in poison and not (dies and rng.random() < 0.9)]
        bisector.note_finished(done)
        finished += done
        if dies:
            crashes += 1
            found += [row for row in [bisector.note_crash()] if row is not None]


@pytest.mark.parametrize("seed", range(50))
def test_exactly_the_poison_rows_are_found(seed):
    rng = random.Random(seed)
    num_rows = rng.randint(1, 500)
    poison = set(rng.sample(range(num_rows), min(num_rows, rng.randint(0, 4))))
    finished, found, _ = run(num_rows, poison, rng, accidents={rng.randrange(10)})
    assert sorted(found) == sorted(poison)
    assert sorted(finished + found) == list(range(num_rows))


def test_the_restarts_grow_with_the_logarithm_of_the_rows_in_flight():
    _, found, crashes = run(16_384, {9999}, random.Random(0))
    assert found == [9999] and crashes <= 3 + math.log(16_384, 4)


def test_after_one_crash_all_rows_run_again_together_and_in_order():
    bisector = CrashBisector()
    bisector.add([5, 3, 9])
    bisector.next_rows()
    bisector.add([1])
    assert bisector.note_crash() is None
    assert bisector.next_rows() == [5, 3, 9, 1]
