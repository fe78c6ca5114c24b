"""`tokenmill bench`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides
from tokenmill.cli.logs import log_to_stderr
from tokenmill.errors import InvalidJob, JobFailed

if TYPE_CHECKING:
    from tokenmill.job.spec import Job

Requests = Annotated[int | None, typer.Option(min=1, help="Rows to time. By default, enough to fill the engines.")]
InputLength = Annotated[int | None, typer.Option(min=1, help="Time random prompts of this many tokens, not the input.")]
OutputLength = Annotated[int | None, typer.Option(min=1, help="Generate exactly this many tokens, past any EOS.")]


def bench(
    job_file: JobFile,
    overrides: Overrides = None,
    requests: Requests = None,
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
    job = load_job_to_time(job_file, overrides, is_synthetic=input_len is not None)

    from rich.console import Console

    from tokenmill.tools.bench.report import benchmark, check_new_file, tabulate, write_report
    from tokenmill.tools.bench.workload import Shape

    if report:
        check_new_file(report, job, "--report")
    figures = benchmark(job, Shape(requests, input_len, output_len, streaming), against or ())
    Console().print(tabulate(figures))
    if report:
        write_report(figures, report)
    if failed := [other for other in figures["against"] if "error" in other]:
        raise JobFailed("\n".join(f"--against {other['backend']}: {other['error']}" for other in failed))


def load_job_to_time(job_file: Path, overrides: list[str] | None, *, is_synthetic: bool) -> "Job":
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
