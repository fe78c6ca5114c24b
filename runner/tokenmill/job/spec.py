"""The job as a whole."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from tokenmill.job.engine import Engine
from tokenmill.job.io import Input, Output, PromptSettings, ResultSettings
from tokenmill.job.sampling import Sampling
from tokenmill.job.section import Effect, Section
from tokenmill.job.slurm import Slurm
from tokenmill.job.tune import Tune

_SCORING_OPTIONS = {"logprobs", "top_logprobs", "tempered_logprobs", "keep_stop", "timeout_seconds"}


class RowSettings(Section):
    """The part of a job that turns a row into its results. It names no input file and no output folder."""

    input: PromptSettings = PromptSettings()
    output: ResultSettings = ResultSettings()
    engine: Engine
    sampling: Sampling = Sampling()
    rollout: Annotated[str | None, Effect.RESOLVED] = None
    """An async function that runs for each row, as `file.py:function` or `module:function`: see rollouts.md."""

    @property
    def engine_sampling(self) -> Sampling:
        """What the engine is loaded with."""
        if self.input.answer is None:
            return self.sampling
        return self.sampling.for_scoring().model_copy(update={"max_tokens": 0})

    @model_validator(mode="after")
    def _refuse_decoding_of_given_answers(self) -> "RowSettings":
        if self.input.answer is None:
            return self
        allowed = _SCORING_OPTIONS | ({"temperature"} if self.sampling.tempered_logprobs else set())
        for name in sorted(Sampling.model_fields.keys() - allowed - {"columns"}):
            if self.sampling.uses(name):
                raise ValueError(f"sampling.{name}: remove it, as it has no bearing on the scores of input.answer")
        if "keep_stop" in self.sampling.columns:
            raise ValueError("sampling.keep_stop cannot come from a column with input.answer")
        return self

    @field_validator("rollout")
    @classmethod
    def _check_rollout(cls, rollout: str | None) -> str | None:
        if rollout is not None and not re.fullmatch(r"(.+\.(py|json)|\w+(\.\w+)*):\w+", rollout):
            raise ValueError("should be file.py:function or module:function")
        return rollout

    @model_validator(mode="after")
    def _refuse_what_a_rollout_decides(self) -> "RowSettings":
        if self.rollout is None:
            return self
        for name in ("column", "template", "answer", "pad_id"):
            if self.input.uses(name):
                raise ValueError(f"input.{name}: remove it, as a rollout makes its own prompts from the row")
        for name in ("text", "include_prompt", "messages"):
            if self.output.uses(name):
                raise ValueError(f"output.{name}: remove it, as a rollout's results are what its function returns")
        for section, columns in (("sampling", self.sampling.columns), ("input.chat_options", self.input.chat_columns)):
            for name, column in columns.items():
                raise ValueError(f"{section}.{name}: a rollout passes it to its calls, as in {name}=row[{column!r}]")
        return self


class Job(RowSettings):
    """A validated job, with every path absolute."""

    input: Input
    output: Output
    slurm: Annotated[Slurm, Effect.NONE] = Slurm()
    tune: Annotated[Tune, Effect.NONE] = Tune()
    replicas: Annotated[Literal["auto"] | PositiveInt, Effect.NONE] = "auto"
    """Copies of the engine. `auto` is the visible GPUs over the GPUs of one engine, and 1 without a GPU."""
    plan: Annotated[bool, Effect.NONE] = True
    """Reorder rows so that shared prefixes meet and costly work starts first. Results are the same either way."""
    max_error_rate: Annotated[float, Effect.NONE] = Field(0.01, ge=0, le=1)
    """A finished job with a larger share of error rows exits with status 3."""
    rollout_timeout_seconds: Annotated[PositiveFloat, Effect.BOUND] = 120
    """A row whose rollout goes this long without calling the model or returning becomes an error row."""
    rollout_max_calls: Annotated[PositiveInt, Effect.BOUND] = 1000
    """A row whose rollout makes more calls than this becomes an error row."""


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Job.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
