"""Rank 0's coordinator: reads, plans and hands out rows until the parts hold them all."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TypeVar

import pyarrow as pa

from tokenmill.cluster.placement import Seat
from tokenmill.data.arrays import take_rows
from tokenmill.data.dataset import Dataset
from tokenmill.data.plan import Plan, plan
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError, TooManyErrorRows
from tokenmill.job.spec import Job
from tokenmill.loop.crew import Crew, Member
from tokenmill.loop.display import Display
from tokenmill.loop.handout import Handout
from tokenmill.loop.messages import Assignment, Chunk, Interrupted, News
from tokenmill.loop.meter import Meter
from tokenmill.loop.options import RunOptions
from tokenmill.loop.outcome import Outcome
from tokenmill.loop.overseer import Overseer
from tokenmill.loop.post import Inbox
from tokenmill.loop.preflight import Preflight, preflight
from tokenmill.stats.compile import Stats
from tokenmill.stats.finish import finish_attempt
from tokenmill.stats.summary import summarize
from tokenmill.stats.wording import counted, percent
from tokenmill.store.attempt import Attempt, begin_attempt
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.staging import Fenced

log = logging.getLogger(__name__)

Result = TypeVar("Result")

FAREWELL_SECONDS = 10.0
_TICK_SECONDS = 0.2
_SILENCE_MARGIN_SECONDS = 3.0  # a replica notices its engine's stall first, and needs a moment to end it
_MAX_FRUITLESS_ROUNDS = 3


class RanksLost(StoppedEarly):
    """No replica is left, and not all by their own verdict."""


class Coordinator:
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        seats: Sequence[Seat],
        overseer: Overseer,
        display: Display,
        send: Callable[[int, object], None],
    ) -> None:
        self.inbox: Inbox[tuple[int, News]] = Inbox()
        self.crew = Crew([seat.node for seat in seats], send)
        self._job, self._options, self._seats, self._overseer, self._display = job, options, seats, overseer, display
        self._attempt: Attempt | None = None
        self._meter: Meter | None = None
        self._interruption: TokenmillError | None = None
        self._ticked_at = -_TICK_SECONDS

    def run(self) -> Outcome:
        with ExitStack() as stack:
            failure = None
            try:
                ready = self._wait_for(self._beside(lambda: preflight(self._job, self._options, self._seats)))
                attempt = self._attempt = self._wait_for(self._beside(lambda: self._begin(ready, stack)))
                self._complete(attempt, ready)
            except TokenmillError as error:
                failure = error
            self._stop_ranks()
            return self._sum_up(self._attempt, failure) if self._attempt else Outcome.of(failure)

    def _begin(self, ready: Preflight, stack: ExitStack) -> Attempt:
        beginning = begin_attempt(
            self._job,
            ready.fingerprint,
            ready.dataset.num_rows,
            len(self._seats),
            overwrite=self._options.overwrite,
            retry_errors=self._options.retry_errors,
            started_at=self._overseer.started_at,
        )
        attempt = stack.enter_context(beginning)
        if SUBMISSION_VARIABLE not in os.environ:  # a batch script clears the flag itself, and may just have set it
            attempt.out.stop_flag.unlink(missing_ok=True)
        attempt.out.create()
        return attempt

    def _complete(self, attempt: Attempt, ready: Preflight) -> None:
        """The parts are the only record of what is done, so the rows of a lost replica need no bookkeeping."""
        num_rows = ready.dataset.num_rows
        self._meter = Meter(attempt, self.crew)
        self._overseer.beat(len(attempt.committed))
        if len(attempt.committed) == num_rows:
            log.info("all %s are there already", counted(num_rows, "row"))
            return
        self._start_replicas(attempt, ready)
        fruitless_rounds = 0
        while (num_missing := num_rows - len(attempt.committed)) > 0:
            if fruitless_rounds == _MAX_FRUITLESS_ROUNDS:
                raise JobFailed(f"{counted(num_missing, 'row')} keep missing from {attempt.out.data}")
            num_working = len(self.crew.working)
            self._hand_out(self._planned_windows(ready.dataset, attempt), num_missing)
            self._wait_until_settled()
            self._wait_for(self._beside(attempt.scan), interruptible=False)
            is_fruitless = (num_rows - len(attempt.committed), len(self.crew.working)) == (num_missing, num_working)
            fruitless_rounds = fruitless_rounds + 1 if is_fruitless else 0

    def _start_replicas(self, attempt: Attempt, ready: Preflight) -> None:
        if done := len(attempt.committed):
            log.info("resuming: %s of %s are done", f"{done:,}", counted(ready.dataset.num_rows, "row"))
        for note in ready.notes:
            log.info("%s", note)
        shared = (self._job, ready.setup, ready.blueprint, ready.dataset.layout)
        for rank, place in enumerate(ready.places):
            if place:
                self.crew.assign(rank, Assignment(*shared, place, attempt.staging(rank), self._options.warmup))

    def _planned_windows(self, dataset: Dataset, attempt: Attempt) -> Iterator[tuple[pa.Table, Plan]]:
        """Each window is read and planned while the one before it is handed out."""
        windows = dataset.windows(attempt.committed.missing)

        def read_and_plan() -> tuple[pa.Table, Plan] | None:
            window = next(windows, None)
            return None if window is None else (window, plan(window, dataset.layout, self._job))

        upcoming = self._beside(read_and_plan)
        while planned := self._wait_for(upcoming, limit_seconds=self._job.engine.load_seconds):
            upcoming = self._beside(read_and_plan)
            yield planned
            del planned

    def _hand_out(self, planned_windows: Iterator[tuple[pa.Table, Plan]], num_rows: int) -> None:
        crew, handout = self.crew, Handout(num_rows)
        for window, planned in planned_windows:
            handout.open_window(planned)
            while self._options.warmup and any(member.is_loading for member in crew.working.values()):
                self._attend()
            while handout.has_rows:
                while not crew.asking:
                    self._attend()
                while crew.new_loads:
                    handout.note_load(*crew.new_loads.popitem())
                rank = next(iter(crew.asking))
                if cut := handout.cut(rank, crew.asking.pop(rank), len(crew.working)):
                    table, num_sequences = take_rows(window, planned.order[cut.span]), planned.num_samples[cut.span]
                    crew.give(rank, Chunk(table, planned.cost[cut.span], int(num_sequences.sum()), cut.reserve))
            del window, planned  # at most two windows are ever in memory
        crew.announce_spent()

    def _wait_until_settled(self) -> None:
        """An engine that takes far longer to load than the others took to finish is not waited for."""
        crew, limit = self.crew, self._job.engine.stall_seconds
        others_busy_at = crew.clock.now()
        while unsettled := [member for member in crew.working.values() if not member.is_settled]:
            none_has_loaded = all(member.is_loading for member in crew.working.values())
            if none_has_loaded or not all(member.is_loading for member in unsettled):
                others_busy_at = crew.clock.now()
            elif crew.clock.now() - others_busy_at > limit:
                for member in unsettled:
                    self._give_up(member, f"is still loading {limit:g} s after the others finished")
            self._attend(needs_replicas=False)

    def _stop_ranks(self) -> None:
        crew = self.crew
        crew.announce_stop()
        deadline = crew.clock.now() + FAREWELL_SECONDS
        while awaited := [each for each in crew.members if not each.has_said_farewell and each.fate != "lost"]:
            if crew.clock.now() > deadline:
                for member in awaited:
                    log.warning("%s did not stop within %g s, and is left behind", member, FAREWELL_SECONDS)
                return
            self._read_mail()

    def _sum_up(self, attempt: Attempt, failure: TokenmillError | None) -> Outcome:
        failure = failure or next(iter(self.crew.failures), None)
        cause = None if failure is None or isinstance(failure, StoppedEarly) else str(failure)
        self._meter = None
        self._display.erase_bar()
        try:
            stats = self._wait_for(self._beside(lambda: finish_attempt(attempt, cause)), interruptible=False)
        except TokenmillError as error:
            return Outcome.of(failure if cause else error, is_final=not isinstance(error, Fenced))
        if stats["complete"]:
            return Outcome.of(self._judge_errors(stats), stats=stats, summary=summarize(attempt.out, stats))
        failure = failure or JobFailed(f"parts went missing from {attempt.out.data} as the job ended")
        outcome = Outcome.of(failure, stats=stats, is_final=not isinstance(failure, RanksLost))
        if isinstance(failure, StoppedEarly):
            done = f"{stats['rows']:,} of {counted(stats['total_rows'], 'row')}"
            outcome.message += f" with {done} committed. The same command resumes the job"
        return outcome

    def _judge_errors(self, stats: Stats) -> TooManyErrorRows | None:
        share = stats["error_rows"] / stats["rows"]
        if share <= self._job.max_error_rate:
            return None
        return TooManyErrorRows(
            f"{stats['error_rows']:,} of {counted(stats['rows'], 'row')} failed ({percent(share)}), more than "
            f"max_error_rate ({self._job.max_error_rate:g}) allows. After mending the cause, use --retry-errors"
        )

    def _beside(self, work: Callable[[], Result]) -> Future[Result]:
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

    def _wait_for(
        self, future: Future[Result], *, interruptible: bool = True, limit_seconds: float = math.inf
    ) -> Result:
        deadline = self.crew.clock.now() + limit_seconds
        while not future.done():
            if interruptible:
                self._attend(needs_replicas=False)
            else:
                self._read_mail()
            if self.crew.clock.now() > deadline:
                raise JobFailed(f"reading the input made no progress for {limit_seconds:g} s (engine.load_seconds)")
        return future.result()

    def _attend(self, *, needs_replicas: bool = True) -> None:
        """Read the mail, and raise if the attempt is not to go on."""
        if self._interruption:
            raise self._interruption
        if needs_replicas and not self.crew.working:
            if any(member.fate != "retired" for member in self.crew.members if member.replica is not None):
                raise RanksLost("no replica is left: stopped")
            raise self.crew.failures[-1]
        self._read_mail()

    def _read_mail(self) -> None:
        for rank, news in self.inbox.take_all(_TICK_SECONDS):
            if isinstance(news, Interrupted):
                self._interrupt(StoppedEarly("stopped early"))
            self.crew.hear(rank, news)
        if self.crew.clock.now() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = self.crew.clock.now()
            try:
                self._tick()
            except TokenmillError as error:
                self._interrupt(error)

    def _tick(self) -> None:
        self._overseer.beat(self._meter.committed_rows() if self._meter else None)
        if self._overseer.wants_stop() or (self._attempt and self._attempt.out.stop_flag.exists()):
            self._interrupt(StoppedEarly("stopped early"))
        limit = self._job.engine.stall_seconds
        for member in self.crew.silent_for(limit + _SILENCE_MARGIN_SECONDS):
            self._give_up(member, f"is frozen, silent for over {limit:g} s (engine.stall_seconds)")
        if self._meter and self.crew.working:
            self._display.show(self._meter.measure(), self._meter.total_rows)

    def _interrupt(self, reason: TokenmillError) -> None:
        self._interruption = self._interruption or reason

    def _give_up(self, member: Member, why: str) -> None:
        assert self._attempt
        self._attempt.fence(member.rank)
        self.crew.give_up(member, why)
