"""How a run ended, in a form that can pass from rank 0 to whoever started it."""

import logging
from dataclasses import dataclass

from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, StorageUnreachable, TokenmillError, TooManyErrorRows
from tokenmill.stats.schema import (
    Stats,
)

log = logging.getLogger(__name__)

_ERRORS = {error.exit_status: error for error in (JobFailed, InvalidJob, TooManyErrorRows, StoppedEarly)}


def as_failure(error: Exception) -> TokenmillError:
    """What to tell the user. Only a fault of our own gets a traceback."""
    if isinstance(error, TokenmillError):
        return error
    if not isinstance(error, OSError | MemoryError):
        log.error("an unexpected error", exc_info=error)
    return JobFailed(f"{type(error).__name__}: {error}")


@dataclass
class Outcome:
    exit_status: int = 0
    message: str = ""
    stats: Stats | None = None
    summary: str = ""
    is_final: bool = True
    """False if ranks were lost, so that a fresh start might do better, or if a later attempt has taken over."""
    is_outage: bool = False
    """Whether storage did not answer, so that a later start might do better."""
    was_signalled: bool = False
    """Whether the supervisor took a stop signal. One that comes as the ranks end leaves no other trace."""

    @classmethod
    def of(
        cls, error: TokenmillError | None, stats: Stats | None = None, summary: str = "", *, is_final: bool = True
    ) -> "Outcome":
        is_outage = isinstance(error, StorageUnreachable)
        status = error.exit_status if error else 0
        return cls(status, str(error or ""), stats, summary, is_final and not is_outage, is_outage)

    def unwrap(self) -> Stats:
        """The stats of a job that went well. Any other outcome is raised."""
        if self.exit_status:
            raise _ERRORS[self.exit_status](self.message, self.stats)
        assert self.stats is not None
        return self.stats
