"""Rank 0's coordinator: reads, plans and hands out rows until the parts hold them all."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, TokenmillError, TooManyErrorRows
from tokenmill.inputs.arrays import take_rows
from tokenmill.inputs.dataset import Dataset
from tokenmill.job.spec import Job
from tokenmill.report.finish import finish_attempt
from tokenmill.report.format import counted, percent
from tokenmill.report.summary import summarize
from tokenmill.rows.plan import Plan, planned_windows
from tokenmill.runtime.control import ControlFolder
from tokenmill.runtime.coordinator.event_loop import EventLoop
from tokenmill.runtime.coordinator.rank_table import RanksLost, RankTable
from tokenmill.runtime.dispatch import Dispatcher
from tokenmill.runtime.display import Display
from tokenmill.runtime.messages import Assignment, Chunk
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome
from tokenmill.runtime.preflight import Preflight, preflight
from tokenmill.stats.schema import Stats
from tokenmill.store.attempt import Attempt, begin_attempt
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.staging import Fenced
from tokenmill.store.watch import FileWatch

log = logging.getLogger(__name__)

_MAX_FRUITLESS_ROUNDS = 3
_READING_OUTPUT = "reading the output folder"


class Coordinator:
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        hosts: Sequence[RankHost],
        control: ControlFolder | None,
        display: Display,
        send: Callable[[int, object], None],
    ) -> None:
        self.rank_table = RankTable([host.node for host in hosts], send)
        self.event_loop = EventLoop(self.rank_table, control, display, job.engine.stall_seconds)
        self._job, self._options, self._hosts = job, options, hosts

    def run(self) -> Outcome:
        event_loop, attempt, failure = self.event_loop, None, None
        with ExitStack() as claim:
            try:
                checked = event_loop.run(
                    "reading the input or the model", partial(preflight, self._job, self._options, self._hosts)
                )
                self._job = checked.job
                attempt = event_loop.run(_READING_OUTPUT, partial(self._begin, checked, claim))
                event_loop.watch(attempt)
                self._start_replicas(attempt, checked)
                self._run_rounds(attempt, checked.dataset)
                event_loop.run("checking the input and the model", attempt.files.check)
            except TokenmillError as error:
                failure = error
            event_loop.stop_ranks()
            if not attempt:
                return Outcome.of(failure)
            return event_loop.run(_READING_OUTPUT, partial(self._conclude, attempt, failure), is_interruptible=False)

    def _begin(self, checked: Preflight, claim: ExitStack) -> Attempt:
        beginning = begin_attempt(
            self._job,
            checked.fingerprint,
            checked.dataset.num_rows,
            len(self._hosts),
            overwrite=self._options.overwrite,
            retry_errors=self._options.retry_errors,
            started_at=self._options.started_at,
            tokenizer_folder=checked.resolved.setup.model.tokenizer_folder,
        )
        attempt = claim.enter_context(beginning)
        attempt.out.create()
        if SUBMISSION_VARIABLE not in os.environ:  # a batch script clears the flag itself, and may just have set it
            ControlFolder.of(attempt.out).stop_flag.unlink(missing_ok=True)
        return attempt

    def _start_replicas(self, attempt: Attempt, checked: Preflight) -> None:
        done, num_rows = len(attempt.committed), checked.dataset.num_rows
        if done == num_rows:
            log.info("every row is there already")
            return
        if done:
            log.info("resuming, with %s of %s done", f"{done:,}", counted(num_rows, "row"))
        for note in checked.notes:
            log.info("%s", note)
        for warning in checked.warnings:
            log.warning("%s", warning)
        resolved = checked.resolved
        shared = (self._job, resolved.setup, resolved.blueprint, checked.dataset.layout, checked.rollout)
        for rank, place in enumerate(resolved.placement.places):
            if place:
                assignment = Assignment(
                    *shared, place, attempt.staging(rank), num_rows, self._options.warmup, attempt.manifest.began_at
                )
                self.rank_table.assign(rank, assignment)

    def _run_rounds(self, attempt: Attempt, dataset: Dataset) -> None:
        """One, unless a replica is lost. The parts are the only record of what is done, so its rows need no other."""
        situations: Counter[tuple[int, int]] = Counter()
        while num_missing := dataset.num_rows - len(attempt.committed):
            situations[situation := (num_missing, len(self.rank_table.working))] += 1
            if situations[situation] > _MAX_FRUITLESS_ROUNDS:
                raise JobFailed(f"{counted(num_missing, 'row')} keep going missing from {attempt.out.data}")
            self.rank_table.require_a_replica()
            windows = planned_windows(dataset, self._job, attempt.committed.missing, num_missing)
            dispatcher = Dispatcher(num_missing)
            read_ahead = partial(
                self.event_loop.in_thread, "reading the input", partial(_next_window, windows, attempt.files)
            )
            upcoming = read_ahead()
            while planned := self.event_loop.wait_for(upcoming):
                upcoming = read_ahead()
                self._dispatch(dispatcher, *planned)
                del planned  # before the wait for the next, to free its memory
            self._wait_until_settled()
            self.event_loop.run(_READING_OUTPUT, attempt.scan, is_interruptible=False)

    def _dispatch(self, dispatcher: Dispatcher, window: pa.Table, plan: Plan) -> None:
        rank_table = self.rank_table
        dispatcher.open_window(plan)
        while dispatcher.has_rows:
            while not rank_table.asking or (self._options.warmup and rank_table.is_any_loading):
                self.event_loop.poll()
                rank_table.require_a_replica()
            while rank_table.new_loads:
                dispatcher.note_load(*rank_table.new_loads.popitem())
            rank = next(iter(rank_table.asking))
            if cut := dispatcher.cut(rank, rank_table.asking.pop(rank), len(rank_table.working)):
                rows, num_sequences = take_rows(window, plan.order[cut.span]), int(plan.num_samples[cut.span].sum())
                rank_table.give(rank, Chunk(rows, plan.cost[cut.span], num_sequences, cut.reserve))

    def _wait_until_settled(self) -> None:
        """An engine that is still starting long after the others have finished is not waited for."""
        rank_table, limit = self.rank_table, self._job.engine.stall_seconds
        rank_table.announce_no_more_rows()
        others_busy_at = rank_table.clock.now()
        while unsettled := [state for state in rank_table.working.values() if not state.is_settled]:
            if any(state.has_engine for state in unsettled) or not any(
                state.has_engine for state in rank_table.working.values()
            ):
                others_busy_at = rank_table.clock.now()
            elif rank_table.clock.now() - others_busy_at > limit:
                for state in unsettled:
                    self.event_loop.give_up(state, f"is still loading {limit:g} s after the others finished")
            self.event_loop.poll()

    def _conclude(self, attempt: Attempt, failure: TokenmillError | None) -> Outcome:
        cause = None if failure is None or isinstance(failure, StoppedEarly) else str(failure)
        try:
            stats = finish_attempt(attempt, cause)
        except TokenmillError as error:
            return Outcome.of(failure if cause else error, is_final=not isinstance(error, Fenced))
        if attempt.files.change:
            return Outcome.of(attempt.files.change, stats=stats)
        if stats["complete"]:
            summary = "" if self._options.quiet else summarize(attempt.out, stats)
            return Outcome.of(self._judge_errors(stats), stats=stats, summary=summary)
        failure = failure or JobFailed(f"parts went missing from {attempt.out.data} as the job ended")
        outcome = Outcome.of(failure, stats=stats, is_final=not isinstance(failure, RanksLost))
        if isinstance(failure, StoppedEarly) and not outcome.is_outage:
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


def _next_window(windows: Iterator[tuple[pa.Table, Plan]], files: FileWatch) -> tuple[pa.Table, Plan] | None:
    """Its files are checked after they are read, so that no row of a changed file is handed out."""
    try:
        planned = next(windows, None)
    except (InvalidJob, JobFailed):
        files.check()  # a change would be the real cause
        raise
    if planned:
        first, last = pc.min_max(planned[0]["row"]).as_py().values()
        files.check(range(first, last + 1))
    return planned
