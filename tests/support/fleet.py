"""A fleet of replicas on a virtual clock, fed by the real planner, `Dispatcher` and `Demand`."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pyarrow as pa

from tokenmill.inputs.layout import lay_out
from tokenmill.job.load import load_job
from tokenmill.rows.plan import plan
from tokenmill.runtime.dispatch import Demand, Dispatcher
from tokenmill.runtime.replica.replica import ASK_AGAIN_SECONDS

TOKENS_PER_SECOND = 50
"""Of one sequence on a normal replica."""
SLOWDOWN = 3
LONGEST = 4096
_TRAVEL_SECONDS = 0.005
_CUT_SECONDS = 0.0005


def long_tailed_lengths(num_rows, seed=0):
    """Log-normal around a median of 200 tokens, with one in 800 at the limit."""
    return np.random.default_rng(seed).lognormal(np.log(200), 1, num_rows).clip(1, LONGEST).astype(np.int64)


@dataclass
class _Replica:
    number: int
    speed: float
    free_slots: int
    demand: Demand = field(default_factory=Demand)
    waiting: deque = field(default_factory=deque)
    held_cost: float = 0
    is_asking: bool = False


class Fleet:
    """Replica 0 is the slow one. Each runs `slots` sequences at once, and messages and cutting take time."""

    def __init__(self, lengths, num_replicas, slots, *, lengths_are_known, window_rows=400_000):
        self._lengths, self._slots = lengths, slots
        speeds = [TOKENS_PER_SECOND / SLOWDOWN] + [TOKENS_PER_SECOND] * (num_replicas - 1)
        self._replicas = [_Replica(number, speed, slots) for number, speed in enumerate(speeds)]
        self.ideal_seconds = max(lengths.sum() / (slots * sum(speeds)), lengths.max() / speeds[0])
        self.times_run = np.zeros(len(lengths), np.int64)
        self.num_chunks = 0
        self._dispatcher = Dispatcher(len(lengths))
        self._windows = _planned_windows(lengths if lengths_are_known else np.full_like(lengths, LONGEST), window_rows)
        self._events, self._ties = [], count()
        self._now = self._coordinator_free_at = self._last_finish = 0.0

    def run(self):
        """The time at which the last row finishes."""
        for replica in self._replicas:
            replica.demand.note_started(0)
            self._ask_if_short(replica)
        while self._events:
            self._now, _, action, *arguments = heapq.heappop(self._events)
            action(*arguments)
        return self._last_finish

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self._now + seconds, next(self._ties), action, *arguments))

    def _ask_if_short(self, replica):
        if not replica.is_asking and (wanted := replica.demand.wanted_sequences(len(replica.waiting), self._slots, 1)):
            replica.is_asking = True
            self._after(_TRAVEL_SECONDS, self._answer, replica, wanted, replica.demand.load(replica.held_cost))

    def _answer(self, replica, wanted, load):
        dispatcher = self._dispatcher
        if not dispatcher.has_rows:
            if (window := next(self._windows, None)) is None:
                return
            self._first_row, self._plan = window
            dispatcher.open_window(self._plan)
        dispatcher.note_load(replica.number, load)
        if cut := dispatcher.cut(replica.number, wanted, len(self._replicas)):
            self._coordinator_free_at = max(self._now, self._coordinator_free_at) + _CUT_SECONDS
            rows, costs = self._first_row + self._plan.order[cut.span], self._plan.cost[cut.span]
            self.times_run[rows] += 1
            self.num_chunks += 1
            chunk = list(zip(self._lengths[rows].tolist(), costs.tolist(), strict=True))
            self._after(
                self._coordinator_free_at - self._now + _TRAVEL_SECONDS, self._receive, replica, chunk, cut.reserve
            )
        else:
            self._after(ASK_AGAIN_SECONDS, self._receive, replica, [], replica.demand.reserve)

    def _receive(self, replica, chunk, reserve):
        replica.is_asking, replica.demand.reserve = False, reserve
        replica.waiting += chunk
        replica.held_cost += sum(cost for _, cost in chunk)
        self._start_rows(replica)

    def _finish(self, replica, cost):
        self._last_finish = self._now
        replica.free_slots += 1
        replica.held_cost -= cost
        replica.demand.note_finished(1, cost, self._now)
        self._start_rows(replica)

    def _start_rows(self, replica):
        while replica.free_slots and replica.waiting:
            length, cost = replica.waiting.popleft()
            replica.free_slots -= 1
            self._after(length / replica.speed, self._finish, replica, cost)
        self._ask_if_short(replica)


def _planned_windows(budgets, window_rows):
    settings = {"input": {"path": "-"}, "output": {"path": "-"}, "engine": {"model": "-"}}
    job = load_job(settings | {"sampling": {"max_tokens": {"column": "budget"}}})
    for start in range(0, len(budgets), window_rows):
        budget = budgets[start : start + window_rows]
        ids = np.random.default_rng(start).integers(50_000, size=4 * len(budget), dtype=np.int32)
        prompts = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 4, dtype=np.int32), ids)
        window = pa.table({"input_ids": prompts, "budget": budget})
        yield start, plan(window, lay_out(window.schema, set(), job), job)
