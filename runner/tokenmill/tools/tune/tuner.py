"""Runs the trials of a search within its budget."""

import contextlib
import logging
import math
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from tokenmill.cluster.gpus import count_real_gpus
from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.spec import Job
from tokenmill.report.format import duration, number
from tokenmill.runtime.resolve import resolve, resolve_engine
from tokenmill.store.redact import redact
from tokenmill.tools.bench.report import check_writable
from tokenmill.tools.bench.timing import scratch_folder, time_workload
from tokenmill.tools.bench.workload import Workload, WorkloadShape, change, make_workload
from tokenmill.tools.tune.grid import default_grid, look_up
from tokenmill.tools.tune.journal import Journal, describe_conditions
from tokenmill.tools.tune.profile import check_replaceable, describe, generates, unit, write_profile
from tokenmill.tools.tune.search import FINALISTS, Search, Settings, Trial

log = logging.getLogger(__name__)

_LONGEST_ALARM_SECONDS = 10**8


class _OutOfTime(BaseException):
    """Like Ctrl-C, it passes every handler on its way out of a run, and the run's processes are ended."""


def tune_job(job: Job, shape: WorkloadShape, profile: Path, max_trials: int, budget_seconds: float) -> Search:
    """Search, time the finalists again, and write the winner to `profile`. The trials are kept beside it.

    With a budget of 0, the job's own settings are timed, however long that takes, and nothing else.
    """
    deadline = time.monotonic() + budget_seconds
    check_writable(profile, job, "--profile")
    check_replaceable(profile)
    for key, values in job.tune.grid.items():
        for value in values:
            _check_value(job, key, value)
    with scratch_folder() as scratch:
        workload = make_workload(job, shape, scratch)
        resolved = resolve_engine(workload.job.engine, workload.job.sampling)
        num_gpus = count_real_gpus(job.engine.device)
        grid = job.tune.grid or default_grid(job, resolved.setup.engine.backend, resolved.blueprint, num_gpus)
        journal = Journal(profile.with_suffix(".trials.jsonl"), describe_conditions(workload, num_gpus))
        search = Search(grid, {key: look_up(job.model_dump(mode="json"), key) for key in grid}, journal.read())
        if search.num_tried:
            log.info("resuming after %s trials in %s", search.num_tried, journal.path)

        for settings, patience in _schedule(search, max_trials, deadline):
            left = deadline - time.monotonic() if budget_seconds else math.inf
            try:
                with _time_limit(min(left, patience)):
                    trial = _run_trial(workload, settings, scratch / "trial")
            except _OutOfTime:
                if left < patience:
                    break  # unrecorded, so a resumed search begins with it
                trial = Trial(settings=settings, failure=f"given up after {duration(patience)}", seconds=patience)
            trial = search.record(trial)
            log.info("%s: %s", describe(settings), trial.failure or f"{number(trial.rate)} {unit(job)}")
            journal.append(trial)

    if not search.ranking():
        raise JobFailed("not even the job's own settings were timed in time: raise --minutes, or lower --requests")
    if search.winner() is None:
        journal.forget()  # the fault may be the machine's, such as a GPU in use, and soon mended
        raise JobFailed(f"no trial succeeded. With the job's own settings: {search.own.failure}")
    write_profile(search, workload, profile)
    return search


def _schedule(search: Search, max_trials: int, deadline: float) -> Iterator[tuple[Settings, float]]:
    """What to time next, given the trials so far, and after how many seconds to give it up."""

    def has_time_for(num_trials: int) -> bool:
        return not search.num_tried or time.monotonic() + num_trials * search.mean_seconds <= deadline

    # New settings leave time for one more timing of each finalist.
    while search.num_tried < max_trials and has_time_for(FINALISTS + 2) and (new := search.next_new()) is not None:
        yield new, search.hopeless_seconds
    while has_time_for(1) and (finalist := search.next_repeat()) is not None:
        yield finalist, math.inf


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    signal.alarm(max(1, math.ceil(min(seconds, _LONGEST_ALARM_SECONDS))))
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def _check_value(job: Job, key: str, value: object) -> None:
    try:
        change(job, {key: value})
    except InvalidJob as error:
        raise InvalidJob(f"tune.grid: {str(error).removeprefix('the job: ')}") from None


def _run_trial(workload: Workload, settings: Settings, out: Path) -> Trial:
    began = time.monotonic()
    try:
        job = change(workload.job, settings)
        resolve(job)
    except InvalidJob as error:
        return Trial(settings=settings, failure=str(error), refused=True)
    try:
        figures = time_workload(workload, out, settings)
    except StoppedEarly:
        raise StoppedEarly("the search was interrupted: the same command resumes it") from None
    except TokenmillError as error:
        return Trial(settings=settings, failure=redact(str(error)), seconds=time.monotonic() - began)
    finally:
        shutil.rmtree(out, ignore_errors=True)
    rate = figures["output_tokens_per_second" if generates(job) else "rows_per_second"]
    return Trial(settings=settings, rate=rate, error_rows=figures["error_rows"], seconds=time.monotonic() - began)
