"""The commands that check and run a job."""

import json
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.common import JobFile, Overrides, log_to_stderr
from tokenmill.cluster.resources import check_resources
from tokenmill.errors import InvalidJob, StoppedEarly, TooManyErrorRows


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
    if outcome.summary:
        print(outcome.summary, flush=True)
    outcome.unwrap()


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


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    rate: Annotated[float | None, typer.Option(min=1e-6, help="Output tokens/s of one GPU, for GPU-hours.")] = None,
    bench: Annotated[Path | None, typer.Option(metavar="FILE", help="Take the rate from a bench report.")] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Rows to examine. By default all ids, or 50,000 texts.")
    ] = None,
    gpu_gb: Annotated[
        float | None, typer.Option(min=1, help="GiB of the GPU to fit the model on. By default this machine's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Validate the job, its engine and its data with no GPU, and estimate tokens, GPU-hours and disk."""
    from tokenmill.job.load import load_job

    job = load_job(job_file, overrides or ())
    if rate and bench:
        raise InvalidJob("give --rate or --bench, not both")

    from tokenmill.tools.check.findings import Rate, check_job
    from tokenmill.tools.check.text import describe

    findings = check_job(job, Rate.from_report(bench) if bench else Rate(rate) if rate else None, sample, gpu_gb)
    print(json.dumps(findings, indent=1) if as_json else describe(findings))
    if "error_rows" in findings and findings["error_rows"] > job.max_error_rate * findings["rows"]:
        raise TooManyErrorRows(f"more rows would fail than max_error_rate ({job.max_error_rate:g}) allows")


def build(
    job_file: JobFile,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The engine folder to make.", show_default=False)],
    overrides: Overrides = None,
) -> None:
    """Build a TensorRT engine from the job's checkpoint, with the job's parallelism and limits."""
    from tokenmill.job.load import load_job

    job = load_job(job_file, overrides or ())

    from tokenmill.checkpoint.locate import locate_model
    from tokenmill.executors.protocol import Setup
    from tokenmill.executors.tensorrt_llm.build import build_engine

    engine = job.engine.model_copy(update={"backend": "tensorrt"})
    model, folder = locate_model(engine), folder.resolve()
    build_engine(Setup(engine=engine, sampling=job.sampling, model=model), folder)

    settings = dict(override.split("=", 1) for override in overrides or ())
    settings |= {"engine.backend": "tensorrt", "engine.model": str(folder)}
    if model.tokenizer_folder:
        settings["engine.tokenizer"] = str(model.tokenizer_folder)
    command = shlex.join(["tokenmill", "run", str(job_file), *(f"--set={k}={v}" for k, v in settings.items())])
    print(f"Built {folder}. To run the job on it:\n{command}")
