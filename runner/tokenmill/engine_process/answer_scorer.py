"""Scores given answers on any executor that can score a prompt.

A request with `answers` goes to the executor as one request for each: the prompt and that answer, scored from where the
answer starts. Their completions come back as the row's samples, as if the answers had been generated.
"""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import JobFailed
from tokenmill.executors.batches import ANSWERS, REQUESTS

_FIRST_ID = 3 << 61  # above all rows and probes
_SCORES = ("logprobs", "top_ids", "top_logprobs")


@dataclass
class _Row:
    ids: list[int]
    """Of its requests."""
    lines: dict[int, pa.RecordBatch]
    """The completions so far, by sample."""


class AnswerScorer:
    def __init__(self) -> None:
        self._ids = count(_FIRST_ID)
        self._rows: dict[int, _Row] = {}
        self._answers: dict[int, tuple[int, int, Any]] = {}  # each request's row, sample and answer

    def split(self, requests: pa.RecordBatch) -> pa.RecordBatch:
        """The requests as the executor takes them."""
        if ANSWERS.name not in requests.schema.names:
            return requests
        lines = []
        plain = requests.select(["row", "max_tokens", "options", "score_from"]).to_pylist()
        for line, prompt, answers in zip(plain, requests["input_ids"], requests[ANSWERS.name], strict=True):
            prompt = prompt.values.to_numpy()
            if not answers.is_valid:
                lines.append(line | {"input_ids": prompt})
                continue
            row = self._rows[line["row"]] = _Row([next(self._ids) for _ in range(len(answers))], {})
            for sample, request in enumerate(row.ids):
                answer = answers[sample].values.to_numpy().copy()
                self._answers[request] = line["row"], sample, answer
                ids = np.concatenate([prompt, answer])
                lines.append(line | {"row": request, "input_ids": ids, "max_tokens": 0, "score_from": len(prompt)})
        return pa.RecordBatch.from_pylist(lines, REQUESTS)

    def cancel(self, rows: list[int]) -> list[int]:
        """Forget the rows, and return what the executor knows them as."""
        ids = [each for row in rows for each in (self._rows.pop(row).ids if row in self._rows else [row])]
        for request in ids:
            self._answers.pop(request, None)
        return ids

    def join(self, completions: pa.RecordBatch) -> pa.RecordBatch:
        """The executor's completions, with a row's answers held back until all are there."""
        if not (self._rows and len(completions)):
            return completions
        is_answer = pc.greater_equal(completions["row"], _FIRST_ID)
        done = [completions.filter(pc.invert(is_answer))]
        is_final = pc.and_(pc.equal(completions["sample"], 0), completions["finish_reason"].is_valid())
        samples = self._as_samples(completions.filter(pc.and_(is_answer, is_final)))
        places = zip(samples["row"].to_pylist(), samples["sample"].to_pylist(), strict=True)
        for index, (number, sample) in enumerate(places):
            row = self._rows[number]
            row.lines[sample] = samples.slice(index, 1)
            if len(row.lines) == len(row.ids):
                lines = [row.lines[sample] for sample in range(len(self._rows.pop(number).ids))]
                errors = [line for line in lines if line["error_code"][0].is_valid]
                done += [_replace(errors[0], {"sample": [0]})] if errors else lines
        return pa.concat_batches(done)

    def _as_samples(self, lines: pa.RecordBatch) -> pa.RecordBatch:
        if not len(lines):
            return lines
        rows, samples, answers = zip(*map(self._answers.pop, lines["row"].to_pylist()), strict=True)
        is_error = lines["error_code"].is_valid()
        lengths = np.where(np.asarray(is_error), 0, list(map(len, answers)))
        columns = {"row": rows, "sample": samples, "output_ids": answers}
        columns["finish_reason"] = pc.if_else(is_error, "error", "stop")
        for name in _SCORES:
            if name in lines.schema.names:
                columns[name] = _ends(lines[f"prompt_{name}"], lengths)
                columns[f"prompt_{name}"] = [None] * len(lines)
        return _replace(lines, columns)


def _ends(lists: pa.ListArray, lengths: Any) -> pa.ListArray:
    """The last entries of each list."""
    if (np.asarray(pc.list_value_length(lists).fill_null(0)) < lengths).any():
        raise JobFailed("the executor must give prompt_logprobs for every position from score_from on")
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    places = np.arange(offsets[-1]) + np.repeat(lists.offsets.to_numpy()[1:] - offsets[1:], lengths)
    return pa.ListArray.from_arrays(offsets, lists.values.take(places))


def _replace(lines: pa.RecordBatch, columns: dict[str, Any]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict(
        {name: columns.get(name, lines[name]) for name in lines.schema.names}, lines.schema
    )
