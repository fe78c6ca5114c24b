"""The commands that time an engine and test a machine."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.common import JobFile, Overrides, log_to_stderr
from tokenmill.errors import InvalidJob, JobFailed

if TYPE_CHECKING:
    from tokenmill.job.spec import Job

NumRequests = Annotated[int | None, typer.Option(min=1, help="Rows to time. By default, enough to fill the engines.")]
InputLength = Annotated[int | None, typer.Option(min=1, help="Time random prompts of this many tokens, not the input.")]
OutputLength = Annotated[int | None, typer.Option(min=1, help="Generate exactly this many tokens, past any EOS.")]


def bench(
    job_file: JobFile,
    overrides: Overrides = None,
    requests: NumRequests = None,
    input_len: InputLength = None,
    output_len: OutputLength = None,
    streaming: Annotated[
        bool, typer.Option("--streaming", help="Have the engine send each token as it comes.")
    ] = False,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also time bare vllm or transformers, a backend, or NVIDIA's tools."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the figures to this new JSON file.")
    ] = None,
) -> None:
    """Time a sample of the job's rows, or a synthetic workload. The job's output folder is not touched."""
    job = _load_job_to_time(job_file, overrides, is_synthetic=input_len is not None)

    from rich.console import Console

    from tokenmill.tools.bench.report import benchmark, check_new_file, tabulate, write_report
    from tokenmill.tools.bench.workload import WorkloadShape

    if report:
        check_new_file(report, job, "--report")
    figures = benchmark(job, WorkloadShape(requests, input_len, output_len, streaming), against or ())
    Console().print(tabulate(figures))
    if report:
        write_report(figures, report)
    if failed := [other for other in figures["against"] if "error" in other]:
        raise JobFailed("\n".join(f"--against {other['backend']}: {other['error']}" for other in failed))


def tune(
    job_file: JobFile,
    overrides: Overrides = None,
    requests: NumRequests = None,
    input_len: InputLength = None,
    output_len: OutputLength = None,
    max_trials: Annotated[
        int, typer.Option(min=1, help="Settings to try, those of an interrupted search included.")
    ] = 20,
    minutes: Annotated[float, typer.Option(min=0, help="Stop after this long. 0 times only the job as it is.")] = 60,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where the best settings go. By default, JOB.tuned.yaml.")
    ] = None,
) -> None:
    """Search for the fastest engine settings, and write them as a profile that a job can extend."""
    job = _load_job_to_time(job_file, overrides, is_synthetic=input_len is not None)

    from rich.console import Console

    from tokenmill.tools.bench.workload import WorkloadShape
    from tokenmill.tools.tune.profile import conclusion, tabulate
    from tokenmill.tools.tune.tuner import tune_job

    profile = profile or job_file.with_suffix(".tuned.yaml")
    search = tune_job(job, WorkloadShape(requests, input_len, output_len), profile, max_trials, minutes * 60)
    Console().print(tabulate(search, job))
    print(conclusion(search, job, profile))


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


def _load_job_to_time(job_file: Path, overrides: list[str] | None, *, is_synthetic: bool) -> "Job":
    """Random prompts need neither an input nor an output, so a file with only `engine` will do."""
    from tokenmill.job.load import load_job

    log_to_stderr()
    if not is_synthetic:
        return load_job(job_file, overrides or ())
    overrides = [*(overrides or ()), f"input.path={os.devnull}"]
    try:
        return load_job(job_file, overrides)
    except InvalidJob:
        return load_job(job_file, [*overrides, f"output.path={os.devnull}"])
