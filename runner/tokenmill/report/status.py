"""How far a job has come, as seen from any node."""

from pydantic import BaseModel

from tokenmill.cluster.slurm import job_state
from tokenmill.report.format import counted, duration, number, percent, printable
from tokenmill.stats.compile import compile_stats
from tokenmill.store.claim import live_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import read_manifest
from tokenmill.store.progress import ReplicaStatus, read_progress

_STALE_SECONDS = 30
_REPLICAS_LISTED = 32


class SlurmStatus(BaseModel):
    job_id: str
    state: str | None


class Status(BaseModel):
    """What `tokenmill status --json` prints."""

    state: str
    rows: int | None = None
    total_rows: int | None = None
    error_rows: int | None = None
    output_tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    eta_seconds: float | None = None
    attempt: int | None
    failure: str | None = None
    age_seconds: float | None = None
    replicas: list[ReplicaStatus] = []
    slurm: SlurmStatus | None


def read_status(out: OutputFolder) -> Status:
    """A running job's figures are those that it published. Of any other, the parts are counted."""
    owner = live_owner(out)
    job_id_file = out.slurm / "job_id"
    job_id = (owner and owner.slurm_job_id) or (job_id_file.read_text().strip() if job_id_file.exists() else None)
    status = Status(
        state="starting" if owner else "not_started",
        attempt=max(out.attempt_numbers(), default=None),
        slurm=SlurmStatus(job_id=job_id, state=job_state(job_id)) if job_id else None,
    )
    if (owner or job_id) and not out.manifest.exists():
        return status
    manifest = read_manifest(out)
    status.total_rows = manifest.num_rows
    if owner and (published := read_progress(out)):
        progress, age = published
        return status.model_copy(update={**dict(progress), "state": "running", "age_seconds": age})
    stats = compile_stats(out, manifest, manifest.scan(out.parts(), check_bytes=0))
    status.rows, status.error_rows = stats["rows"], stats["error_rows"]
    status.output_tokens_per_second = stats["output_tokens_per_second"]
    if rate := stats["rows_per_second"]:
        status.eta_seconds = (stats["total_rows"] - stats["rows"]) / rate
    outcome = None
    for last in stats["attempts"][-1:]:
        outcome, status.failure = last["outcome"], last["failure"]
        status.replicas = [
            ReplicaStatus(replica=each["replica"], node=each["node"], state="ended", rows=each["rows"])
            for each in last["replicas"]
        ]
    if not owner:
        # A job can have every row and still have failed, if a file changed under it.
        is_complete = stats["complete"] and (outcome != "failed" or out.success.exists())
        status.state = "complete" if is_complete else outcome if outcome and outcome != "complete" else "incomplete"
    return status


def format_status(status: Status) -> str:
    lines = {"State": status.state.replace("_", " ")}
    if status.attempt:
        lines["State"] += f" (attempt {status.attempt})"
    if (status.age_seconds or 0) > _STALE_SECONDS:
        lines["State"] += f", but silent for {duration(status.age_seconds)}"
    if status.failure:
        lines["Cause"] = printable(status.failure, 400)
    if (rows := status.rows) is not None and (total := status.total_rows):
        lines["Rows"] = f"{number(rows)} of {number(total)} ({percent(rows / total)})"
        lines["Errors"] = counted(status.error_rows or 0, "row")
    if status.output_tokens_per_second:
        lines["Rate"] = f"{number(status.output_tokens_per_second)} output tokens/s"
    if status.eta_seconds:
        lines["ETA"] = duration(status.eta_seconds) + ("" if status.state == "running" else " once resumed")
    if slurm := status.slurm:
        lines["Slurm"] = f"job {slurm.job_id}, {slurm.state or 'state unknown'}"
    return "\n".join([*(f"{name:<7} {text}" for name, text in lines.items()), *_replica_lines(status.replicas)])


def _replica_lines(replicas: list[ReplicaStatus]) -> list[str]:
    """Of very many replicas, those in the commonest state are only counted."""
    if not replicas:
        return []
    states = [each.state for each in replicas]
    usual = max(set(states), key=states.count) if len(replicas) > _REPLICAS_LISTED else None
    table = [("Replica", "Node", "State", "Rows")]
    table += [(str(r.replica), r.node, r.state, number(r.rows)) for r in replicas if r.state != usual]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table] if len(table) > 1 else []
    return ["", *lines, *([f"{counted(states.count(usual), 'replica')}: {usual}"] if usual else [])]
