"""A rank that the supervisor started, and the files through which they talk.

python -m tokenmill.launch.supervised SCRATCH
"""

import contextlib
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tokenmill.errors import StoppedEarly
from tokenmill.job.load import load_job
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome
from tokenmill.runtime.overseer import Overseer


class Orders(BaseModel):
    options: RunOptions
    started_at: float


@dataclass(frozen=True)
class Desk:
    """In the ranks' private scratch folder. The supervisor makes the files, and keeps open those that it reads."""

    folder: Path

    @property
    def job(self) -> Path:
        return self.folder / "job.yaml"

    @property
    def orders(self) -> Path:
        return self.folder / "orders.json"

    @property
    def stop_flag(self) -> Path:
        return self.folder / "stop"

    @property
    def heartbeat(self) -> Path:
        """The number of beats and, once the attempt has begun, of committed rows."""
        return self.folder / "heartbeat"

    @property
    def outcome(self) -> Path:
        return self.folder / "outcome.json"


class Supervised(Overseer):
    def __init__(self, desk: Desk, started_at: float) -> None:
        super().__init__(started_at)
        self._desk = desk
        self._num_beats, self._committed_rows = 0, -1
        # When a rank dies, MPICH's launcher sends the others SIGINT and then this, which would dump their cores.
        signal.signal(signal.SIGQUIT, lambda *_: os._exit(StoppedEarly.exit_status))

    def beat(self, committed_rows: int | None) -> None:
        self._num_beats += 1
        self._committed_rows = self._committed_rows if committed_rows is None else committed_rows
        with contextlib.suppress(OSError), self._desk.heartbeat.open("r+") as file:
            file.write(f"{self._num_beats:20} {self._committed_rows:20}")

    def wants_stop(self) -> bool:
        return self._desk.stop_flag.exists()

    def conclude(self, outcome: Outcome) -> int:
        with contextlib.suppress(OSError):
            self._desk.outcome.write_text(outcome.model_dump_json(), encoding="utf-8")
        return 0  # any other status makes a launcher complain


def main(desk: Desk) -> None:
    orders = Orders.model_validate_json(desk.orders.read_bytes())
    overseer = Supervised(desk, orders.started_at)

    from tokenmill.runtime.rank import run_rank  # slow, so not before the signals are taken over

    run_rank(load_job(desk.job), orders.options, overseer)


if __name__ == "__main__":
    main(Desk(Path(sys.argv[1])))
