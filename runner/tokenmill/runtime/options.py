"""How one run of a job goes, apart from what the job file says."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Warmup:
    """Requests of random ids, which seed no prefix cache. They are neither timed nor recorded."""

    rows: int
    prompt_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class RunOptions:
    overwrite: bool = False
    retry_errors: bool = False
    streaming: bool = False
    """Have the executors stream their tokens, to time them doing so."""
    quiet: bool = False
    """Show only warnings."""
    warmup: Warmup | None = None
    """What each replica runs first. No row is handed out until all have."""
    started_at: float = field(default_factory=time.time)
    """The start-up time counts from here."""
