"""The ways a job can end other than well, each with its exit status."""

from typing import Any, ClassVar


class TokenmillError(Exception):
    """A failure whose message is written for the user, so it is shown without a traceback."""

    exit_status: ClassVar[int] = 1

    def __init__(self, message: str, stats: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.stats = stats


class JobFailed(TokenmillError):
    """The job could not finish. What it committed is safe."""


class InvalidJob(TokenmillError):
    """The job file, its input or its model is wrong, and running it again would not help."""

    exit_status = 2


class TooManyErrorRows(TokenmillError):
    """Every row is there, but more are error rows than `max_error_rate` allows."""

    exit_status = 3


class StoppedEarly(TokenmillError):
    """The job was asked to stop. The same command resumes it."""

    exit_status = 75
