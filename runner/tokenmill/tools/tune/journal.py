"""Keeps the trials of a search, so that an interrupted one resumes."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenmill.inputs.dataset import open_dataset
from tokenmill.store.atomic import write_atomically
from tokenmill.tools.bench.workload import Workload
from tokenmill.tools.tune.search import Trial


class Entry(BaseModel):
    conditions: str
    trial: Trial


@dataclass(frozen=True)
class Journal:
    """A file of JSON lines, of which only those made under these conditions count."""

    path: Path
    conditions: str

    def read(self) -> list[Trial]:
        return [entry.trial for entry in self._entries() if entry.conditions == self.conditions]

    def append(self, trial: Trial) -> None:
        self._write([*self._entries(), Entry(conditions=self.conditions, trial=trial)])

    def forget(self) -> None:
        self._write([entry for entry in self._entries() if entry.conditions != self.conditions])

    def _entries(self) -> list[Entry]:
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValidationError):
                entries.append(Entry.model_validate_json(line))
        return entries

    def _write(self, entries: list[Entry]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, "".join(entry.model_dump_json() + "\n" for entry in entries))


def describe_conditions(workload: Workload, num_gpus: int) -> str:
    """All that a timing depends on, apart from the trial's settings."""
    job = workload.job.model_dump(
        mode="json", exclude={"slurm": True, "tune": True, "input": {"path"}, "output": {"path"}}
    )
    # By their bytes, as each search writes its workload afresh.
    files = [hashlib.sha256(Path(file.path).read_bytes()).hexdigest() for file in open_dataset(workload.job).files]
    facts = [job, workload.description, files, num_gpus]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
