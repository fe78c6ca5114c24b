"""Talks to Slurm."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tokenmill.cluster.environment import clean_environment
from tokenmill.errors import InvalidJob

ACTIVE_STATES = frozenset({"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD"})
_QUERY_SECONDS = 10
_OF_ANOTHER_JOB = {"SLURM_JOB_ID", "SLURM_RESTART_COUNT", "CUDA_VISIBLE_DEVICES"}
# SBATCH_NAME in the environment overrules a script's --name. These options answer to other names.
_VARIABLES_OF_OPTION = {
    "time": ("TIMELIMIT",),
    "mem": ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"),
    "gres": ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"),
    "cpus-per-task": ("CPUS_PER_GPU",),
    "requeue": ("NO_REQUEUE",),
    "no-requeue": ("REQUEUE",),
}


def queue_script(script: Path, options: Iterable[str]) -> str:
    """Submit a batch script that has these options, and return the job's id. The shell's defaults fill in the rest."""
    unwanted = _OF_ANOTHER_JOB.union(*map(_variables_overruling, options))
    environment = {name: value for name, value in clean_environment().items() if name not in unwanted}
    try:
        reply = subprocess.run(["sbatch", "--parsable", script], env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise InvalidJob("there is no sbatch here: submit from a login node, or use `tokenmill run`") from None
    if reply.returncode:
        raise InvalidJob(f"Slurm refused the job: {reply.stderr.strip()}")
    return reply.stdout.split()[-1].partition(";")[0]


def _variables_overruling(option: str) -> list[str]:
    name = option.removeprefix("--").partition("=")[0]
    return [f"SBATCH_{suffix}" for suffix in _VARIABLES_OF_OPTION.get(name, [name.upper().replace("-", "_")])]


def job_state(job_id: str) -> str | None:
    """Such as PENDING or COMPLETED. None where Slurm cannot be reached, or has forgotten the job."""
    queries = (
        ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"],
        ["sacct", "--noheader", "--allocations", "--parsable2", "--format=State", f"--jobs={job_id}"],
    )
    # The user's default filters could hide the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    for query in queries:
        try:
            reply = subprocess.run(query, env=environment, capture_output=True, text=True, timeout=_QUERY_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return None
        if words := reply.stdout.split():
            return words[0]
    return None
