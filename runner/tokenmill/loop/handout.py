"""Who gets how many rows, and when. It knows nothing of MPI or of real time, so that it can be simulated."""

import math
from dataclasses import dataclass

import numpy as np

from tokenmill.data.plan import Plan

MAX_CHUNK_SEQUENCES = 8192
MAX_CHUNK_BYTES = 8 << 20
_CHUNKS_PER_SHARE = 8  # a replica has up to two chunks waiting, which one at a quarter of the speed can still finish
_FINEST_CHUNKS_PER_SHARE = 64
_APPETITE_SECONDS = 2.0


@dataclass(frozen=True)
class Cut:
    """The next chunk, as a span of the plan."""

    span: slice
    reserve: int
    """The sequences in a full chunk at this stage of the job, which a window's last one may fall short of."""


class Handout:
    """The coordinator's side: cuts planned windows into chunks that shrink towards the end of the job."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._rows_seen, self._cost_seen = 0, 0.0
        self._held: dict[int, float] = {}
        self._total_held = 0.0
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

    def note_held(self, replica: int, cost: float) -> None:
        """The cost of a replica's unfinished rows."""
        self._total_held += cost - self._held.get(replica, 0)
        self._held[replica] = cost

    def cut(self, replica: int, wanted_sequences: int, num_replicas: int) -> Cut | None:
        """None for a replica that has its share of the unfinished work: the first to load must not take a short job."""
        unread = (self._num_rows - self._rows_seen) * self._cost_seen / self._rows_seen
        unhanded = self._totals[0, -1] - self._totals[0, self._position] + unread
        share = (unhanded + max(0, self._total_held)) / num_replicas
        held = self._held.get(replica, 0)
        if held > share:
            return None
        cost = max(unhanded / num_replicas / _CHUNKS_PER_SHARE, share / _FINEST_CHUNKS_PER_SHARE)
        sequences = min(wanted_sequences, MAX_CHUNK_SEQUENCES)
        limits = (cost if num_replicas > 1 else math.inf, sequences, MAX_CHUNK_BYTES)

        start, stop = self._position, self._reach(*limits)
        group_end = int(self._group_ends[self._group_ends.searchsorted(stop)])
        if stop < group_end <= self._reach(max(2 * limits[0], share / _CHUNKS_PER_SHARE), 2 * limits[1], 2 * limits[2]):
            stop = group_end  # so that a shared prefix is computed on one replica only
        amounts = (self._totals[:, stop] - self._totals[:, start]).tolist()
        fullness = max(amount / limit for amount, limit in zip(amounts, limits, strict=True))
        self._position = stop
        self.note_held(replica, held + amounts[0])
        return Cut(slice(start, stop), reserve=math.ceil(amounts[1] / fullness))

    def _reach(self, *limits: float) -> int:
        """The end of the longest span within these limits, but of one row at the least."""
        start = self._position
        stops = (
            totals.searchsorted(totals[start] + limit, "right") - 1
            for totals, limit in zip(self._totals, limits, strict=True)
        )
        return max(start + 1, int(min(stops)))


class Appetite:
    """The replica's side: keeps between one and two chunks waiting, so that its executor never runs dry."""

    def __init__(self) -> None:
        self.reserve = 1
        """As the last chunk said."""
        self._recently_finished, self._noted_at = 0.0, 0.0

    def note_finished(self, num_sequences: float, now: float) -> None:
        self._recently_finished *= math.exp((self._noted_at - now) / _APPETITE_SECONDS)
        self._recently_finished += num_sequences
        self._noted_at = now

    def wanted_sequences(self, waiting_sequences: float, max_batch_size: int) -> int:
        """A batch, or the last few seconds' work if that is more."""
        return 0 if waiting_sequences >= self.reserve else max(max_batch_size, int(self._recently_finished))
