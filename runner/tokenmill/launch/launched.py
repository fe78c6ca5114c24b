"""`tokenmill run` as one of the ranks that mpirun or srun started."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tokenmill.cluster.mpi import launcher_size
from tokenmill.errors import TokenmillError
from tokenmill.job.load import load_job
from tokenmill.job.spec import Job
from tokenmill.launch.watchdog import Watchdog
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome
from tokenmill.runtime.overseer import Overseer
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.folder import OutputFolder


class Launched(Overseer):
    """Talks to the user, and to the batch script of `tokenmill submit` if that started the step."""

    submitted_to: OutputFolder | None = None
    watchdog: Watchdog | None = None

    def beat(self, committed_rows: int | None) -> None:
        if self.watchdog:
            self.watchdog.feed()
        if self.submitted_to:
            with contextlib.suppress(OSError):
                self.submitted_to.heartbeat.touch()

    def wants_stop(self) -> bool:
        return bool(self.submitted_to and self.submitted_to.stop_flag.exists())

    def conclude(self, outcome: Outcome) -> int:
        if self.submitted_to and outcome.is_final:
            with contextlib.suppress(OSError):
                self.submitted_to.write_exit_status(outcome.exit_status)
        with contextlib.suppress(OSError):
            if outcome.summary:
                print(outcome.summary, flush=True)
            if outcome.message:
                print(f"tokenmill: {outcome.message}", file=sys.stderr, flush=True)
        return outcome.exit_status


def join_launched_ranks(job_file: Path, overrides: Sequence[str], options: RunOptions, started_at: float) -> NoReturn:
    overseer = Launched(started_at)
    job: Job | TokenmillError
    try:
        job = load_job(job_file, overrides)
        if SUBMISSION_VARIABLE in os.environ:
            overseer.submitted_to = OutputFolder(job.output.path)
        elif (launcher_size() or 1) == 1:
            overseer.watchdog = Watchdog(job.engine.stall_seconds)
    except TokenmillError as error:
        job = error

    from tokenmill.runtime.rank import run_rank  # slow, so not before the signals are taken over

    run_rank(job, options, overseer)
