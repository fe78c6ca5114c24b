"""Times one run of a workload."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenmill.cluster.mpi import under_launcher
from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly
from tokenmill.launch.supervisor import supervise
from tokenmill.runtime.options import RunOptions
from tokenmill.tools.bench.workload import Workload, change

Figures = dict[str, Any]

# These keep the names and meanings that they have in stats.json.
_FIGURES = (
    *("backend", "random_weights", "rows", "samples", "error_rows", "errors", "finish_reasons"),
    *("prompt_tokens", "output_tokens", "reused_tokens", "startup_seconds", "generation_seconds"),
    *("output_tokens_per_second", "output_tokens_per_second_per_gpu", "rows_per_second"),
    *("latency_seconds", "first_token_seconds", "seconds_per_token"),
    *("peak_host_memory_bytes", "peak_gpu_memory_bytes", "counters", "gauges", "versions", "hardware"),
)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    if under_launcher():
        raise InvalidJob("bench and tune start their own ranks, on one node: run them without mpirun or srun")
    with tempfile.TemporaryDirectory(prefix="tokenmill-bench-") as folder:
        yield Path(folder)


def time_workload(workload: Workload, out: Path, settings: Mapping[str, Any] | None = None) -> Figures:
    """Run it into the new folder `out`. A run that limped to its end is a failure, as its rate would mislead."""
    job = change(workload.job, {**(settings or {}), "output.path": out})
    try:
        stats = supervise(job, RunOptions(streaming=workload.streaming, quiet=True, warmup=workload.warmup))
    except StoppedEarly:
        raise StoppedEarly("interrupted, so nothing was measured") from None
    replicas = stats["attempts"][-1]["replicas"]
    if failures := [replica["last_failure"] for replica in replicas if replica["engine_failures"]]:
        raise JobFailed(str(failures[0]))
    if len(stats["attempts"]) > 1:
        raise JobFailed("a rank was lost during the run")
    if stats["error_rows"] == stats["rows"]:
        raise JobFailed(f"every row failed ({', '.join(stats['errors'])}): `tokenmill check` says why")
    figures = {name: value for name, value in stats.items() if name in _FIGURES}
    return figures | {"replicas": len(replicas), "gpus": stats["attempts"][-1]["gpus"]}
