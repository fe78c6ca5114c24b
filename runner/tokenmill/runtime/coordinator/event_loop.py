"""What the coordinator does whenever it waits: reads its mail, shows progress, and watches for trouble."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tokenmill.engine_process.inbox import Inbox
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.runtime.coordinator.meter import Meter
from tokenmill.runtime.coordinator.rank_table import RankState, RankTable
from tokenmill.runtime.display import Display
from tokenmill.runtime.messages import Interrupted, ToCoordinator
from tokenmill.runtime.overseer import Overseer
from tokenmill.store.attempt import Attempt

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STOP_SECONDS = 10.0
SILENCE_MARGIN_SECONDS = 3.0
"""On top of `engine.stall_seconds`, for each level of watchers: the nearest should be the first to act."""
_TICK_SECONDS = 0.2


class EventLoop:
    def __init__(self, rank_table: RankTable, overseer: Overseer, display: Display, stall_seconds: float) -> None:
        self.inbox: Inbox[tuple[int, ToCoordinator]] = Inbox()
        self._rank_table, self._overseer, self._display, self._stall_seconds = (
            rank_table,
            overseer,
            display,
            stall_seconds,
        )
        self._attempt: Attempt | None = None
        self._meter: Meter | None = None
        self._interruption: TokenmillError | None = None
        self._ticked_at = -math.inf

    def watch(self, attempt: Attempt) -> None:
        self._attempt, self._meter = attempt, Meter(attempt, self._rank_table)
        self._overseer.beat(self._meter.committed_rows())

    def poll(self) -> None:
        """Wait a moment for mail. Raises if the attempt is not to go on."""
        self._read_mail()
        if self._interruption:
            raise self._interruption

    def in_thread(self, work: Callable[[], Result]) -> Future[Result]:
        """On a thread that cannot keep the process alive, as reading may hang."""
        future: Future[Result] = Future()

        def perform() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.inbox.wake()

        threading.Thread(target=perform, daemon=True).start()
        return future

    def wait_for(self, future: Future[Result], limit_seconds: float = math.inf) -> Result:
        deadline = self._rank_table.clock.now() + limit_seconds
        while not future.done():
            self.poll()
            if self._rank_table.clock.now() > deadline:
                raise JobFailed(f"reading the input made no progress for {limit_seconds:g} s (engine.load_seconds)")
        return future.result()

    def run_uninterrupted(self, work: Callable[[], Result]) -> Result:
        """For work that a request to stop must not cut short."""
        future = self.in_thread(work)
        while not future.done():
            self._read_mail()
        return future.result()

    def give_up(self, member: RankState, why: str) -> None:
        assert self._attempt
        self._attempt.fence(member.rank)
        self._rank_table.give_up(member, why)

    def stop_ranks(self) -> None:
        """Returns once each has committed what it has, or has had its time to."""
        rank_table = self._rank_table
        rank_table.announce_stop()
        deadline = rank_table.clock.now() + STOP_SECONDS
        while awaited := [each for each in rank_table.members if not each.has_stopped and each.exit_reason != "lost"]:
            if rank_table.clock.now() > deadline:
                for member in awaited:
                    log.warning("%s did not stop within %g s, and is left behind", member, STOP_SECONDS)
                break
            self._read_mail()
        self._meter = None
        self._display.erase_bar()

    def _read_mail(self) -> None:
        for rank, news in self.inbox.take_all(_TICK_SECONDS):
            if isinstance(news, Interrupted):
                self._interrupt(StoppedEarly("stopped early"))
            self._rank_table.hear(rank, news)
        if self._rank_table.clock.now() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = self._rank_table.clock.now()
            try:
                self._tick()
            except TokenmillError as error:
                self._interrupt(error)

    def _tick(self) -> None:
        self._overseer.beat(self._meter.committed_rows() if self._meter else None)
        if self._overseer.wants_stop() or (self._attempt and self._attempt.out.stop_flag.exists()):
            self._interrupt(StoppedEarly("stopped early"))
        for member in self._rank_table.silent_for(self._stall_seconds + SILENCE_MARGIN_SECONDS):
            self.give_up(member, f"is frozen, silent for over {self._stall_seconds:g} s (engine.stall_seconds)")
        if self._meter and self._rank_table.working:
            self._display.show(self._meter.measure(), self._meter.total_rows)

    def _interrupt(self, reason: TokenmillError) -> None:
        self._interruption = self._interruption or reason
