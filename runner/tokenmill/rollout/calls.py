"""The calls of a replica's live rows, from when the worker makes them until their row is written."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from tokenmill.inputs.arrays import Ragged
from tokenmill.rollout.admission import Admission
from tokenmill.rollout.messages import ModelCall
from tokenmill.rollout.rollout import Rollout
from tokenmill.rows.finish import Finished

_CALLS_PER_CHUNK = 256
_METRICS = ("sample", "finish_reason", "num_reused_tokens", "first_token_seconds", "latency_seconds")


@dataclass(eq=False)
class _Call:
    row: int
    place: str
    cells: dict[str, str]
    ticket: int | None
    """None while the present worker has not made it."""
    answer: str | None = None


@dataclass
class RowCalls:
    """A row's calls, and what they came to."""

    by_content: dict[tuple[str, int], _Call] = field(default_factory=dict)
    num_unanswered: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    is_truncated: bool = False
    """Whether `input.too_long` cut the prompt of any."""
    metrics: list[tuple[Any, ...]] = field(default_factory=list)
    """Of each of the executor's lines: its number of tokens, then `_METRICS`."""
    # What tells how much of the KV cache the row needs between its turns.
    last_prompt: tuple[int, int] = (0, 0)
    """Its length, and a hash of its start."""
    last_output_tokens: int = 0
    shared_tokens: int | None = None
    longest_context: int = 0


class Calls:
    """An answer is kept until its row ends, so a row that starts again on a new worker costs the engine nothing."""

    def __init__(self, rollout: Rollout) -> None:
        self.admission: Admission[_Call] = Admission()
        self._rollout = rollout
        self._rows: dict[int, RowCalls] = {}
        self._in_engine: dict[int, _Call] = {}
        self._answers: list[tuple[int, str]] = []

    def add(self, made: ModelCall) -> None:
        row = self._rows.get(made.row) or self._rows.setdefault(made.row, RowCalls())
        key = made.place, hash(tuple(made.cells.items()))
        if call := row.by_content.get(key):
            call.ticket = made.ticket
            self._answers += [(made.ticket, call.answer)] if call.answer else []
        else:
            is_first = len(row.by_content) == row.num_unanswered
            call = row.by_content[key] = _Call(made.row, made.place, made.cells, made.ticket)
            row.num_unanswered += 1
            self.admission.add(made.row, call, is_first=is_first)

    def forget_tickets(self) -> None:
        """The worker that made the calls has gone."""
        self._answers = []
        for row in self._rows.values():
            for call in row.by_content.values():
                call.ticket = None

    def next_chunk(self, cache_tokens: int) -> pa.Table | None:
        """Calls for the engine, as rows of an input."""
        numbers, cells = [], []
        for call in self.admission.take(cache_tokens, _CALLS_PER_CHUNK):
            number = _request_number(call.row, call.place)
            while number in self._in_engine:  # a function that starts again may make another call in the same place
                number = _request_number(number, "again")
            self._in_engine[number] = call
            numbers.append(number)
            cells.append(call.cells)
        return self._rollout.as_rows(numbers, cells) if numbers else None

    def note_requests(self, requests: pa.RecordBatch) -> None:
        prompts = Ragged.of(requests["input_ids"])
        for index, number in enumerate(requests["row"].to_numpy().tolist()):
            row, ids = self._rows[self._in_engine[number].row], prompts[index]
            length, start = row.last_prompt
            continues = 0 < length < len(ids) and _hash_of_start(ids, length) == start
            context = max(0, len(ids) + row.last_output_tokens - (row.shared_tokens or 0)) if continues else 0
            row.last_prompt = len(ids), _hash_of_start(ids, len(ids))
            row.longest_context = max(row.longest_context, context)
            self.admission.note_call(context)

    def take_back(self, numbers: list[int]) -> None:
        """The engine has let these go unanswered."""
        for call in map(self._in_engine.pop, numbers):
            self.admission.release(call.row)
            self.admission.add(call.row, call, is_first=False)

    def note_finished(self, finished: Finished) -> list[int]:
        """Returns the row of each call, which is to be released from `admission`."""
        lines = finished.completions
        columns = [pc.list_value_length(lines["output_ids"]).fill_null(0), *(lines[name] for name in _METRICS)]
        for number, *metrics in zip(lines["row"].to_pylist(), *(each.to_pylist() for each in columns), strict=True):
            row = self._rows[self._in_engine[number].row]
            row.metrics.append(tuple(metrics))
            if row.shared_tokens is None:
                row.shared_tokens = metrics[1 + _METRICS.index("num_reused_tokens")] or 0
        for number in finished.truncated_rows:
            self._rows[self._in_engine[number].row].is_truncated = True
        by_call: dict[int, list[dict[str, Any]]] = {}
        for line in _as_dicts(finished.results):
            by_call.setdefault(line.pop("row"), []).append(line)
        return [self._answer(self._in_engine.pop(number), results) for number, results in by_call.items()]

    def take_answers(self) -> list[tuple[int, str]]:
        answers, self._answers = self._answers, []
        return answers

    def are_answered(self, row: int) -> bool:
        return row not in self._rows or not self._rows[row].num_unanswered

    def pop(self, row: int) -> RowCalls:
        calls = self._rows.pop(row, None) or RowCalls()
        self.admission.note_ended_row(calls.longest_context)
        return calls

    def _answer(self, call: _Call, results: list[dict[str, Any]]) -> int:
        row = self._rows[call.row]
        row.num_unanswered -= 1
        row.prompt_tokens += results[0]["num_prompt_tokens"] or 0
        row.output_tokens += sum(result["num_output_tokens"] for result in results)
        row.last_output_tokens = results[0]["num_output_tokens"]
        call.answer, call.cells = to_json(results).decode(), {}
        if call.ticket is not None:
            self._answers.append((call.ticket, call.answer))
        return call.row


