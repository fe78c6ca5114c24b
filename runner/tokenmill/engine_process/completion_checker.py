"""Holds an executor to its protocol, so that one that answers wrongly cannot reach the results."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import JobFailed
from tokenmill.executors.batches import completion_schema
from tokenmill.job.sampling import Sampling

_FINISH_REASONS = {"stop", "length", "error"}


class CompletionChecker:
    """Tracks the rows in flight, and checks each completion against them."""

    def __init__(self, sampling: Sampling) -> None:
        self.in_flight: set[int] = set()
        self._schema = completion_schema(sampling)
        self._num_samples = sampling.num_samples if sampling.columns.keys().isdisjoint({"n", "beam_width"}) else None

    def check(self, completions: pa.RecordBatch) -> None:
        """Check what `poll` returned. Each check is on whole columns, as the GPU may be waiting."""
        if not isinstance(completions, pa.RecordBatch) or (len(completions) and completions.schema != self._schema):
            raise JobFailed("the executor's poll must return a RecordBatch of completion_schema: use pack_completions")
        if not len(completions):
            return
        if completions["row"].null_count or completions["sample"].null_count:
            raise JobFailed("the executor gave a line with no row or no sample")
        if completions["finish_reason"].null_count:
            completions = completions.filter(completions["finish_reason"].is_valid())  # streamed tokens
        if unknown := set(completions["finish_reason"].unique().to_pylist()) - _FINISH_REASONS:
            raise JobFailed(f"the executor gave the finish_reason {min(unknown)!r}, and not stop, length or error")
        is_error = pc.equal(completions["finish_reason"], "error")
        if not is_error.equals(completions["error_code"].is_valid()):
            raise JobFailed(
                "the executor must give an error_code on its error lines and no others: use error_completion"
            )
        if (
            completions["output_ids"].null_count
            and pc.and_not(completions["output_ids"].is_null(), is_error).true_count
        ):
            raise JobFailed("the executor gave an answer with no output_ids")

        rows, samples = completions["row"].to_numpy(), completions["sample"].to_numpy()
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        finished, counts = rows[firsts].tolist(), np.diff(firsts, append=len(rows))
        if not self.in_flight.issuperset(finished) or len(set(rows[samples == 0].tolist())) < np.sum(samples == 0):
            raise JobFailed("the executor answered a row twice, or one that was not in flight")
        if not np.array_equal(samples, np.arange(len(rows)) - np.repeat(firsts, counts)):
            raise JobFailed("the executor must give a row's samples together, and in order from 0")
        is_answered = ~is_error.to_numpy(zero_copy_only=False)[firsts]
        if self._num_samples and (counts[is_answered] != self._num_samples).any():
            raise JobFailed(f"the executor answered a row without all of its {self._num_samples} samples")
        self.in_flight.difference_update(finished)
