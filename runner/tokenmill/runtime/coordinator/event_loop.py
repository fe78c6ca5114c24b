"""What the coordinator does whenever it waits: receives messages, shows progress, and watches for trouble."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tokenmill.engine_process.inbox import Inbox
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.runtime import timeouts
from tokenmill.runtime.control import ControlFolder, frozen
from tokenmill.runtime.coordinator.meter import Meter
from tokenmill.runtime.coordinator.rank_table import RankState, RankTable
from tokenmill.runtime.display import Display
from tokenmill.runtime.messages import Interrupted, ToCoordinator
from tokenmill.store.attempt import Attempt

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.2


class EventLoop:
    def __init__(
        self, rank_table: RankTable, control: ControlFolder | None, display: Display, stall_seconds: float
    ) -> None:
        self.inbox: Inbox[tuple[int, ToCoordinator]] = Inbox()
        self._rank_table, self._display, self._stall_seconds = rank_table, display, stall_seconds
        self._control = control
        self._stop_flags = {control.stop_flag} if control else set()
        self._attempt: Attempt | None = None
        self._meter: Meter | None = None
        self._interruption: TokenmillError | None = None
        self._ticked_at = -math.inf

    def watch(self, attempt: Attempt) -> None:
        self._attempt, self._meter = attempt, Meter(attempt, self._rank_table)
        self._stop_flags.add(ControlFolder.of(attempt.out).stop_flag)
        self._beat()

    def poll(self) -> None:
        """Wait a moment for messages. Raises if the attempt is not to go on."""
        self._receive()
        if self._interruption:
            raise self._interruption

    def in_thread(self, work: Callable[[], T]) -> Future[T]:
        """On a thread that cannot keep the process alive, as reading may hang."""
        future: Future[T] = Future()

        def perform() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.inbox.wake()

        threading.Thread(target=perform, daemon=True).start()
        return future

    def wait_for(self, future: Future[T], limit_seconds: float = math.inf) -> T:
        deadline = self._rank_table.clock.now() + limit_seconds
        while not future.done():
            self.poll()
            if self._rank_table.clock.now() > deadline:
                raise JobFailed(f"reading the input made no progress for {limit_seconds:g} s (engine.load_seconds)")
        return future.result()

    def run_uninterrupted(self, work: Callable[[], T]) -> T:
        """For work that a request to stop must not cut short."""
        future = self.in_thread(work)
        while not future.done():
            self._receive()
        return future.result()

    def give_up(self, state: RankState, why: str) -> None:
        assert self._attempt
        self._attempt.fence(state.rank)
        self._rank_table.give_up(state, why)

    def stop_ranks(self) -> None:
        """Returns once each has committed what it has, or has had its time to."""
        rank_table = self._rank_table
        rank_table.announce_stop()
        deadline = rank_table.clock.now() + timeouts.RANK_STOP
        while awaited := [state for state in rank_table.ranks if not state.has_stopped and state.exit_reason != "lost"]:
            if rank_table.clock.now() > deadline:
                for state in awaited:
                    log.warning("%s did not stop within %g s, and is left behind", state, timeouts.RANK_STOP)
                break
            self._receive()
        self._meter = None
        self._display.erase_bar()

    def _receive(self) -> None:
        for rank, message in self.inbox.take_all(_TICK_SECONDS):
            if isinstance(message, Interrupted):
                self._interrupt(StoppedEarly("stopped early"))
            self._rank_table.note_message(rank, message)
        if self._rank_table.clock.now() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = self._rank_table.clock.now()
            try:
                self._tick()
            except TokenmillError as error:
                self._interrupt(error)

    def _tick(self) -> None:
        self._beat()
        if any(flag.exists() for flag in self._stop_flags):
            self._interrupt(StoppedEarly("stopped early"))
        if self._attempt and self._attempt.files.change:
            self._interrupt(self._attempt.files.change)
        for state in self._rank_table.silent_for(self._stall_seconds + timeouts.RANK_MARGIN):
            self.give_up(state, frozen(self._stall_seconds))
        if self._meter and self._rank_table.working:
            self._display.show(self._meter.measure(), self._meter.total_rows)

    def _beat(self) -> None:
        if self._control:
            self._control.beat(self._meter.committed_rows() if self._meter else None)

    def _interrupt(self, reason: TokenmillError) -> None:
        self._interruption = self._interruption or reason
