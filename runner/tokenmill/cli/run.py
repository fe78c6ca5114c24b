"""`tokenmill run`."""

import time
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides
from tokenmill.cli.logs import log_to_stderr
from tokenmill.cluster.resources import check_resources
from tokenmill.errors import StoppedEarly


def run(
    job_file: JobFile,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Remove earlier results, and start afresh.")] = False,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the error rows again.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show only warnings and errors.")] = False,
) -> None:
    """Run or resume a job. The same line works alone, under mpirun and under srun."""
    started_at = time.time()
    check_resources()  # under such limits, even the imports may fail
    from tokenmill.cluster.mpi import under_launcher
    from tokenmill.job.load import load_job
    from tokenmill.launch.entry import run_launched_rank
    from tokenmill.launch.supervisor import run_to_the_end
    from tokenmill.runtime.options import RunOptions

    options = RunOptions(overwrite=overwrite, retry_errors=retry_errors, quiet=quiet, started_at=started_at)
    if under_launcher():
        run_launched_rank(job_file, overrides or (), options)
    log_to_stderr()
    try:
        outcome = run_to_the_end(load_job(job_file, overrides or ()), options)
    except KeyboardInterrupt:
        raise StoppedEarly("stopped before the job began") from None
    if outcome.summary and not quiet:
        print(outcome.summary, flush=True)
    outcome.unwrap()
