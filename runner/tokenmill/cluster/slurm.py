"""Talks to Slurm."""

import subprocess
from pathlib import Path

from tokenmill.cluster.environment import clean_environment
from tokenmill.errors import InvalidJob

ACTIVE_STATES = frozenset({"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD"})
_QUERY_SECONDS = 10


def queue_script(script: Path) -> str:
    """Submit a batch script, and return the job's id."""
    # Submitted from inside another job, this one must not inherit that job's traits.
    environment = {name: value for name, value in clean_environment().items() if name != "SLURM_JOB_ID"}
    environment.pop("SLURM_RESTART_COUNT", None)
    try:
        reply = subprocess.run(["sbatch", "--parsable", script], env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise InvalidJob("there is no sbatch here: submit from a login node, or use `tokenmill run`") from None
    if reply.returncode:
        raise InvalidJob(f"Slurm refused the job: {reply.stderr.strip()}")
    return reply.stdout.split()[-1].partition(";")[0]


def job_state(job_id: str) -> str | None:
    """Such as PENDING or COMPLETED. None where Slurm cannot be reached, or has forgotten the job."""
    queries = (
        ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"],
        ["sacct", "--noheader", "--allocations", "--parsable2", "--format=State", f"--jobs={job_id}"],
    )
    for query in queries:
        try:
            words = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS).stdout.split()
        except (OSError, subprocess.TimeoutExpired):
            return None
        if words:
            return words[0]
    return None
