"""A clock for time-outs on other processes."""

import time

_LONGEST_STEP_SECONDS = 2.0


class WatchClock:
    """Advances by at most two seconds between two readings, so time in which its reader was suspended is left out.

    A process that wakes from a suspension, as when a scheduler stops and resumes a whole job, must not find that
    everyone else has been silent.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        read_before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - read_before, _LONGEST_STEP_SECONDS)
        return self._seconds
