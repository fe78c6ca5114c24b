"""The sums that each part carries in its footer, so that the stats commit together with the rows."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from tokenmill.store.histogram import Histogram

_COUNTED_COLUMNS = ["row", "sample", "finish_reason", "error_code", "error", "num_prompt_tokens", "num_output_tokens"]
_MESSAGE_CHARACTERS = 300


class ErrorCause(BaseModel):
    """The rows with one `error_code`, and the first of them."""

    rows: int
    first_row: int
    first_message: str

    def __add__(self, other: "ErrorCause") -> "ErrorCause":
        first = self if self.first_row <= other.first_row else other
        return first.model_copy(update={"rows": self.rows + other.rows})


class ResultCounts(BaseModel):
    """What can be counted from results. A prompt counts once, however many samples it has."""

    rows: int = 0
    samples: int = 0
    prompt_tokens: int = 0
    finish_reasons: dict[str, int] = {}
    errors: dict[str, ErrorCause] = {}
    prompt_lengths: Histogram = Histogram()
    output_lengths: Histogram = Histogram()

    @property
    def error_rows(self) -> int:
        return sum(cause.rows for cause in self.errors.values())

    @property
    def output_tokens(self) -> int:
        return int(self.output_lengths.total)

    @classmethod
    def of(cls, results: pa.Table) -> "ResultCounts":
        results = results.select(_COUNTED_COLUMNS)
        is_first, is_error = _is_first_sample(results), _is_error(results)
        prompt_lengths, output_lengths = _floats(results["num_prompt_tokens"]), _floats(results["num_output_tokens"])
        return cls(
            rows=is_first.sum(),
            samples=len(results),
            prompt_tokens=np.nansum(prompt_lengths[is_first]),
            finish_reasons={
                each["values"]: each["counts"] for each in results["finish_reason"].value_counts().tolist()
            },
            errors=_error_causes(results.filter(is_first & is_error)),
            prompt_lengths=Histogram.of(prompt_lengths[is_first & ~is_error]),
            output_lengths=Histogram.of(output_lengths[~is_error | (output_lengths > 0)]),  # a rollout may fail late
        )

    def __add__(self, other: "ResultCounts") -> "ResultCounts":
        shared = {code: cause + other.errors[code] for code, cause in self.errors.items() if code in other.errors}
        return ResultCounts(
            rows=self.rows + other.rows,
            samples=self.samples + other.samples,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            finish_reasons=Counter(self.finish_reasons) + Counter(other.finish_reasons),
            errors=self.errors | other.errors | shared,
            prompt_lengths=self.prompt_lengths + other.prompt_lengths,
            output_lengths=self.output_lengths + other.output_lengths,
        )


class RunMetrics(BaseModel):
    """What was seen of the rows as they ran, and is not in the results."""

    executed_rows: int = 0
    generated_tokens: int = 0
    truncated_rows: int = 0
    reused_tokens: int | None = None
    latency_seconds: Histogram = Histogram()
    first_token_seconds: Histogram = Histogram()
    seconds_per_token: Histogram = Histogram()

    @classmethod
    def of(cls, completions: pa.Table) -> "RunMetrics":
        answers = completions.filter(~_is_error(completions))
        lengths = _floats(pc.list_value_length(answers["output_ids"]))
        latency, first_token = _floats(answers["latency_seconds"]), _floats(answers["first_token_seconds"])
        return cls(
            executed_rows=_is_first_sample(completions).sum(),
            generated_tokens=np.nansum(lengths),
            reused_tokens=pc.sum(answers["num_reused_tokens"].filter(_is_first_sample(answers))).as_py(),
            latency_seconds=Histogram.of(latency),
            first_token_seconds=Histogram.of(first_token),
            seconds_per_token=Histogram.of((latency - first_token)[lengths > 1] / (lengths[lengths > 1] - 1)),
        )

    def __add__(self, other: "RunMetrics") -> "RunMetrics":
        sums = {name: value + getattr(other, name) for name, value in self if name != "reused_tokens"}
        measured = [each.reused_tokens for each in (self, other) if each.reused_tokens is not None]
        return RunMetrics(**sums, reused_tokens=sum(measured) if measured else None)


def _error_causes(error_rows: pa.Table) -> dict[str, ErrorCause]:
    causes = {}
    for code in error_rows["error_code"].unique():
        alike = error_rows.filter(pc.equal(error_rows["error_code"], code))
        first = int(alike["row"].to_numpy().argmin())
        causes[code.as_py()] = ErrorCause(
            rows=len(alike),
            first_row=alike["row"][first].as_py(),
            first_message=(alike["error"][first].as_py() or "")[:_MESSAGE_CHARACTERS],
        )
    return causes


def _is_first_sample(lines: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(lines["sample"].to_numpy() == 0)


def _is_error(lines: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(lines["finish_reason"], "error").to_numpy(), np.bool_)


def _floats(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Nulls become NaN."""
    return np.asarray(column.to_numpy(), np.float64)
