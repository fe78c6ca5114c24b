"""The link between rank 0 and whoever started the ranks: the supervisor, a batch script or the user's own launcher."""

import contextlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenmill.engine_process.clock import WatchClock
from tokenmill.runtime import timeouts
from tokenmill.runtime.outcome import Outcome
from tokenmill.store.folder import OutputFolder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass(frozen=True)
class ControlFolder:
    """The files through which rank 0 is watched and stopped. A batch script's are in the output folder."""

    path: Path
    is_supervised: bool = False
    """Whether a supervisor reads the outcome and tells the user."""

    @classmethod
    def of(cls, out: OutputFolder) -> "ControlFolder":
        return cls(out.state)

    @property
    def stop_flag(self) -> Path:
        """While this file exists, a run commits what it has and stops."""
        return self.path / "stop"

    @property
    def heartbeat(self) -> Path:
        """The time of the coordinator's last beat and, once the attempt has begun, the number of committed rows."""
        return self.path / "heartbeat"

    @property
    def outcome(self) -> Path:
        return self.path / "outcome.json"

    @property
    def exit_status(self) -> Path:
        """tokenmill's own exit status, which launchers do not pass on faithfully, or the word `outage`."""
        return self.path / "exit-status"

    def beat(self, committed_rows: int | None) -> None:
        """The fields have fixed widths and are overwritten in place, so a beat with no count keeps the last one."""
        text = f"{time.time_ns():20}" + ("" if committed_rows is None else f" {committed_rows:20}")
        with contextlib.suppress(OSError), open(os.open(self.heartbeat, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(text)


class HeartbeatWatcher:
    """Holds the heartbeat's file open, so that the last beat can be read after the folder has gone."""

    def __init__(self, control: ControlFolder, stall_seconds: float, first_beat_margin: float = math.inf) -> None:
        self._file = control.heartbeat.open("a+b", buffering=0)
        self._clock, self._stall_seconds = WatchClock(), stall_seconds
        self._frozen_at = stall_seconds + first_beat_margin
        self._beat = b""

    @property
    def has_beaten(self) -> bool:
        return bool(self._beat)

    @property
    def committed_rows(self) -> int | None:
        """None until the attempt has begun."""
        return next(map(int, self._beat.split()[1:]), None)

    def is_frozen(self) -> bool:
        """Reads the latest beat. Call it every second or sooner."""
        now = self._clock.now()
        if (beat := os.pread(self._file.fileno(), 64, 0)) != self._beat:
            self._beat, self._frozen_at = beat, now + self._stall_seconds + timeouts.BACKUP_MARGIN
        return now > self._frozen_at

    def close(self) -> None:
        self._file.close()


def frozen(stall_seconds: float) -> str:
    """What every watcher says of a rank that has fallen silent."""
    return f"is frozen, silent for over {stall_seconds:g} s (engine.stall_seconds)"


def catch_signals(numbers: Iterable[int] = STOP_SIGNALS) -> list[int]:
    """From now on, these signals are only appended to the list."""
    received: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: received.append(number))
    return received


def announce(outcome: Outcome, control: ControlFolder | None) -> int:
    """Make the outcome known, before any rank exits. Returns the status for the ranks to exit with."""
    if control and control.is_supervised:
        with contextlib.suppress(OSError):
            control.outcome.write_text(json.dumps(vars(outcome)))
        return 0  # any other status makes a launcher complain
    if control and (outcome.is_final or outcome.is_outage):
        with contextlib.suppress(OSError):
            control.exit_status.write_text("outage\n" if outcome.is_outage else f"{outcome.exit_status}\n")
    with contextlib.suppress(OSError):
        if outcome.summary:
            print(outcome.summary, flush=True)
        if outcome.message:
            print(f"tokenmill: {outcome.message}", file=sys.stderr, flush=True)
    return outcome.exit_status
