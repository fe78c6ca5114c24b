"""How far a job has come, as seen from any node."""

from typing import Any

from tokenmill.cluster.slurm import job_state
from tokenmill.report.format import counted, duration, number, percent, printable
from tokenmill.stats.compile import compile_stats
from tokenmill.store.claim import live_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, read_manifest
from tokenmill.store.progress import read_progress

Status = dict[str, Any]
_STALE_SECONDS = 30
_REPLICAS_LISTED = 32


def read_status(out: OutputFolder) -> Status:
    """A running job is taken at its word. Of any other, the parts are counted."""
    owner = live_owner(out)
    job_id_file = out.slurm / "job_id"
    job_id = (owner and owner.slurm_job_id) or (job_id_file.read_text().strip() if job_id_file.exists() else None)
    status: Status = {
        "state": "starting" if owner else "not_started",
        **dict.fromkeys(("rows", "total_rows", "error_rows", "output_tokens_per_second", "eta_seconds")),
        "attempt": max(out.attempt_numbers(), default=None),
        "failure": None,
        "age_seconds": None,
        "replicas": [],
        "slurm": {"job_id": job_id, "state": job_state(job_id)} if job_id else None,
    }
    if (owner or job_id) and not out.manifest.exists():
        return status
    manifest = read_manifest(out)
    status["total_rows"] = manifest.num_rows
    if owner and (published := read_progress(out)):
        progress, age = published
        return status | progress.model_dump() | {"state": "running", "age_seconds": age}
    return status | _from_parts(out, manifest) | ({"state": "starting"} if owner else {})


def format_status(status: Status) -> str:
    lines = {"State": status["state"].replace("_", " ")}
    if status["attempt"]:
        lines["State"] += f" (attempt {status['attempt']})"
    if (status["age_seconds"] or 0) > _STALE_SECONDS:
        lines["State"] += f", but silent for {duration(status['age_seconds'])}"
    if status["failure"]:
        lines["Cause"] = printable(status["failure"], 400)
    if status["rows"] is not None:
        rows, total = status["rows"], status["total_rows"]
        lines["Rows"] = f"{number(rows)} of {number(total)} ({percent(rows / total)})"
        lines["Errors"] = counted(status["error_rows"], "row")
    if status["output_tokens_per_second"]:
        lines["Rate"] = f"{number(status['output_tokens_per_second'])} output tokens/s"
    if status["eta_seconds"]:
        lines["ETA"] = duration(status["eta_seconds"]) + ("" if status["state"] == "running" else " once resumed")
    if slurm := status["slurm"]:
        lines["Slurm"] = f"job {slurm['job_id']}, {slurm['state'] or 'state unknown'}"
    return "\n".join([*(f"{name:<7} {text}" for name, text in lines.items()), *_replica_lines(status["replicas"])])


def _from_parts(out: OutputFolder, manifest: Manifest) -> Status:
    scan = manifest.scan(out.parts(), check_bytes=0)
    stats = compile_stats(out, manifest, scan)
    last = stats["attempts"][-1] if stats["attempts"] else {"outcome": None, "failure": None, "replicas": []}
    state = "complete" if stats["complete"] else last["outcome"] if last["outcome"] != "complete" else None
    rows_left = stats["total_rows"] - stats["rows"]
    return {
        "state": state or "incomplete",
        **{name: stats[name] for name in ("rows", "error_rows", "output_tokens_per_second")},
        "eta_seconds": rows_left / stats["rows_per_second"] if stats["rows_per_second"] else None,
        "failure": last["failure"],
        "replicas": [
            {"replica": each["replica"], "node": each["node"], "state": "ended", "rows": each["rows"]}
            for each in last["replicas"]
        ],
    }


def _replica_lines(replicas: list[Status]) -> list[str]:
    """Of very many replicas, those in the commonest state are only counted."""
    if not replicas:
        return []
    states = [each["state"] for each in replicas]
    usual = max(set(states), key=states.count) if len(replicas) > _REPLICAS_LISTED else None
    table = [("Replica", "Node", "State", "Rows")]
    table += [(str(r["replica"]), r["node"], r["state"], number(r["rows"])) for r in replicas if r["state"] != usual]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table] if len(table) > 1 else []
    return ["", *lines, *([f"{counted(states.count(usual), 'replica')}: {usual}"] if usual else [])]
