"""What the coordinator and the ranks say to each other."""

import time
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime
from operator import add
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.cluster.placement import Place
from tokenmill.errors import TokenmillError
from tokenmill.executors.protocol import Blueprint, Setup
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import Job
from tokenmill.rollout.rollout import Rollout
from tokenmill.runtime.dispatch import Load
from tokenmill.runtime.options import Warmup
from tokenmill.store.staging import Staging

State = Literal["loading", "running", "idle", "restarting"]


@dataclass(frozen=True)
class Assignment:
    """All that a rank needs to run a replica."""

    job: Job
    setup: Setup
    blueprint: Blueprint
    layout: Layout
    rollout: Rollout | None
    place: Place
    staging: Staging
    total_rows: int
    warmup: Warmup | None
    began_at: datetime
    """When the job's first attempt began."""
    sent_at: float = field(default_factory=time.time)

    def received(self) -> "Assignment":
        """With the clock of this host set against the coordinator's."""
        return replace(self, staging=replace(self.staging, clock_lead=time.time() - self.sent_at))


@dataclass(frozen=True)
class Chunk:
    """Input rows in planned order."""

    table: pa.Table
    cost: NDArray[np.float64]
    num_sequences: int
    reserve: int
    """Ask again once fewer sequences than this are waiting to start."""


@dataclass(frozen=True)
class NoMoreRows:
    """There are no more rows for now: commit when those in hand have finished."""


@dataclass(frozen=True)
class Stop:
    """Commit what has finished, and answer with `Stopped`."""


@dataclass(frozen=True)
class Budget:
    """The most work that some rows can take."""

    rows: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Report:
    """A replica's state. Its own thread sends it, so a replica that is stuck falls silent."""

    state: State = "loading"
    num_chunks: int = 0
    """Received so far. While a chunk is on its way, the next three fields are out of date."""
    wanted_sequences: int = 0
    load: Load = field(default_factory=Load)
    is_settled: bool = False
    """Every row that it was given is committed."""
    finished_rows: int = 0
    committed_rows: int = 0
    error_rows: int = 0
    generated_tokens: int = 0
    prefill_tokens: int = 0
    budget: Budget = field(default_factory=Budget)
    finish_reasons: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Busy:
    """A sign of life from a replica that is still preparing a chunk."""


@dataclass(frozen=True)
class Notice:
    """A warning for the user, whom only rank 0 talks to."""

    text: str


@dataclass(frozen=True)
class Stopped:
    """The rank commits nothing more."""

    failure: TokenmillError | None = None


@dataclass(frozen=True)
class Interrupted:
    """The rank got a signal to stop."""


@dataclass(frozen=True)
class Ping:
    """Asks whether the coordinator is alive."""


@dataclass(frozen=True)
class Pong:
    """The coordinator's answer to `Ping`."""


@dataclass(frozen=True)
class Exit:
    """The last message: leave MPI."""

    exit_status: int
    """For every rank, as launchers differ in whose they report."""
    is_orderly: bool
    """Every rank has sent `Stopped`, and so will come to MPI_Finalize."""


ToReplica = Assignment | Chunk | NoMoreRows | Stop
ToCoordinator = Report | Busy | Notice | Stopped | Interrupted | Ping
