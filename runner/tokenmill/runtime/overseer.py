"""A rank's link to whoever started it, and might start it again."""

import signal
from abc import ABC, abstractmethod
from types import FrameType

from tokenmill.runtime.outcome import Outcome


class Overseer(ABC):
    """Built first thing on every rank, as it takes over the signals. Only rank 0 calls its methods."""

    def __init__(self, started_at: float) -> None:
        self.started_at = started_at
        self.is_interrupted = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._interrupt)

    @abstractmethod
    def beat(self, committed_rows: int | None) -> None:
        """Show that the coordinator is alive. There is a count only while an attempt is under way."""

    @abstractmethod
    def wants_stop(self) -> bool: ...

    @abstractmethod
    def conclude(self, outcome: Outcome) -> int:
        """Make the outcome known, before any rank exits. Returns the status for the ranks to exit with."""

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self.is_interrupted = True
