"""The attempts on an output folder: what each one recorded, beside what its parts hold."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tokenmill.stats.recorder import ReplicaRecord
from tokenmill.store.attempt import RECORD_FILE, AttemptRecord
from tokenmill.store.folder import OutputFolder
from tokenmill.store.scan import Contribution, PartScan
from tokenmill.store.stale import retry_if_stale

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class AttemptHistory:
    number: int
    record: AttemptRecord | None
    """None where only the parts are left."""
    replicas: list[ReplicaRecord]
    contributions: dict[int, Contribution]
    """By rank."""

    @property
    def num_gpus(self) -> int:
        return sum(replica.num_gpus for replica in self.replicas)

    @property
    def began_at(self) -> float | None:
        return min(filter(None, (replica.began_at for replica in self.replicas)), default=None)

    @property
    def last_commit_at(self) -> float | None:
        return max((each.last_commit_at for each in self.contributions.values()), default=None)

    @property
    def wall_seconds(self) -> float | None:
        """An attempt that was killed lasted until its last sign of life."""
        if not self.record:
            return None
        signs = (self.record.started_at, self.last_commit_at or 0, *(each.last_seen_at for each in self.replicas))
        return (self.record.ended_at or max(signs)) - self.record.started_at

    @property
    def startup_seconds(self) -> float | None:
        return seconds_between(self.record.started_at if self.record else None, self.began_at)

    @property
    def generation_seconds(self) -> float | None:
        return seconds_between(self.began_at, self.last_commit_at)


def read_history(out: OutputFolder, scan: PartScan) -> list[AttemptHistory]:
    contributions: dict[int, dict[int, Contribution]] = {number: {} for number in out.attempt_numbers()}
    for (number, rank), contribution in scan.contributions.items():
        contributions.setdefault(number, {})[rank] = contribution
    history = []
    for number in sorted(contributions):
        record = _read(out.attempt(number) / RECORD_FILE, AttemptRecord)
        if record or contributions[number]:
            replicas = filter(None, (_read(path, ReplicaRecord) for path in out.attempt(number).glob("rank-*.json")))
            by_number = sorted(replicas, key=lambda each: each.replica)
            history.append(AttemptHistory(number, record, by_number, contributions[number]))
    return history


def seconds_between(start: float | None, end: float | None) -> float | None:
    """The two may come from different hosts, whose clocks are matched only roughly, so the order is not sure."""
    return None if start is None or end is None else max(0.0, end - start)


def _read(path: Path, kind: type[Record]) -> Record | None:
    with suppress(FileNotFoundError, ValidationError):  # a crash of the machine may have lost it
        return kind.model_validate_json(retry_if_stale(path.read_bytes))
    return None
