"""`tokenmill check`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides
from tokenmill.errors import InvalidJob, TooManyErrorRows


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    rate: Annotated[float | None, typer.Option(min=1e-6, help="Output tokens/s of one GPU, for GPU-hours.")] = None,
    bench: Annotated[Path | None, typer.Option(metavar="FILE", help="Take the rate from a bench report.")] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Rows to examine. By default all ids, or 50,000 texts.")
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

    findings = check_job(job, Rate.from_report(bench) if bench else Rate(rate) if rate else None, sample)
    print(json.dumps(findings, indent=1) if as_json else describe(findings))
    if findings.get("error_rows", 0) > job.max_error_rate * findings["rows"]:
        raise TooManyErrorRows(f"more rows would fail than max_error_rate ({job.max_error_rate:g}) allows")
