"""Runs the trials of a search within its budget, and keeps them so that an interrupted search resumes."""

import hashlib
import json
import logging
import shutil
import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenmill.cluster.gpus import visible_gpus
from tokenmill.cluster.placement import Seat, count_ranks, place_replicas
from tokenmill.data.dataset import open_dataset
from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.spec import Job
from tokenmill.stats.wording import number
from tokenmill.store.redact import redact
from tokenmill.tools.bench.report import check_writable
from tokenmill.tools.bench.timing import scratch_folder, time_workload
from tokenmill.tools.bench.workload import Shape, Workload, change, inspect_engine, make_workload
from tokenmill.tools.tune.grid import default_grid, look_up
from tokenmill.tools.tune.profile import check_replaceable, describe, generates, unit, write_profile
from tokenmill.tools.tune.search import FINALISTS, Search, Settings, Trial

log = logging.getLogger(__name__)


class Entry(BaseModel):
    """A line of the journal."""

    conditions: str
    trial: Trial


def tune_job(job: Job, shape: Shape, profile: Path, max_trials: int, budget_seconds: float) -> Search:
    """Search, time the finalists again, and write the winner to `profile`. The trials are kept beside it."""
    deadline = time.monotonic() + budget_seconds
    check_writable(profile, job, "--profile")
    check_replaceable(profile)
    journal = profile.with_suffix(".trials.jsonl")
    with scratch_folder() as scratch:
        workload = make_workload(job, shape, scratch)
        setup, blueprint = inspect_engine(workload.job)
        num_gpus = len(visible_gpus(job.engine.device))
        grid = job.tune.grid or default_grid(job, setup.engine.backend, blueprint, num_gpus)
        for key, values in job.tune.grid.items():
            for value in values:
                _check_value(job, key, value)
        conditions = _conditions(workload, num_gpus)
        own = {key: look_up(job.model_dump(mode="json"), key) for key in grid}
        search = Search(grid, own, _read_journal(journal, conditions))
        if search.num_tried:
            log.info("resuming after %s trials in %s", search.num_tried, journal)

        def run(settings: Settings) -> None:
            trial = search.record(_run_trial(workload, settings, scratch / "trial"))
            log.info("%s: %s", describe(settings), trial.failure or f"{number(trial.rate)} {unit(job)}")
            _append(journal, Entry(conditions=conditions, trial=trial))

        def has_time_for(num_trials: int) -> bool:
            return not search.num_tried or time.monotonic() + num_trials * search.mean_seconds <= deadline

        # The search leaves time for one more timing of each finalist.
        while search.num_tried < max_trials and has_time_for(FINALISTS + 2):
            if (settings := search.next_new()) is None:
                break
            run(settings)
        while (settings := search.next_repeat()) is not None and has_time_for(1):
            run(settings)

    if search.winner() is None:
        raise JobFailed(f"no trial succeeded. With the job's own settings: {search.own.failure}")
    write_profile(search, workload, profile)
    return search


def _check_value(job: Job, key: str, value: object) -> None:
    try:
        change(job, {key: value})
    except InvalidJob as error:
        raise InvalidJob(f"tune.grid: {str(error).removeprefix('the job: ')}") from None


def _run_trial(workload: Workload, settings: Settings, out: Path) -> Trial:
    began = time.monotonic()
    try:
        job = change(workload.job, settings)
        seat, blueprint = Seat.here(job.engine.device), inspect_engine(job)[1]
        place_replicas(
            [seat] * count_ranks(seat, blueprint.world_size, job.replicas), blueprint.world_size, job.replicas
        )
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


def _conditions(workload: Workload, num_gpus: int) -> str:
    """All that a timing depends on, apart from the trial's settings."""
    job = workload.job.model_dump(
        mode="json", exclude={"slurm": True, "tune": True, "input": {"path"}, "output": {"path"}}
    )
    facts = [job, workload.description, open_dataset(workload.job).fingerprint(), num_gpus]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _read_journal(journal: Path, conditions: str) -> list[Trial]:
    trials = []
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        try:
            entry = Entry.model_validate_json(line)
        except ValidationError:  # cut short by a kill
            continue
        if entry.conditions == conditions:
            trials.append(entry.trial)
    return trials


def _append(journal: Path, entry: Entry) -> None:
    journal.parent.mkdir(parents=True, exist_ok=True)
    with journal.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * is_torn + entry.model_dump_json().encode() + b"\n")
