"""The Arrow batches that go into an executor and come out of it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.job.sampling import Sampling

TOKEN_IDS = pa.list_(pa.int32())
LOGPROBS = pa.list_(pa.float32())

REQUESTS = pa.schema(
    {
        "row": pa.int64(),
        "input_ids": TOKEN_IDS,
        "max_tokens": pa.int32(),  # already cut to the room left in the context
        "options": pa.string(),  # the row's own sampling options as a JSON object; null where it has none
        # With `prompt_logprobs`, the first position whose scores are wanted; null is 0. The `prompt_*` lists may start
        # there. An executor may also ignore this and score the whole prompt, as the lists are read from their end.
        "score_from": pa.int32(),
    }
)
ANSWERS = pa.field("answers", pa.list_(TOKEN_IDS))
"""A further column, of given answers to score; null to generate. The engine's process takes it off."""

Bits = TypeVar("Bits", int, NDArray[Any])  # one number below 2**64, or an array of uint64
_LOW_64_BITS = 2**64 - 1


@dataclass(frozen=True)
class Request:
    """One line of `REQUESTS`. Its `max_tokens` holds, not that of its `sampling`."""

    row: int
    input_ids: NDArray[np.int32]
    max_tokens: int
    sampling: Sampling
    score_from: int = 0

    def seeds(self) -> list[int]:
        """Each sample's seed: a hash, so that neither batching nor neighbouring rows bear on it."""
        state = splitmix64(splitmix64(self.sampling.seed) ^ self.row)
        return [splitmix64(state ^ sample) for sample in range(self.sampling.num_samples)]


def splitmix64(state: Bits) -> Bits:
    state = (state + 0x9E3779B97F4A7C15) & _LOW_64_BITS
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _LOW_64_BITS
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _LOW_64_BITS
    return state ^ state >> 31  # type: ignore[no-any-return]


def unpack_requests(requests: pa.RecordBatch, sampling: Sampling) -> Iterator[Request]:
    """Rows with equal options share one `Sampling`, and their ids are views of the batch."""
    ids, offsets = requests["input_ids"].values.to_numpy(), requests["input_ids"].offsets.to_pylist()
    by_options: dict[str | None, Sampling] = {None: sampling}
    columns = (requests[name].to_pylist() for name in ("row", "max_tokens", "options", "score_from"))
    for index, (row, max_tokens, options, score_from) in enumerate(zip(*columns, strict=True)):
        if options not in by_options:
            by_options[options] = sampling.for_row(json.loads(options))
        yield Request(row, ids[offsets[index] : offsets[index + 1]], max_tokens, by_options[options], score_from or 0)


def logprob_fields(sampling: Sampling) -> dict[str, pa.DataType]:
    """The log-probability columns that a job asks for. A prompt's lists start with a null: nothing predicts it."""
    fields = {}
    if sampling.logprobs:
        fields["logprobs"] = LOGPROBS
    if sampling.logprobs or sampling.uses("beam_width"):
        fields["cumulative_logprob"] = pa.float64()
    if sampling.top_logprobs:
        fields |= {"top_ids": pa.list_(TOKEN_IDS), "top_logprobs": pa.list_(LOGPROBS)}
    if sampling.prompt_logprobs:
        fields["prompt_logprobs"] = LOGPROBS
    if sampling.prompt_logprobs and sampling.top_logprobs:
        fields |= {"prompt_top_ids": pa.list_(TOKEN_IDS), "prompt_top_logprobs": pa.list_(LOGPROBS)}
    return fields


def completion_schema(sampling: Sampling) -> pa.Schema:
    """What `Executor.poll` returns.

    `output_ids` is raw: it ends with the EOS or stop that ended it (EOS may be missing unless `keep_stop` is set), and
    may run past a stop string. The run loop trims it, in one way for all backends, and sums `cumulative_logprob` for
    all but beams. What a backend does not measure is null.
    """
    return pa.schema(
        {
            "row": pa.int64(),
            "sample": pa.int32(),
            "output_ids": TOKEN_IDS,
            "finish_reason": pa.string(),  # stop, length or error
            "error_code": pa.string(),
            "error": pa.string(),
            "num_reused_tokens": pa.int32(),  # of the prompt, found in the prefix cache
            "first_token_seconds": pa.float32(),  # both times count from when the row began to run
            "latency_seconds": pa.float32(),
            **logprob_fields(sampling),
        }
    )


def error_completion(row: int, code: str, message: str) -> dict[str, Any]:
    return {"row": row, "sample": 0, "finish_reason": "error", "error_code": code, "error": message}


def pack_completions(lines: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    """A key that a line lacks is null, and one that the schema lacks is dropped."""
    return pa.RecordBatch.from_pylist(list(lines), schema=schema)
