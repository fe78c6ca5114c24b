"""`tokenmill run`."""

import time
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides
from tokenmill.cli.logs import log_to_stderr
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
    from tokenmill.cluster.mpi import under_launcher
    from tokenmill.job.load import load_job
    from tokenmill.launch.launched import join_launched_ranks
    from tokenmill.launch.supervisor import run_to_the_end
    from tokenmill.runtime.options import RunOptions

    options = RunOptions(overwrite=overwrite, retry_errors=retry_errors, quiet=quiet)
    if under_launcher():
        join_launched_ranks(job_file, overrides or (), options, started_at)
    log_to_stderr()
    try:
        outcome = run_to_the_end(load_job(job_file, overrides or ()), options, started_at)
    except KeyboardInterrupt:
        raise StoppedEarly("stopped before the job began") from None
    if outcome.summary and not quiet:
        print(outcome.summary, flush=True)
    outcome.unwrap()
