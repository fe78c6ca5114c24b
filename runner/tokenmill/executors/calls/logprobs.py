"""Log-probabilities, from the form that TensorRT-LLM's LLM API and vLLM both give."""

from collections.abc import Sequence
from typing import Any


def logprob_columns(ids: list[int], entries: Sequence[dict[int, Any]], top: int) -> dict[str, list[Any]]:
    """An entry maps the likeliest tokens, and the chosen one, to their `Logprob`."""
    scores = [{token: value.logprob for token, value in entry.items()} for entry in entries[: len(ids)]]
    columns: dict[str, list[Any]] = {}
    if top:
        ranked = [sorted(score.items(), key=lambda item: -item[1])[:top] for score in scores]
        columns["top_ids"] = [[token for token, _ in best] for best in ranked]
        columns["top_logprobs"] = [[logprob for _, logprob in best] for best in ranked]
        for token, score in zip(ids, scores, strict=True):  # TensorRT-LLM 1.2 leaves out a tied greedy choice
            score.setdefault(token, max(score.values()))
    return columns | {"logprobs": [score[token] for token, score in zip(ids, scores, strict=True)]}
