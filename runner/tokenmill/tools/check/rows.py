"""Puts a job's rows through the planner and the preparer, as a run would, and counts what comes out."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.executors.batches import ANSWERS, TOKEN_IDS
from tokenmill.inputs.arrays import Int64s, Ragged, row_bytes, split_by_size, take_rows
from tokenmill.inputs.dataset import Dataset
from tokenmill.job.spec import Job
from tokenmill.rows.plan import plan
from tokenmill.rows.prefixes import STRIDE_TOKENS, Keys
from tokenmill.rows.prepare import Prepared, Preparer

_CHUNK_BYTES = 2**22
_EARLY_CHUNKS = 4
"""The start of the input stands for all of it in input order."""
_EXAMPLES = 3


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    adds_bos: bool
    """Whether the tokenizer puts BOS in front of a text."""
    padding: tuple[int, ...]


@dataclass
class RowCounts:
    """Counts over the rows that were examined."""

    num_rows: int = 0
    first_prompt: tuple[int, list[int]] | None = None
    lengths: Counter[int] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    signs: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)
    planned_share: float = 0
    arrival_share: float = 0
    """Of prompt tokens, those that the row before has too: in planned order, and in the input's."""

    def percentile(self, percent: float) -> int:
        lengths, counts = np.array(sorted(self.lengths.items())).T
        return int(lengths[np.searchsorted(np.cumsum(counts), max(1, counts.sum() * percent / 100))])


def count_rows(job: Job, dataset: Dataset, preparer: Preparer, special: SpecialIds, sample_rows: int) -> RowCounts:
    """Examines about `sample_rows`, in runs spread evenly over the planned order."""
    counts, every = RowCounts(), math.ceil(dataset.num_rows / sample_rows)
    most_rows = max(64, min(4096, sample_rows // 16))
    planned, arrival, chunk_numbers = _Sharing(), _Sharing(), count()
    for window_number, window in enumerate(dataset.windows()):
        sizes = np.maximum(row_bytes(window), _CHUNK_BYTES // most_rows)
        for start, stop in split_by_size(sizes, _CHUNK_BYTES)[:_EARLY_CHUNKS] if window_number == 0 else ():
            requests = preparer.prepare(window.slice(start, stop - start)).requests
            arrival.add(requests["input_ids"])
            if counts.first_prompt is None and len(requests):
                counts.first_prompt = requests["row"][0].as_py(), requests["input_ids"][0].as_py()
        order = plan(window, dataset.layout, job).order
        for start, stop in split_by_size(sizes[order], _CHUNK_BYTES):
            if next(chunk_numbers) % every == 0:
                prepared = preparer.prepare(take_rows(window, order[start:stop]))
                planned.add(prepared.requests["input_ids"])
                _count(counts, prepared, dataset.layout.carried)
                if not dataset.layout.is_text:
                    counts.signs.update(_signs(Ragged.of(prepared.requests["input_ids"]), special))
    counts.planned_share, counts.arrival_share = planned.share, arrival.share
    return counts


class _Sharing:
    def __init__(self) -> None:
        self._last, self._shared, self._total = pa.array([[]], TOKEN_IDS), 0, 0

    @property
    def share(self) -> float:
        return self._shared / max(1, self._total)

    def add(self, prompts: pa.ListArray) -> None:
        both = pa.concat_arrays([self._last, prompts])
        keys, self._last = Keys.of_ids(both), both[-1:]
        self._shared += STRIDE_TOKENS * int(keys.shared_strides(np.arange(len(both))).sum())
        self._total += int(keys.num_tokens[1:].sum())


def _count(counts: RowCounts, prepared: Prepared, carried: tuple[str, ...]) -> None:
    counts.num_rows += len(prepared.chunk)
    for error in prepared.errors.select(["row", "error_code", "error"]).to_pylist():
        counts.errors[error["error_code"]] += 1
        examples = counts.examples.setdefault(error["error_code"], [])
        examples[:] = sorted([*examples, (error["row"], error["error"])])[:_EXAMPLES]
    lengths = Ragged.of(prepared.requests["input_ids"]).lengths
    counts.lengths.update(lengths.tolist())
    all_samples = prepared.facts["num_samples"].to_numpy()
    samples = all_samples[np.asarray(prepared.facts["prompt"].is_valid())]
    max_tokens = prepared.requests["max_tokens"].to_numpy().astype(np.int64)
    is_scored = ANSWERS.name in prepared.requests.schema.names
    given = Ragged.of(prepared.requests[ANSWERS.name].flatten()).lengths if is_scored else None
    totals: dict[str, Any] = {
        "samples": all_samples,
        "prompt_tokens": lengths,
        "sample_prompt_tokens": lengths * samples,
        "output_tokens": max_tokens * samples if given is None else given,
        "truncated_rows": prepared.facts["truncated"].to_numpy(),
        "carried_bytes": row_bytes(prepared.chunk.select(carried)) * all_samples if carried else np.zeros(0),
    }
    counts.totals.update({name: int(values.sum()) for name, values in totals.items()})


def _signs(ids: Ragged, special: SpecialIds) -> dict[str, int]:
    """Text is tokenised here, so only ids that came ready-made can be wrong in these ways."""
    is_long = ids.lengths >= 2
    starts, ends = ids.offsets[:-1][is_long], ids.offsets[1:][is_long]

    def doubled(positions: Int64s, suspects: tuple[int, ...]) -> int:
        first, second = ids.values[positions], ids.values[positions + 1]
        return int((np.isin(first, suspects) & (first == second)).sum())

    return {
        "double_bos": 0 if special.bos is None else doubled(starts, (special.bos,)),
        "no_bos": int((ids.values[ids.offsets[:-1]] != special.bos).sum()) if special.adds_bos else 0,
        "left_padding": doubled(starts, special.padding),
        "right_padding": doubled(ends - 2, special.padding),
    }
