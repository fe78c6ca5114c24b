"""Running a job from Python."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from tokenmill.cluster.mpi import launcher_size
from tokenmill.errors import InvalidJob
from tokenmill.job.load import dump_job, load_job
from tokenmill.job.spec import Job
from tokenmill.launch.supervisor import supervise
from tokenmill.runtime.options import RunOptions
from tokenmill.stats.schema import (
    Stats,
)


def run(
    job: str | PathLike[str] | Mapping[str, Any] | Job,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    retry_errors: bool = False,
    quiet: bool = False,
) -> Stats:
    """Run or resume a job in child processes on this machine, and return what stats.json holds.

    `overrides` are as for `--set`. Every other ending raises a `TokenmillError`, with the stats where there are any.
    """
    if (launcher_size() or 1) > 1:
        raise InvalidJob("tokenmill.run starts ranks of its own: under mpirun or srun, use the command `tokenmill run`")
    if isinstance(job, Job):
        job = yaml.safe_load(dump_job(job))
    source = job if isinstance(job, Mapping) else Path(job)
    options = RunOptions(overwrite=overwrite, retry_errors=retry_errors, quiet=quiet)
    return supervise(load_job(source, [overrides] if isinstance(overrides, str) else overrides), options)
