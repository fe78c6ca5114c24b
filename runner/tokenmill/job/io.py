"""Where a job reads and writes."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tokenmill.job.section import OneOrMore, Section


class Input(Section):
    """The prompts."""

    path: OneOrMore[str] = Field(min_length=1)
    """A file, folder, glob or URL, or a list of them, relative to the file that says it."""
    column: str | None = None
    """The column of token ids, text or chat messages. Needed only where several could be the prompt."""
    limit: PositiveInt | None = None
    """Run only the first rows. It may be raised between attempts."""
    too_long: Literal["error", "keep_start", "keep_end"] = "error"
    """What becomes of a prompt that the model cannot hold: an error row, or a truncated prompt."""
    window_mb: PositiveFloat = 128
    """How much input is read and planned at a time. Rows in different windows share no prefill."""


class Output(Section):
    """The results."""

    path: Path
    """The output folder, on a file system that every node shares."""
    commit_seconds: PositiveFloat = 60
    """A finished row is safe on disk within this time."""
    part_mb: PositiveFloat = 64
    """The size at which a replica starts its next Parquet part."""
    columns: OneOrMore[str] | None = None
    """The input columns to carry over. By default, all."""
    text: bool | None = None
    """Write `output_text`. By default, when the prompts are text."""
    include_prompt: bool = False
    """Put the prompt in front of `output_ids` and `output_text`."""
