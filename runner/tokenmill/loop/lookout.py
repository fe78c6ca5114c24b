"""What the coordinator does whenever it waits: reads its mail, shows progress, and watches for trouble."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tokenmill.engine.inbox import Inbox
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.loop.crew import Crew, Member
from tokenmill.loop.display import Display
from tokenmill.loop.messages import Interrupted, News
from tokenmill.loop.meter import Meter
from tokenmill.loop.overseer import Overseer
from tokenmill.store.attempt import Attempt

log = logging.getLogger(__name__)

Result = TypeVar("Result")

FAREWELL_SECONDS = 10.0
SILENCE_MARGIN_SECONDS = 3.0
"""On top of `engine.stall_seconds`, for each level of watchers: the nearest should be the first to act."""
_TICK_SECONDS = 0.2


class Lookout:
    def __init__(self, crew: Crew, overseer: Overseer, display: Display, stall_seconds: float) -> None:
        self.inbox: Inbox[tuple[int, News]] = Inbox()
        self._crew, self._overseer, self._display, self._stall_seconds = crew, overseer, display, stall_seconds
        self._attempt: Attempt | None = None
        self._meter: Meter | None = None
        self._interruption: TokenmillError | None = None
        self._ticked_at = -math.inf

    def watch(self, attempt: Attempt) -> None:
        self._attempt, self._meter = attempt, Meter(attempt, self._crew)
        self._overseer.beat(self._meter.committed_rows())

    def attend(self) -> None:
        """Wait a moment for mail. Raises if the attempt is not to go on."""
        self._read_mail()
        if self._interruption:
            raise self._interruption

    def beside(self, work: Callable[[], Result]) -> Future[Result]:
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
        deadline = self._crew.clock.now() + limit_seconds
        while not future.done():
            self.attend()
            if self._crew.clock.now() > deadline:
                raise JobFailed(f"reading the input made no progress for {limit_seconds:g} s (engine.load_seconds)")
        return future.result()

    def see_through(self, work: Callable[[], Result]) -> Result:
        """For work that a request to stop must not cut short."""
        future = self.beside(work)
        while not future.done():
            self._read_mail()
        return future.result()

    def give_up(self, member: Member, why: str) -> None:
        assert self._attempt
        self._attempt.fence(member.rank)
        self._crew.give_up(member, why)

    def stop_ranks(self) -> None:
        """Returns once each has committed what it has, or has had its time to."""
        crew = self._crew
        crew.announce_stop()
        deadline = crew.clock.now() + FAREWELL_SECONDS
        while awaited := [each for each in crew.members if not each.has_said_farewell and each.fate != "lost"]:
            if crew.clock.now() > deadline:
                for member in awaited:
                    log.warning("%s did not stop within %g s, and is left behind", member, FAREWELL_SECONDS)
                break
            self._read_mail()
        self._meter = None
        self._display.erase_bar()

    def _read_mail(self) -> None:
        for rank, news in self.inbox.take_all(_TICK_SECONDS):
            if isinstance(news, Interrupted):
                self._interrupt(StoppedEarly("stopped early"))
            self._crew.hear(rank, news)
        if self._crew.clock.now() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = self._crew.clock.now()
            try:
                self._tick()
            except TokenmillError as error:
                self._interrupt(error)

    def _tick(self) -> None:
        self._overseer.beat(self._meter.committed_rows() if self._meter else None)
        if self._overseer.wants_stop() or (self._attempt and self._attempt.out.stop_flag.exists()):
            self._interrupt(StoppedEarly("stopped early"))
        for member in self._crew.silent_for(self._stall_seconds + SILENCE_MARGIN_SECONDS):
            self.give_up(member, f"is frozen, silent for over {self._stall_seconds:g} s (engine.stall_seconds)")
        if self._meter and self._crew.working:
            self._display.show(self._meter.measure(), self._meter.total_rows)

    def _interrupt(self, reason: TokenmillError) -> None:
        self._interruption = self._interruption or reason
