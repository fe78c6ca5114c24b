"""A finished row as lines of `completion_schema`."""

import time
from typing import Any, cast

import numpy as np

from tokenmill.executors.builtin.decoding.draws import Floats
from tokenmill.executors.builtin.scheduling.rows import Row


def completion_lines(row: Row) -> list[dict[str, Any]]:
    sampling, started_at = row.request.sampling, cast(float, row.started_at)
    common: dict[str, Any] = {
        "row": row.request.row,
        "num_reused_tokens": row.num_reused_tokens,
        "first_token_seconds": cast(float, row.first_token_at) - started_at,
        "latency_seconds": time.monotonic() - started_at,
    }
    if row.prompt_scores is not None:
        for name, values in _split(row.prompt_scores).items():
            common[f"prompt_{name}"] = values if row.request.score_from else [None, *values]

    lines = []
    for sample, sequence in enumerate(row.finished[: sampling.num_samples] if row.is_beam_search else row.sequences):
        line = {**common, "sample": sample, "output_ids": sequence.tokens, "finish_reason": sequence.finish_reason}
        if sampling.logprobs or sampling.top_logprobs or sequence.scores:
            scores = np.frombuffer(sequence.scores, np.float32).reshape(-1, 1 + 2 * sampling.top_logprobs)
            line |= {**_split(scores), "cumulative_logprob": float(scores[:, 0].sum(dtype=np.float64))}
        lines.append(line)
    return lines


def _split(scores: Floats) -> dict[str, Any]:
    """Arrow copies arrays much faster than lists of Python's numbers."""
    top_ids, top_logprobs = np.split(scores[:, 1:], 2, axis=1)
    columns: dict[str, Any] = {"logprobs": scores[:, 0]}
    if top_ids.shape[1]:
        columns |= {"top_ids": list(top_ids.astype(np.int32)), "top_logprobs": list(top_logprobs)}
    return columns
