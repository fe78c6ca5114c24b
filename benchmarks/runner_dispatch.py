"""Simulates the real planner and dispatcher on a virtual clock: long-tailed lengths, one replica three times slower.

    PYTHONPATH=tests python benchmarks/runner_dispatch.py

The ideal is the larger of total work over total speed and the longest request on the slow replica. Lengths are known
when each row's `max_tokens` is its length, and unknown when all rows have the same `max_tokens`.
"""

import itertools

from support.fleet import Fleet, long_tailed_lengths

FLEETS = ((16, 64), (1024, 8))  # replicas, and sequences at once on each
ROWS_PER_SLOT = (10, 20, 40, 100, 400)
WINDOW_ROWS = 400_000  # what the default input.window_mb holds of 128-token prompts


def main():
    print("replicas  rows       windows  lengths  ideal s  over the ideal")
    for (num_replicas, slots), known, rows_per_slot in itertools.product(FLEETS, (True, False), ROWS_PER_SLOT):
        num_rows = num_replicas * slots * rows_per_slot
        fleet = Fleet(
            long_tailed_lengths(num_rows), num_replicas, slots, lengths_are_known=known, window_rows=WINDOW_ROWS
        )
        excess = fleet.run() / fleet.ideal_seconds - 1
        print(
            f"{num_replicas:<9} {num_rows:<10,} {-(-num_rows // WINDOW_ROWS):<8} {'known' if known else 'unknown':8} "
            f"{fleet.ideal_seconds:<8.0f} {excess:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
