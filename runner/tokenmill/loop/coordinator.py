"""Rank 0's coordinator: reads, plans and hands out rows until the parts hold them all."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import pyarrow as pa

from tokenmill.cluster.placement import Seat
from tokenmill.data.arrays import take_rows
from tokenmill.data.dataset import Dataset
from tokenmill.data.feed import planned_windows
from tokenmill.data.plan import Plan
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError, TooManyErrorRows
from tokenmill.job.spec import Job
from tokenmill.loop.crew import Crew, RanksLost
from tokenmill.loop.display import Display
from tokenmill.loop.handout import Handout
from tokenmill.loop.lookout import Lookout
from tokenmill.loop.messages import Assignment, Chunk
from tokenmill.loop.options import RunOptions
from tokenmill.loop.outcome import Outcome
from tokenmill.loop.overseer import Overseer
from tokenmill.loop.preflight import Preflight, preflight
from tokenmill.stats.compile import Stats
from tokenmill.stats.finish import finish_attempt
from tokenmill.stats.summary import summarize
from tokenmill.stats.wording import counted, percent
from tokenmill.store.attempt import Attempt, begin_attempt
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.staging import Fenced

log = logging.getLogger(__name__)

_MAX_FRUITLESS_ROUNDS = 3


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
        self.crew = Crew([seat.node for seat in seats], send)
        self.lookout = Lookout(self.crew, overseer, display, job.engine.stall_seconds)
        self._job, self._options, self._seats, self._started_at = job, options, seats, overseer.started_at

    def run(self) -> Outcome:
        lookout, attempt, failure = self.lookout, None, None
        with ExitStack() as claim:
            try:
                ready = lookout.wait_for(lookout.beside(partial(preflight, self._job, self._options, self._seats)))
                attempt = lookout.wait_for(lookout.beside(partial(self._begin, ready, claim)))
                lookout.watch(attempt)
                self._start_replicas(attempt, ready)
                self._run_rounds(attempt, ready.dataset)
            except TokenmillError as error:
                failure = error
            lookout.stop_ranks()
            return lookout.see_through(partial(self._sum_up, attempt, failure)) if attempt else Outcome.of(failure)

    def _begin(self, ready: Preflight, claim: ExitStack) -> Attempt:
        beginning = begin_attempt(
            self._job,
            ready.fingerprint,
            ready.dataset.num_rows,
            len(self._seats),
            overwrite=self._options.overwrite,
            retry_errors=self._options.retry_errors,
            started_at=self._started_at,
            tokenizer_folder=ready.setup.model.tokenizer_folder,
        )
        attempt = claim.enter_context(beginning)
        attempt.out.create()
        if SUBMISSION_VARIABLE not in os.environ:  # a batch script clears the flag itself, and may just have set it
            attempt.out.stop_flag.unlink(missing_ok=True)
        return attempt

    def _start_replicas(self, attempt: Attempt, ready: Preflight) -> None:
        done, num_rows = len(attempt.committed), ready.dataset.num_rows
        if done == num_rows:
            log.info("every row is there already")
            return
        if done:
            log.info("resuming, with %s of %s done", f"{done:,}", counted(num_rows, "row"))
        for note in ready.notes:
            log.info("%s", note)
        shared = (self._job, ready.setup, ready.blueprint, ready.dataset.layout)
        for rank, place in enumerate(ready.places):
            if place:
                self.crew.assign(rank, Assignment(*shared, place, attempt.staging(rank), self._options.warmup))

    def _run_rounds(self, attempt: Attempt, dataset: Dataset) -> None:
        """One, unless a replica is lost. The parts are the only record of what is done, so its rows need no other."""
        situations: Counter[tuple[int, int]] = Counter()
        while num_missing := dataset.num_rows - len(attempt.committed):
            situations[situation := (num_missing, len(self.crew.working))] += 1
            if situations[situation] > _MAX_FRUITLESS_ROUNDS:
                raise JobFailed(f"{counted(num_missing, 'row')} keep going missing from {attempt.out.data}")
            self.crew.insist_on_a_replica()
            windows = planned_windows(dataset, self._job, attempt.committed.missing, num_missing)
            handout = Handout(num_missing)
            upcoming = self.lookout.beside(partial(next, windows, None))
            while planned := self.lookout.wait_for(upcoming, self._job.engine.load_seconds):
                upcoming = self.lookout.beside(partial(next, windows, None))
                self._hand_out(handout, *planned)
                del planned  # before the wait for the next, to free its memory
            self._wait_until_settled()
            self.lookout.see_through(attempt.scan)

    def _hand_out(self, handout: Handout, window: pa.Table, plan: Plan) -> None:
        crew = self.crew
        handout.open_window(plan)
        while handout.has_rows:
            while not crew.asking or (self._options.warmup and crew.is_any_loading):
                self.lookout.attend()
                crew.insist_on_a_replica()
            while crew.new_loads:
                handout.note_load(*crew.new_loads.popitem())
            rank = next(iter(crew.asking))
            if cut := handout.cut(rank, crew.asking.pop(rank), len(crew.working)):
                rows, num_sequences = take_rows(window, plan.order[cut.span]), int(plan.num_samples[cut.span].sum())
                crew.give(rank, Chunk(rows, plan.cost[cut.span], num_sequences, cut.reserve))

    def _wait_until_settled(self) -> None:
        """An engine that is still starting long after the others have finished is not waited for."""
        crew, limit = self.crew, self._job.engine.stall_seconds
        crew.announce_spent()
        others_busy_at = crew.clock.now()
        while unsettled := [member for member in crew.working.values() if not member.is_settled]:
            if any(each.has_engine for each in unsettled) or not any(each.has_engine for each in crew.working.values()):
                others_busy_at = crew.clock.now()
            elif crew.clock.now() - others_busy_at > limit:
                for member in unsettled:
                    self.lookout.give_up(member, f"is still loading {limit:g} s after the others finished")
            self.lookout.attend()

    def _sum_up(self, attempt: Attempt, failure: TokenmillError | None) -> Outcome:
        cause = None if failure is None or isinstance(failure, StoppedEarly) else str(failure)
        try:
            stats = finish_attempt(attempt, cause)
        except TokenmillError as error:
            return Outcome.of(failure if cause else error, is_final=not isinstance(error, Fenced))
        if stats["complete"]:
            return Outcome.of(self._judge_errors(stats), stats=stats, summary=summarize(attempt.out, stats))
        failure = failure or JobFailed(f"parts went missing from {attempt.out.data} as the job ended")
        outcome = Outcome.of(failure, stats=stats, is_final=not isinstance(failure, RanksLost))
        if isinstance(failure, StoppedEarly):
            done = f"{stats['rows']:,} of {counted(stats['total_rows'], 'row')}"
            outcome.message += f", with {done} committed. The same command resumes the job"
        return outcome

    def _judge_errors(self, stats: Stats) -> TooManyErrorRows | None:
        share = stats["error_rows"] / stats["rows"]
        if share <= self._job.max_error_rate:
            return None
        return TooManyErrorRows(
            f"{stats['error_rows']:,} of {counted(stats['rows'], 'row')} failed ({percent(share)}), more than "
            f"max_error_rate ({self._job.max_error_rate:g}) allows. After mending the cause, use --retry-errors"
        )
