"""The job as a whole."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tokenmill.job.engine import Engine
from tokenmill.job.io import Input, Output, PromptSettings, ResultSettings
from tokenmill.job.sampling import Sampling
from tokenmill.job.section import Effect, Section
from tokenmill.job.slurm import Slurm
from tokenmill.job.tune import Tune


class RowSettings(Section):
    """The part of a job that turns a row into its results. It names no input file and no output folder."""

    input: PromptSettings = PromptSettings()
    output: ResultSettings = ResultSettings()
    engine: Engine
    sampling: Sampling = Sampling()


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


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Job.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
