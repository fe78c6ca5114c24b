"""The contract between the run loop and a backend."""

import sys
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling


class Setup(BaseModel):
    """All that an executor is built from. It reaches the engine's process as JSON."""

    model_config = ConfigDict(frozen=True)

    engine: Engine
    sampling: Sampling
    model: ModelFiles
    streaming: bool = False
    num_nodes: int = 1
    """The nodes that this one engine spans."""
    gpu_capability: tuple[int, int] | None = None
    """The lowest compute capability among the job's GPUs, or None where it has none."""


@dataclass(frozen=True)
class Limits:
    """What a request must keep within."""

    vocab_size: int
    max_prompt_tokens: int
    max_sequence_tokens: int
    max_batch_size: int
    """The most sequences that generate at once."""
    cache_tokens: int = sys.maxsize
    """What the KV cache holds, where that is known. It bounds the prompt but not `max_tokens`: an answer that outgrows
    the cache is an error, never a short answer."""

    def with_cache(self, tokens: int) -> "Limits":
        return replace(self, cache_tokens=tokens)


@dataclass(frozen=True)
class Blueprint:
    """What a backend can tell of an engine with no GPU and no weights, and how to start it."""

    limits: Limits
    """Upper bounds. A loaded executor's own may be lower."""
    world_size: int = 1
    """The engine's processes, each with a GPU of its own where there are GPUs."""
    mode: Literal["single", "orchestrator", "leader"] = "single"
    """No launcher; a launcher for one process, which spawns the others; or a launcher for them all."""
    wrapper: tuple[str, ...] = ()
    """A command that goes between the launcher and Python."""
    environment: dict[str, str] = field(default_factory=dict)
    dtype: str | None = None
    """The type that the model will run in, where that is not `limits.checkpoint_dtype`."""


@dataclass(frozen=True)
class ExecutorStats:
    """A snapshot. The counts of steps and tokens never fall, and liveness is judged by them."""

    steps: int = 0
    generated_tokens: int = 0
    running_sequences: int = 0
    waiting_sequences: int = 0
    """Submitted but not yet started. While there are none, the executor could take more."""
    counters: dict[str, float] = field(default_factory=dict)
    """The backend's own running totals, such as `preemptions`. They add up over replicas and attempts."""
    gauges: dict[str, float] = field(default_factory=dict)
    """The backend's own present readings, such as `kv_used_fraction`."""


class Executor(Protocol):
    """One loaded engine, built as `Class(setup)` and called from one thread.

    An exception from any method means that the engine is broken: it is restarted and its rows run again. A fault of
    one request is an error completion instead.

    In leader mode every process of the engine builds the executor. Those that do not lead (see `leads`) call only
    `close`, which serves the leader until it closes too.
    """

    @property
    def limits(self) -> Limits: ...

    def submit(self, requests: pa.RecordBatch) -> None:
        """Queue `batches.REQUESTS`, to start in this order. They are within the limits, and none is in flight."""

    def poll(self, timeout_seconds: float) -> pa.RecordBatch:
        """Work or wait until there are completions or the time is up, and return those there are.

        The batch has `batches.completion_schema`. All samples of a row come together and in order; a row that failed
        is one line. When streaming, lines with a null `finish_reason` come first, each with a sample's new tokens.
        """

    def cancel(self, rows: list[int]) -> None:
        """Forget these rows: no later poll mentions them. Unknown rows are ignored."""

    def stats(self) -> ExecutorStats: ...

    def close(self) -> None:
        """Drop what is in flight and free the GPUs. Safe to repeat."""


class Backend(Protocol):
    """A module that knows one kind of executor. Importing it imports neither torch nor tensorrt_llm."""

    def inspect(self, setup: Setup) -> Blueprint:
        """Describe the engine, or raise `InvalidJob` for a model or an option that the backend cannot honour."""

    def load(self, setup: Setup) -> Executor:
        """Build the executor, in the engine's process."""


def leads(executor: Executor) -> bool:
    """Whether this process takes the engine's requests. Only sharded executors need the attribute."""
    return bool(getattr(executor, "is_leader", True))
