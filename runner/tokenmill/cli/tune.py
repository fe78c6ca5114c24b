"""`tokenmill tune`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides
from tokenmill.cli.bench import InputLength, OutputLength, Requests, load_job_to_time


def tune(
    job_file: JobFile,
    overrides: Overrides = None,
    requests: Requests = None,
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
    job = load_job_to_time(job_file, overrides, is_synthetic=input_len is not None)

    from rich.console import Console

    from tokenmill.tools.bench.workload import Shape
    from tokenmill.tools.tune.profile import conclusion, tabulate
    from tokenmill.tools.tune.tuner import tune_job

    profile = profile or job_file.with_suffix(".tuned.yaml")
    search = tune_job(job, Shape(requests, input_len, output_len), profile, max_trials, minutes * 60)
    Console().print(tabulate(search, job))
    print(conclusion(search, job, profile))
