"""How a job can fail, with its exit status, and how a row can, with its `error_code`."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar, Literal


class TokenmillError(Exception):
    """A failure whose message is written for the user, so it is shown without a traceback."""

    exit_status: ClassVar[int] = 1

    def __init__(self, message: str, stats: Mapping[str, Any] | None = None) -> None:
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


class StorageUnreachable(StoppedEarly):
    """A store or a file system does not answer, which may pass. The job stops, to be continued."""


class ErrorCode(str, Enum):
    """The `error_code` of an error row, and whose fault it is.

    A row's fault says nothing about the engine's health. A user's executor may give other codes, which count as the
    engine's.
    """

    # Found before the row reaches an engine.
    NULL_PROMPT = "null_prompt", "row"
    EMPTY_PROMPT = "empty_prompt", "row"
    BAD_TOKEN_ID = "bad_token_id", "row"
    BAD_ATTENTION_MASK = "bad_attention_mask", "row"
    PROMPT_TOO_LONG = "prompt_too_long", "row"
    ROW_TOO_LARGE = "row_too_large", "row"
    BAD_TEXT = "bad_text", "row"
    BAD_PROMPT = "bad_prompt", "row"
    BAD_MESSAGES = "bad_messages", "row"
    TEMPLATE_ERROR = "template_error", "row"
    BAD_OPTION = "bad_option", "row"
    BAD_ANSWER = "bad_answer", "row"
    # Found by running it.
    REJECTED = "rejected", "row"
    KV_CACHE_TOO_SMALL = "kv_cache_too_small", "row"
    CONSTRAINT_FAILED = "constraint_failed", "row"
    TOO_FEW_BEAMS = "too_few_beams", "row"
    TIMEOUT = "timeout", "row"
    ENGINE_CRASH = "engine_crash", "row"
    NO_TOKEN = "no_token", "engine"
    # Of a rollout's function.
    ROLLOUT_ERROR = "rollout_error", "row"
    BAD_RECORD = "bad_record", "row"
    ROLLOUT_TIMEOUT = "rollout_timeout", "row"
    TOO_MANY_CALLS = "too_many_calls", "row"
    ROLLOUT_CRASH = "rollout_crash", "row"

    fault: Literal["row", "engine"]

    def __new__(cls, code: str, fault: Literal["row", "engine"]) -> "ErrorCode":
        member = str.__new__(cls, code)
        member._value_, member.fault = code, fault
        return member

    def __str__(self) -> str:
        return str(self.value)


ROW_FAULTS = tuple(str(code) for code in ErrorCode if code.fault == "row")
