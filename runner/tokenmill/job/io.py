"""Where a job reads and writes."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from tokenmill.job.sampling import Text
from tokenmill.job.section import Effect, OneOrMore, Section

Format = Literal["parquet", "arrow", "npy", "jsonl", "json", "csv", "tsv", "txt"]


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", path) is not None


class TemplateMessage(Section):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks."""
    content: str
    """Jinja over the row's columns."""


class _InputFiles(Section):
    path: Annotated[OneOrMore[Text], Effect.NONE]
    """A file, folder, glob or URL, or a list of them, relative to the file that says it."""
    format: Format | None = None
    """By default, what each file's name says."""
    names: Annotated[OneOrMore[Text], Field(min_length=1)] | None = None
    """The columns of a CSV or TSV that has no header line."""
    quoted: bool | None = None
    """Whether `"` encloses cells in a CSV or TSV, or is a plain character. By default, what the file shows."""
    limit: Annotated[PositiveInt | None, Effect.NONE] = None
    """Run only the first rows. It may be raised between attempts."""
    window_mb: Annotated[PositiveFloat, Effect.NONE] = 256
    """How much input is read and planned at a time, in MiB. Rows in different windows share no prefill."""

    @field_validator("path")
    @classmethod
    def _check_paths(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        if not paths:
            raise ValueError("should name at least one file, folder, glob or URL")
        for url in map(urlsplit, filter(is_url, paths)):
            has_login = url.password or (url.username and url.scheme.startswith("http"))
            if has_login or any(
                re.search("(?i)sig|token|key|secret|pass|cred", key) for key, _ in parse_qsl(url.query)
            ):
                raise ValueError(
                    "this URL holds credentials, and the job is saved with its results. "
                    "Put them in the environment instead, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
        return paths

    @model_validator(mode="after")
    def _refuse_a_name_twice(self) -> "_InputFiles":
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError("names lists a column twice")
        return self


class PromptSettings(Section):
    """How a row becomes a prompt."""

    column: Annotated[str | None, Effect.RESOLVED] = None
    """The column of token ids, text or chat messages. A dot reaches into records, as in `body.messages`."""
    template: Text | Annotated[tuple[TemplateMessage, ...], Field(min_length=1)] | None = None
    """Jinja that makes the prompt from a row's columns: a string for plain text, or a list of `role` and `content`."""
    answer: Text | None = None
    """A column of answers to score, in place of generating any: text, token ids, or a list of either."""
    chat_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking: false` or `tools: {column: functions}`."""
    pad_id: int | None = Field(None, ge=-(2**31), lt=2**31)
    """An id to strip from both ends of each prompt, for padded ids that come without an `attention_mask` column."""
    too_long: Annotated[Literal["error", "keep_start", "keep_end"], Effect.BOUND] = "error"
    """What becomes of a prompt that the model cannot hold: an error row, or a truncated prompt."""
    max_row_mb: Annotated[float, Effect.BOUND] = Field(16, gt=0, le=256)
    """The largest prompt, and the longest line of a text file, in MiB."""

    @property
    def chat_columns(self) -> dict[str, str]:
        """The chat options that come from the input, and the column of each."""
        options = self.chat_options.items()
        return {
            name: str(value["column"]) for name, value in options if isinstance(value, dict) and [*value] == ["column"]
        }

    @model_validator(mode="after")
    def _refuse_two_prompts(self) -> "PromptSettings":
        if self.column is not None and self.template is not None:
            raise ValueError("give column or template, not both: a template names the columns that it uses")
        return self


class Input(PromptSettings, _InputFiles):
    """The prompts."""


class _OutputFiles(Section):
    path: Annotated[Path, Effect.NONE]
    """The output folder, on a file system that every node shares."""
    commit_seconds: Annotated[PositiveFloat, Effect.NONE] = 60
    """A finished row is safe on disk within this time."""
    part_mb: Annotated[PositiveFloat, Effect.NONE] = 64
    """The size at which a replica starts its next Parquet part, in MiB. It also does after about 500,000 rows."""

    @field_validator("path", mode="before")
    @classmethod
    def _refuse_url(cls, path: Any) -> Any:
        if isinstance(path, str) and (not path or is_url(path)):
            raise ValueError("should be a folder on a file system that every node shares")
        return path


class ResultSettings(Section):
    """What a result holds."""

    columns: Annotated[OneOrMore[str] | None, Effect.RESOLVED] = None
    """The input columns to carry over. By default, all."""
    text: Annotated[bool | None, Effect.RESOLVED] = None
    """Write `output_text`. By default, when the prompts are text."""
    include_prompt: bool = False
    """Put the prompt in front of `output_ids` and `output_text`."""
    messages: bool = False
    """Write `messages`: the chat, ending with the answer, whose reasoning and tool calls are parsed apart."""


class Output(ResultSettings, _OutputFiles):
    """The results."""
