"""What a running attempt tells the outside."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenmill.store.claim import folder_time
from tokenmill.store.folder import OutputFolder
from tokenmill.store.stale import retry_if_stale


class ReplicaStatus(BaseModel):
    replica: int
    node: str
    state: str
    rows: int = 0
    """Finished in this attempt."""


class Progress(BaseModel):
    rows: int
    """Of the whole job, earlier attempts included."""
    error_rows: int
    output_tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    eta_seconds: float | None = None
    replicas: list[ReplicaStatus] = []


def progress_file(out: OutputFolder, attempt: int) -> Path:
    return out.attempt(attempt) / "progress.json"


def read_progress(out: OutputFolder) -> tuple[Progress, float] | None:
    """The newest attempt's latest progress, and its age in seconds."""
    path = progress_file(out, max(out.attempt_numbers(), default=0))
    try:
        progress = Progress.model_validate_json(retry_if_stale(path.read_bytes))
        return progress, max(0.0, folder_time(out) - retry_if_stale(path.stat).st_mtime)
    except (OSError, ValidationError):
        return None