def completions_of(rows: list[RowCalls]) -> pa.Table | None:
    """The executor's lines, as far as the stats need them: of `output_ids`, only the lengths are left."""
    if not (lines := [line for row in rows for line in row.metrics]):
        return None
    lengths, *columns = zip(*lines, strict=True)
    offsets = pc.cumulative_sum(pa.array([0, *lengths], pa.int64()))
    types = (pa.int32(), pa.string(), pa.int32(), pa.float32(), pa.float32())
    return pa.table(
        {"output_ids": pa.LargeListArray.from_arrays(offsets, pa.nulls(sum(lengths)))}
        | {name: pa.array(values, kind) for name, values, kind in zip(_METRICS, columns, types, strict=True)}
    )


def _request_number(row: int, place: str) -> int:
    """What an executor takes for the row, and so hashes into each sample's seed. From 2**62 on, they are its probes.

    A row's first call has the row's own number, and gives the samples that a plain job would.
    """
    if place == "0":
        return row
    return int.from_bytes(hashlib.blake2b(f"{row}/{place}".encode(), digest_size=8).digest(), "big") >> 2


def _hash_of_start(ids: Any, length: int) -> int:
    """Not of the end, as a chat template may write the start of a turn otherwise once the turn is over."""
    return hash(ids[: length * 3 // 4].tobytes())


def _as_dicts(results: pa.Table) -> list[dict[str, Any]]:
    """Like `to_pylist`, which takes ten times as long over lists of ids."""
    ids = Ragged.of(results["output_ids"].combine_chunks())
    lines: list[dict[str, Any]] = results.drop_columns("output_ids").to_pylist()
    for index, line in enumerate(lines):
        line["output_ids"] = ids[index].tolist()
        if chat := line.get("messages"):  # the worker has all but the reply, and to keep each turn's copy would add up
            line["messages"] = from_json(chat)[-1:]
    return lines
