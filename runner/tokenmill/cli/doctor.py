"""`tokenmill doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.arguments import Overrides
from tokenmill.errors import InvalidJob, JobFailed


def doctor(
    job_file: Annotated[Path | None, typer.Argument(metavar="[JOB]", help="A job whose engine to try.")] = None,
    overrides: Overrides = None,
) -> None:
    """Test this machine's MPI, GPUs and backends, and a job's engine with real requests."""
    from tokenmill.job.load import load_job

    if overrides and not job_file:
        raise InvalidJob("--set changes a job, but none was given")
    job = load_job(job_file, overrides or ()) if job_file else None

    from tokenmill.tools.doctor.examination import examine

    failures = []
    for finding in examine(job):
        print(finding, flush=True)
        failures += [finding.subject] if finding.verdict == "FAIL" else []
    if failures:
        raise JobFailed(f"to be mended: {', '.join(failures)}")
