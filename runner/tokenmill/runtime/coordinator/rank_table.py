"""The coordinator's knowledge of the ranks: what each is doing, and which are lost."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.engine_process.clock import WatchClock
from tokenmill.errors import StoppedEarly, TokenmillError
from tokenmill.runtime.dispatch import Load
from tokenmill.runtime.messages import (
    Assignment,
    Chunk,
    NoMoreRows,
    Notice,
    Ping,
    Pong,
    Report,
    Stop,
    Stopped,
    ToCoordinator,
)
from tokenmill.store.progress import ReplicaStatus

log = logging.getLogger(__name__)


class RanksLost(StoppedEarly):
    """No replica is left, though not all have failed: a fresh start might do better."""


@dataclass
class RankState:
    rank: int
    node: str
    replica: int | None = None
    report: Report | None = None
    heard_at: float = 0
    num_chunks: int = 0
    exit_reason: str | None = None
    """Why it no longer takes part: stopped, retired or lost."""
    has_stopped: bool = False

    @property
    def is_settled(self) -> bool:
        return not self.num_chunks or bool(self.report and self.report.is_settled and self.is_up_to_date)

    @property
    def is_up_to_date(self) -> bool:
        return bool(self.report and self.report.num_chunks == self.num_chunks)

    @property
    def has_engine(self) -> bool:
        return self.report is not None and self.report.state in ("running", "idle")

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.node}" + ("" if self.replica is None else f" (replica {self.replica})")


class RankTable:
    def __init__(self, nodes: Sequence[str], send: Callable[[int, object], None]) -> None:
        self.ranks = [RankState(rank, node) for rank, node in enumerate(nodes)]
        self.working: dict[int, RankState] = {}
        """The ranks that run a replica and still take part."""
        self.asking: dict[int, int] = {}
        """How many sequences each of them wants, in the order in which they asked."""
        self.new_loads: dict[int, Load] = {}
        """The loads that the dispatcher has yet to be given."""
        self.clock = WatchClock()
        self._send = send
        self._last_failure: TokenmillError | None = None
        self._is_stopping = False

    @property
    def is_any_loading(self) -> bool:
        return not all(state.has_engine for state in self.working.values())

    def require_a_replica(self) -> None:
        if self.working:
            return
        if self._last_failure and all(state.exit_reason in (None, "retired") for state in self.ranks):
            raise self._last_failure
        raise RanksLost("no replica is left")

    def assign(self, rank: int, assignment: Assignment) -> None:
        state = self.working[rank] = self.ranks[rank]
        state.replica, state.heard_at = assignment.place.replica, self.clock.now()
        self._send(rank, assignment)

    def give(self, rank: int, chunk: Chunk) -> None:
        self.ranks[rank].num_chunks += 1
        self._send(rank, chunk)

    def announce_no_more_rows(self) -> None:
        for rank in self.working:
            self._send(rank, NoMoreRows())

    def announce_stop(self) -> None:
        self._is_stopping = True
        for state in self.ranks:
            self._send(state.rank, Stop())

    def note_message(self, rank: int, message: ToCoordinator) -> None:
        state = self.ranks[rank]
        if isinstance(message, Ping):
            self._send(rank, Pong())
        # Pings come from a rank's MPI thread, so they count as a sign of life only until its replica's first report.
        if not isinstance(message, Ping) or state.report is None:
            state.heard_at = self.clock.now()
        if isinstance(message, Stopped):
            state.has_stopped = True
        if rank not in self.working:
            return
        if isinstance(message, Report):
            self._note_report(state, message)
        elif isinstance(message, Notice):
            log.warning("replica %s on %s: %s", state.replica, state.node, message.text)
        elif isinstance(message, Stopped):
            self._remove(state, "retired" if message.failure else "stopped")
            self._last_failure = message.failure or self._last_failure
            if message.failure and (self.working or self._is_stopping):  # else its failure is about to be the job's
                log.warning("replica %s on %s is retired: %s", state.replica, state.node, message.failure)

    def silent_for(self, seconds: float) -> list[RankState]:
        long_ago = self.clock.now() - seconds
        return [state for state in self.working.values() if state.heard_at < long_ago]

    def give_up(self, state: RankState, why: str) -> None:
        """Count the rank as lost. The caller has fenced it."""
        log.warning("%s %s: its unfinished rows go to the others", state, why)
        self._remove(state, "lost")
        self._send(state.rank, Stop())

    def statuses(self) -> list[ReplicaStatus]:
        return [
            ReplicaStatus(
                replica=state.replica,
                node=state.node,
                state=state.exit_reason or report.state,
                rows=report.committed_rows if state.exit_reason else report.finished_rows,
            )
            for state in self.ranks
            if state.replica is not None and (report := state.report or Report())
        ]

    def reports(self) -> list[Report]:
        return [state.report for state in self.ranks if state.report]

    def _note_report(self, state: RankState, report: Report) -> None:
        state.report = report
        if state.is_up_to_date:
            self.new_loads[state.rank] = report.load
            if report.wanted_sequences:
                self.asking[state.rank] = report.wanted_sequences
            else:
                self.asking.pop(state.rank, None)

    def _remove(self, state: RankState, exit_reason: str) -> None:
        state.exit_reason = exit_reason
        del self.working[state.rank]
        self.asking.pop(state.rank, None)
        self.new_loads[state.rank] = Load()
