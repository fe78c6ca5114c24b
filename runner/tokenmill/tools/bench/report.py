"""Runs a benchmark, and puts its figures in a report and a table."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, TokenmillError
from tokenmill.executors.backends import BACKENDS
from tokenmill.job.spec import Job
from tokenmill.report.format import UNMEASURED, duration, number, size
from tokenmill.runtime.resolve import resolve
from tokenmill.store.redact import redact
from tokenmill.tools.bench.against import TOOLS, OtherTool
from tokenmill.tools.bench.timing import Figures, scratch_folder, time_workload
from tokenmill.tools.bench.workload import WorkloadShape, change, make_workload

log = logging.getLogger(__name__)

BenchReport = dict[str, Any]


def benchmark(job: Job, shape: WorkloadShape, against: Sequence[str] = ()) -> BenchReport:
    """Our figures are at the top level. A comparison that fails has an `error`, and costs none of the others."""
    with scratch_folder() as scratch:
        workload = make_workload(job, shape, scratch)
        tools = {}
        for name in against:
            if name in TOOLS:
                tools[name] = OtherTool(name, workload)
            elif name in BACKENDS or ":" in name:
                resolve(change(workload.job, {"engine.backend": name}))
            else:
                raise InvalidJob(
                    f"--against {name}: choose from {', '.join(sorted({*BACKENDS, *TOOLS}))}, or module:Class"
                )

        log.info("timing %s requests", number(workload.description["requests"]))
        ours = time_workload(workload, scratch / "ours")
        others = []
        for index, name in enumerate(against):
            log.info("timing %s on the same requests", name)
            try:
                if name in tools:
                    theirs = tools[name].time(scratch / "ours", scratch / str(index))
                else:
                    theirs = time_workload(workload, scratch / str(index), {"engine.backend": name})
                others.append(theirs | {"ratio": _ratio(ours, theirs)})
            except StoppedEarly:
                raise
            except TokenmillError as error:
                others.append({"backend": name, "error": str(error)})
    settings = workload.job.model_dump(mode="json", include={"engine", "sampling", "replicas", "plan"})
    described = workload.description | {"streaming": workload.streaming}
    return dict(redact({"model": job.engine.model, "workload": described, **ours, "against": others, "job": settings}))


def _ratio(ours: Figures, theirs: Figures) -> float | None:
    """Per GPU where there are GPUs, as the other tools run one replica."""
    name = "output_tokens_per_second_per_gpu" if ours["gpus"] and theirs["gpus"] else "output_tokens_per_second"
    return ours[name] / theirs[name] if theirs[name] else None


def check_new_file(path: Path, job: Job, option: str) -> None:
    if os.path.lexists(path):
        raise InvalidJob(f"{option}: {path} exists, and is never overwritten: choose another name")
    check_writable(path, job, option)


def check_writable(path: Path, job: Job, option: str) -> None:
    if path.resolve().is_relative_to(job.output.path.resolve()):
        raise InvalidJob(f"{option}: {path} is in the job's output folder, which is only for its results")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidJob(f"{option}: cannot write in {folder}")


def write_report(report: BenchReport, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            print(json.dumps(report, indent=1), file=file)
    except OSError as error:
        raise JobFailed(f"--report: cannot write {path}: {error.strerror}") from error


def _percentiles(figures: dict[str, float] | None) -> str:
    return " / ".join(duration(figures[name]) for name in ("p50", "p90", "p99")) if figures else UNMEASURED


_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "output_tokens_per_second": ("Output tokens/s", number),
    "output_tokens_per_second_per_gpu": ("  per GPU", number),
    "ratio": ("Ours over theirs", lambda ratio: UNMEASURED if ratio is None else f"{ratio:.2f}x"),
    "rows_per_second": ("Rows/s", number),
    "rows": ("Rows", number),
    "error_rows": ("  of them errors", number),
    "prompt_tokens": ("Prompt tokens", number),
    "reused_tokens": ("  of them reused", number),
    "output_tokens": ("Output tokens", number),
    "generation_seconds": ("Generation", duration),
    "startup_seconds": ("Start-up, off the clock", duration),
    "latency_seconds": ("Latency p50 / p90 / p99", _percentiles),
    "first_token_seconds": ("First token", _percentiles),
    "seconds_per_token": ("Each further token", _percentiles),
    "replicas": ("Replicas", number),
    "gpus": ("GPUs", number),
    "peak_gpu_memory_bytes": ("Peak GPU memory", size),
    "peak_host_memory_bytes": ("Peak host memory", size),
}


def tabulate(report: BenchReport) -> Table:
    columns = [report, *(other for other in report["against"] if "error" not in other)]
    table = Table("", box=None, caption="The weights were random." if report["random_weights"] else None)
    for figures in columns:
        table.add_column(Text(figures["backend"]), justify="right", overflow="fold")
    for name, (label, word) in _LINES.items():
        if any(figures.get(name) is not None for figures in columns):
            table.add_row(label, *(word(figures.get(name)) for figures in columns))
    return table
