"""What a rank and its rollout worker say to each other."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter

from tokenmill.rollout.source import Source


class WorkerSetup(BaseModel):
    """The first message to a worker."""

    kind: Literal["setup"] = "setup"
    source: Source
    options: list[str]
    """Those that a call may have."""
    timeout_seconds: float
    max_calls: int


class StartRows(BaseModel):
    """Comes with a batch of their columns."""

    kind: Literal["start"] = "start"
    rows: list[int]


class CallAnswers(BaseModel):
    kind: Literal["answers"] = "answers"
    answers: list[tuple[int, str]]
    """Each call's ticket, and its results as JSON."""


class WorkerLoaded(BaseModel):
    """Comes with an empty batch of records, for its schema."""

    kind: Literal["loaded"] = "loaded"


class Refused(BaseModel):
    """The function cannot be imported, or is no rollout."""

    kind: Literal["refused"] = "refused"
    cause: str


class ModelCall(NamedTuple):
    ticket: int
    row: int
    place: str
    """In the row's own order: `2` is its third call, and `1.0` the first call of its second task."""
    cells: dict[str, str]
    """The prompt and the options, each as JSON."""


class RowEnding(NamedTuple):
    row: int
    num_records: int = 0
    error_code: str | None = None
    error: str | None = None


class Update(BaseModel):
    """Comes with the records of the rows that ended. A worker that is stuck sends none, not even empty ones."""

    kind: Literal["update"] = "update"
    calls: list[ModelCall]
    endings: list[RowEnding]
    num_handled: int
    """The `StartRows` and `CallAnswers` on which the functions have had their chance to act."""
    needs_restart: bool
    """Some code of a row that has ended cannot be stopped in any other way."""


WorkerMessage = WorkerSetup | StartRows | CallAnswers | WorkerLoaded | Refused | Update
WORKER_MESSAGE: TypeAdapter[WorkerMessage] = TypeAdapter(Annotated[WorkerMessage, Field(discriminator="kind")])
