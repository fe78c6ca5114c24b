"""The little that `CallExecutor` needs of an engine."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tokenmill.errors import ErrorCode
from tokenmill.executors.calls.call import Call
from tokenmill.executors.protocol import ExecutorStats
from tokenmill.job.sampling import Sampling


@dataclass(frozen=True)
class Reply:
    """What is new of a call. One with neither answers nor an error only shows that the call is running."""

    call_id: int
    answers: list[dict[str, Any]] = field(default_factory=list)
    """One for each beam, keyed by completion column. A list continues that of the earlier replies. Give a
    `finish_reason` here only where the tokens do not show it."""
    finish_reason: Literal["stop", "length"] | None = None
    num_steps: int = 0
    """Of a finished call. For beams it is the only sign of how far the search went."""
    error: str | None = None
    is_rows_fault: bool = False
    """Whether the error is about this call alone, and not a failed forward pass that it happened to be in."""
    error_code: ErrorCode = ErrorCode.REJECTED
    """For such a fault of the row."""


class Runtime(Protocol):
    """A loaded engine. It starts calls in order, and raises once it is broken."""

    has_min_tokens: bool
    """Whether it holds back every ending id for just `min_tokens`. If not, such an answer takes two calls."""

    def values_out_of_range(self, sampling: Sampling) -> dict[str, str]:
        """The options of a row that the engine would take for something else, and why."""

    def start(self, call: Call) -> None: ...

    def wait(self, timeout_seconds: float) -> list[Reply]:
        """The replies so far, or the first to come. They may still mention a cancelled call."""

    def cancel(self, call_id: int) -> None: ...

    def stats(self) -> ExecutorStats:
        """`CallExecutor` counts the waiting sequences, and the generated tokens as far as replies show them."""

    def close(self) -> None: ...
