"""The two ways into a rank: `tokenmill run` under mpirun or srun, and, from the supervisor,

    python -m tokenmill.launch.entry CONTROL_FOLDER

Each imports the rank's code, which is slow, only once it has taken over the signals.
"""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter

from tokenmill.cluster.mpi import launcher_size
from tokenmill.errors import StoppedEarly, TokenmillError
from tokenmill.job.load import dump_job, load_job
from tokenmill.job.spec import Job
from tokenmill.launch.watchdog import start_watchdog
from tokenmill.runtime.control import ControlFolder, catch_signals
from tokenmill.runtime.options import RunOptions
from tokenmill.store.claim import SUBMISSION_VARIABLE
from tokenmill.store.folder import OutputFolder

_JOB_FILE, _OPTIONS_FILE = "job.yaml", "options.json"


def run_launched_rank(job_file: Path, overrides: Sequence[str], options: RunOptions) -> NoReturn:
    """With no batch script, several ranks watch each other, and a lone one gets a watchdog."""
    signals, control = catch_signals(), None
    job: Job | TokenmillError
    try:
        job = load_job(job_file, overrides)
        if SUBMISSION_VARIABLE in os.environ:
            control = ControlFolder.of(OutputFolder(job.output.path))
        elif (launcher_size() or 1) == 1:
            control = start_watchdog(job.engine.stall_seconds)
    except TokenmillError as error:
        job = error

    from tokenmill.runtime.rank import run_rank

    run_rank(job, options, control, signals)


def supervised_rank_argv(job: Job, options: RunOptions, control: ControlFolder) -> list[str]:
    """Leaves the job and its options in the folder, and returns the command that runs a rank of it."""
    (control.path / _JOB_FILE).write_text(dump_job(job), encoding="utf-8")
    (control.path / _OPTIONS_FILE).write_bytes(TypeAdapter(RunOptions).dump_json(options))
    return [sys.executable, "-m", __name__, str(control.path)]


def _run_supervised_rank(folder: Path) -> NoReturn:
    signals = catch_signals()
    # When a rank dies, MPICH's launcher sends the others SIGINT and then this, which would dump their cores.
    signal.signal(signal.SIGQUIT, lambda *_: os._exit(StoppedEarly.exit_status))
    options = TypeAdapter(RunOptions).validate_json((folder / _OPTIONS_FILE).read_bytes())

    from tokenmill.runtime.rank import run_rank

    run_rank(load_job(folder / _JOB_FILE), options, ControlFolder(folder, is_supervised=True), signals)


if __name__ == "__main__":
    _run_supervised_rank(Path(sys.argv[1]))
