"""`tokenmill submit`."""

import shlex
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and queue nothing.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete earlier results when the job starts.")] = False,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the error rows again.")] = False,
    parsable: Annotated[bool, typer.Option("--parsable", help="Print only the job's id.")] = False,
) -> None:
    """Check the job and queue it on Slurm, where it goes on from one allocation to the next until it is done."""
    from tokenmill.job.load import load_job

    job = load_job(job_file, overrides or ())

    from tokenmill.launch.slurm.script import batch_script
    from tokenmill.launch.slurm.submit import prepare_submission, queue

    submission = prepare_submission(job, dry_run=dry_run, overwrite=overwrite, retry_errors=retry_errors)
    if dry_run:
        print(batch_script(submission), end="")
    elif parsable:
        print(queue(submission))
    else:
        job_id = queue(submission)
        print(f"Submitted Slurm job {job_id}.")
        print(f"  progress  tokenmill status {shlex.quote(str(job.output.path))}")
        print(f"  log       {submission.out.logs / f'slurm-{job_id}.log'}")
        print(f"  script    {submission.script_file}")
