"""Who gets how many rows, and when. It knows nothing of MPI or of real time, so that it can be simulated."""

import math
from dataclasses import dataclass

import numpy as np

from tokenmill.rows.plan import Plan

MAX_CHUNK_SEQUENCES = 8192
MAX_CHUNK_BYTES = 8 << 20
_CHUNKS_PER_SHARE = 8  # two chunks wait, so a replica at a quarter of the speed still finishes within its share's time
_FINEST_CHUNKS_PER_SHARE = 64
_CHUNKS_PER_BATCH, _DEMAND_SECONDS = 4, 2.0
_PACE_WAVES, _PACE_SECONDS = 2, 10.0


@dataclass(frozen=True)
class Load:
    """A replica's work, in the planner's units of cost."""

    held: float = 0
    """The cost of its unfinished rows."""
    pace: float = 0
    """What it finishes in a second, or 0 while that is not known."""


@dataclass(frozen=True)
class Cut:
    """The next chunk, as a span of the plan."""

    span: slice
    reserve: int
    """The sequences in a full chunk at this stage of the job, which a window's last one may fall short of."""


class Dispatcher:
    """The coordinator's side: cuts planned windows into chunks that shrink towards the end of the job."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._rows_seen, self._cost_seen = 0, 0.0
        self._loads: dict[int, Load] = {}
        self._total_held, self._total_pace, self._num_paces = 0.0, 0.0, 0
        self._position = 0
        self._totals = np.zeros((3, 1))  # cost, sequences and bytes before each row of the window
        self._group_ends = np.zeros(0, np.int64)

    @property
    def has_rows(self) -> bool:
        """Whether any are left in the present window."""
        return bool(self._position < self._totals.shape[1] - 1)

    def open_window(self, plan: Plan) -> None:
        self._position, self._totals = 0, np.zeros((3, len(plan.order) + 1))
        for totals, amounts in zip(self._totals, (plan.cost, plan.num_samples, plan.nbytes), strict=True):
            np.cumsum(amounts, out=totals[1:])
        self._group_ends = np.append(np.flatnonzero(~plan.shares_prefix), len(plan.order))
        self._rows_seen += len(plan.order)
        self._cost_seen += self._totals[0, -1]

    def note_load(self, replica: int, load: Load) -> None:
        before, self._loads[replica] = self._loads.get(replica, Load()), load
        self._total_held += load.held - before.held
        self._total_pace += load.pace - before.pace
        self._num_paces += bool(load.pace) - bool(before.pace)

    def cut(self, replica: int, wanted_sequences: int, num_replicas: int) -> Cut | None:
        """The replica's next chunk, or None if it already holds more than its share.

            speed = its pace / the mean pace
            fraction = min(speed, speed ** 2) / replicas
            share = fraction * (the cost not yet handed out + the cost that all replicas hold)
            the chunk's cost <= max(fraction * the cost not yet handed out / 8, share / 64)

        So the first replica to load cannot take all of a short job, and a slow one leaves the last rows to the others.
        The square is because a slow replica also takes longer over each row, however few it holds.
        """
        load = self._loads.get(replica, Load())
        speed = load.pace * self._num_paces / self._total_pace if load.pace else 1
        fraction = min(speed, speed**2) / num_replicas
        unread = (self._num_rows - self._rows_seen) * self._cost_seen / self._rows_seen
        unassigned = self._totals[0, -1] - self._totals[0, self._position] + unread
        share = fraction * (unassigned + max(0, self._total_held))
        if load.held > share:
            return None
        cost = max(fraction * unassigned / _CHUNKS_PER_SHARE, share / _FINEST_CHUNKS_PER_SHARE)
        sequences = min(wanted_sequences, MAX_CHUNK_SEQUENCES)
        limits = (cost if num_replicas > 1 else math.inf, sequences, MAX_CHUNK_BYTES)

        start, stop = self._position, self._reach(*limits)
        group_end = int(self._group_ends[self._group_ends.searchsorted(stop)])
        if stop < group_end <= self._reach(max(2 * limits[0], share / _CHUNKS_PER_SHARE), 2 * limits[1], 2 * limits[2]):
            stop = group_end  # so that a shared prefix is computed on one replica only
        amounts = (self._totals[:, stop] - self._totals[:, start]).tolist()
        fullness = max(amount / limit for amount, limit in zip(amounts, limits, strict=True))
        self._position = stop
        self.note_load(replica, Load(load.held + amounts[0], load.pace))
        return Cut(slice(start, stop), reserve=math.ceil(amounts[1] / fullness))

    def _reach(self, *limits: float) -> int:
        """The end of the longest span within these limits, but of one row at the least."""
        start = self._position
        stops = (
            totals.searchsorted(totals[start] + limit, "right") - 1
            for totals, limit in zip(self._totals, limits, strict=True)
        )
        return max(start + 1, int(min(stops)))


class Demand:
    """The replica's side: keeps between one and two chunks waiting, so that its executor never runs dry."""

    def __init__(self) -> None:
        self.reserve = 1
        """As the last chunk said."""
        self._recently_finished, self._noted_at = 0.0, 0.0
        self._finished_cost, self._began_at, self._has_pace = 0.0, math.inf, False

    def note_started(self, now: float) -> None:
        self._began_at = min(self._began_at, now)

    def note_finished(self, num_sequences: float, cost: float, now: float) -> None:
        self._finished_cost += cost
        self._recently_finished *= math.exp((self._noted_at - now) / _DEMAND_SECONDS)
        self._recently_finished += num_sequences
        self._noted_at = now

    def load(self, held_cost: float) -> Load:
        """The pace is cost finished / seconds, over the last 10 s or twice the held cost, whichever is longer.

        It is unknown until twice the held cost has finished, as the first rows to finish are the short ones.
        """
        seconds, enough = self._noted_at - self._began_at, _PACE_WAVES * held_cost
        if self._has_pace or (seconds > 0 and self._finished_cost > enough):
            self._has_pace = True
            kept = min(1, max(enough / self._finished_cost, _PACE_SECONDS / seconds))
            self._finished_cost, self._began_at = kept * self._finished_cost, self._noted_at - kept * seconds
            return Load(held_cost, self._finished_cost / (kept * seconds))
        return Load(held_cost)

    def wanted_sequences(self, waiting_sequences: float, max_batch_size: int, sequences_per_row: float) -> int:
        """What it finished in the last two seconds, and at least a quarter of a batch for each sample of a row.

        The samples of a row free their places together, so with four or more a whole batch is kept waiting.
        """
        if waiting_sequences >= self.reserve:
            return 0
        return math.ceil(max(max_batch_size * min(1, sequences_per_row / _CHUNKS_PER_BATCH), self._recently_finished))
