"""The shape of stats.json, which docs/results.md explains. What was not measured is None."""

from typing import TypedDict


class Counts(TypedDict):
    rows: int
    error_rows: int
    prompt_tokens: int
    output_tokens: int


class Rework(TypedDict):
    """What failures and stops cost."""

    repeated_rows: int | None
    repeated_tokens: int | None
    engine_failures: int | None


class Times(TypedDict):
    wall_seconds: float | None
    startup_seconds: float | None
    generation_seconds: float | None
    idle_tail_seconds: float | None
    gpu_hours: float | None


class GaugeSummary(TypedDict):
    mean: float
    max: float


class EngineStats(TypedDict):
    peak_host_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None
    counters: dict[str, float]
    gauges: dict[str, GaugeSummary]


class ReplicaStats(Counts, Rework, EngineStats):
    replica: int
    node: str
    gpus: int
    gpu: str | None
    output_tokens_per_second: float | None
    load_seconds: float | None
    generation_seconds: float | None
    idle_tail_seconds: float | None
    engine_starts: int
    last_failure: str | None


class AttemptStats(Counts, Times, Rework):
    attempt: int
    outcome: str | None
    failure: str | None
    started_at: str | None
    output_tokens_per_second: float | None
    gpus: int | None
    replicas: list[ReplicaStats]


class ErrorStats(TypedDict):
    rows: int
    first_row: int
    first_message: str


class Distribution(TypedDict):
    mean: float
    min: float
    max: float
    p50: float
    p90: float
    p99: float


class LengthDistribution(Distribution):
    bin_width: int
    bins: list[int]


class Repeats(TypedDict):
    answers: int
    repeats: int


class Timeline(TypedDict):
    interval_seconds: float
    attempt_starts: list[float]
    generated_tokens_per_second: dict[str, list[int]]
    host_memory_bytes: list[int | None] | None
    gpu_memory_bytes: list[int | None] | None


class Stats(Counts, Times, Rework, EngineStats):
    complete: bool
    total_rows: int
    samples: int
    truncated_rows: int
    dropped_rows: int
    identical_answers: Repeats | None
    reused_tokens: int | None
    output_tokens_per_second: float | None
    prompt_tokens_per_second: float | None
    rows_per_second: float | None
    output_tokens_per_second_per_gpu: float | None
    model: str
    backend: str
    random_weights: bool
    scoring: bool
    constrained: bool
    parts: int
    data_bytes: int
    finish_reasons: dict[str, int]
    errors: dict[str, ErrorStats]
    latency_seconds: Distribution | None
    first_token_seconds: Distribution | None
    seconds_per_token: Distribution | None
    prompt_length: LengthDistribution | None
    output_length: LengthDistribution | None
    versions: dict[str, str | None] | None
    hardware: dict[str, str | int | None] | None
    attempts: list[AttemptStats]
    timeline: Timeline | None
