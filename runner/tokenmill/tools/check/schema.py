"""What `tokenmill check --json` prints. Totals are for the whole input, scaled up where only a sample was examined."""

from typing import TypedDict, final

from tokenmill.executors.builtin.fit import Fit


class PlacementFindings(TypedDict):
    where: str
    gpus_per_replica: int
    mode: str
    replicas: list[dict[str, list[str]]]
    """Each replica's GPUs, by node."""
    gpus: int
    unused_gpus: int


class JobFindings(TypedDict):
    rows: int
    files: int
    model: str
    backend: str
    backend_reason: str
    context_tokens: int
    eos_ids: list[int]
    placement: PlacementFindings
    fit: Fit | None
    warnings: list[str]
    output_problem: str | None


class PromptColumns(TypedDict):
    kind: str
    columns: list[str]


class FirstPrompt(TypedDict):
    row: int
    ids: list[int]
    text: str | None


class ErrorExamples(TypedDict):
    rows: int
    examples: dict[int, str]


class TimeEstimate(TypedDict):
    output_tokens_per_second_per_gpu: float
    max_gpu_hours: float
    gpu_hours_at_benchmark_lengths: float | None
    max_wall_hours: float


@final
class PromptFindings(JobFindings):
    examined_rows: int
    prompt: PromptColumns
    first_prompt: FirstPrompt | None
    prompt_lengths: dict[str, int] | None
    error_rows: int
    errors: dict[str, ErrorExamples]
    signs: dict[str, int]
    shared_prefill: dict[str, float]
    truncated_rows: int
    prompt_tokens: int
    max_output_tokens: int
    max_disk_bytes: int
    free_disk_bytes: int
    time: TimeEstimate | None


class RolloutDescription(TypedDict):
    function: str
    files: list[str]
    input_columns: list[str]
    options: list[str]
    record: dict[str, str]


@final
class RolloutFindings(JobFindings):
    """A rollout's prompts are not known until it runs."""

    rollout: RolloutDescription


Findings = PromptFindings | RolloutFindings
