"""Turns completions and their input rows into result rows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.batches import TOKEN_IDS, logprob_fields
from tokenmill.executors.stops import cut_at_stop_string, stop_token_counts
from tokenmill.inputs.arrays import (
    Flags,
    Int64s,
    Ragged,
    keep_first,
    list_lengths,
    offsets_of,
    ranges,
    row_bytes,
    split_by_size,
    to_flags,
)
from tokenmill.inputs.columns import cast, json_field
from tokenmill.inputs.layout import Layout
from tokenmill.job.sampling import Sampling
from tokenmill.job.spec import RowSettings
from tokenmill.rows.pending import PendingRows
from tokenmill.rows.prepare import Prepared
from tokenmill.rows.transcripts import TRANSCRIPT_KEY, transcript_columns

PIECE_BYTES = 2**23
_SHARED_ROW_BYTES = 2**16
_PER_TOKEN_COLUMNS = ("logprobs", "top_ids", "top_logprobs")
_STOP_OPTIONS = frozenset({"stop", "stop_ids", "stop_sequences", "ignore_eos", "keep_stop", "beam_width"})


def result_schema(job: RowSettings, layout: Layout) -> pa.Schema:
    has_text = layout.is_text if job.output.text is None else job.output.text
    logprobs = _logprob_fields(job)
    fields = {
        "row": pa.int64(),
        "sample": pa.int32(),
        "output_ids": TOKEN_IDS,
        **({"output_text": pa.string()} if has_text else {}),
        "finish_reason": pa.string(),
        "error_code": pa.string(),
        "error": pa.string(),
        "num_prompt_tokens": pa.int32(),
        "num_output_tokens": pa.int32(),
        **logprobs,
        **{name: json_field(name).type for name in layout.transcript},
    }
    metadata = {}
    if logprobs:
        metadata["tokenmill.logprobs"] = "tempered" if job.sampling.tempered_logprobs else "raw"
    if layout.transcript:
        metadata[TRANSCRIPT_KEY] = ", ".join(layout.transcript)
    if job.engine.weights == "random":
        metadata["tokenmill.weights"] = "random"
    return pa.schema([*fields.items(), *map(layout.schema.field, layout.carried)], metadata=metadata or None)


def _logprob_fields(job: RowSettings) -> dict[str, pa.DataType]:
    return logprob_fields(job.sampling.model_copy(update={"logprobs": True}) if job.input.answer else job.sampling)


@dataclass(frozen=True)
class Finished:
    """Whole rows, each with its samples together and in order."""

    results: pa.Table
    completions: pa.RecordBatch
    """The lines that they were made from."""
    truncated_rows: list[int]


class Finisher:
    def __init__(self, job: RowSettings, layout: Layout, model: ModelFiles) -> None:
        self.schema = result_schema(job, layout)
        self._job, self._layout, self._model = job, layout, model
        self._has_text = "output_text" in self.schema.names
        needs_text = self._has_text or layout.transcript or job.sampling.uses("stop")
        self._tokenizer = load_tokenizer(model) if needs_text else None
        self._held = PendingRows()
        self._sampling_of = lru_cache(4096)(lambda options: job.sampling.for_row(json.loads(options)))

    @property
    def held_bytes(self) -> int:
        return self._held.nbytes

    def hold(self, prepared: Prepared) -> None:
        chunk, facts = prepared.chunk, prepared.facts
        columns = {
            name: facts[name] for name in facts.column_names if name != "prompt" or self._job.output.include_prompt
        }
        columns |= {"row": chunk["row"], "num_prompt_tokens": pc.list_value_length(facts["prompt"])}
        columns |= {f"carried.{name}": cast(chunk[name], self.schema.field(name).type) for name in self._layout.carried}
        self._held.add(pa.table(columns).combine_chunks())

    def forget(self, rows: Iterable[int]) -> None:
        self._held.drop(list(map(int, rows)))

    def finish(self, completions: pa.RecordBatch) -> Iterator[Finished]:
        """Takes all the lines of some held rows, and lets those rows go. Lines that only stream tokens are skipped."""
        if completions["finish_reason"].null_count:
            completions = completions.filter(completions["finish_reason"].is_valid())
        if not len(completions):
            return
        line_rows = completions["row"].to_numpy()
        bounds = np.flatnonzero(np.diff(line_rows, prepend=-1, append=-1))
        rows, counts = line_rows[bounds[:-1]].tolist(), np.diff(bounds)
        sizes = self._held.sizes(rows) * np.maximum(counts, self._job.sampling.num_samples)
        sizes += np.add.reduceat(row_bytes(pa.table(completions)), bounds[:-1])
        for start, stop in split_by_size(sizes, PIECE_BYTES):
            inputs = self._held.take(rows[start:stop])
            self._held.drop(rows[start:stop])
            lines = completions.slice(bounds[start], bounds[stop] - bounds[start])
            truncated_rows = inputs["row"].filter(inputs["truncated"]).to_pylist()
            yield Finished(self._results(lines, counts[start:stop], inputs), lines, truncated_rows)

    def _results(self, lines: pa.RecordBatch, counts: Int64s, inputs: pa.Table) -> pa.Table:
        # A row that failed is one line, but has a result for each of its samples.
        is_error, firsts = to_flags(pc.equal(lines["finish_reason"], "error")), offsets_of(counts)[:-1]
        failed = np.logical_or.reduceat(is_error, firsts)
        if failed.any():
            errors = np.flatnonzero(is_error)
            firsts[failed] = errors[np.searchsorted(errors, firsts[failed])]
            counts = np.where(failed, inputs["num_samples"].to_numpy(), counts)
        samples, owner = ranges(np.zeros_like(counts), counts), np.repeat(np.arange(len(counts)), counts)
        is_error = failed[owner]
        if failed.any():
            lines = lines.take(firsts[owner] + np.where(is_error, 0, samples))

        columns = {name: lines[name] for name in ("row", "error_code", "error")}
        columns |= {
            "sample": pa.array(samples, pa.int32()),
            "num_prompt_tokens": inputs["num_prompt_tokens"].take(owner),
        }
        columns |= self._answers(lines, is_error, inputs, owner)
        for name in self._layout.carried:
            columns[name] = repeat_for_samples(inputs[f"carried.{name}"], counts, owner)
        return pa.table([columns[name] for name in self.schema.names], schema=self.schema)

    def _answers(self, lines: pa.RecordBatch, is_error: Flags, inputs: pa.Table, owner: Int64s) -> dict[str, Any]:
        ids, stopped = Ragged.of(lines["output_ids"]), to_flags(pc.equal(lines["finish_reason"], "stop")).copy()
        lengths, is_beam = np.where(is_error, 0, ids.lengths), np.zeros(len(lines), np.bool_)
        is_scored = inputs["is_scored"].to_numpy()[owner] if self._layout.answer_column else False
        groups = self._group_by_options(inputs, owner, np.flatnonzero(~(is_error | is_scored)))
        for sampling, group in groups:
            is_beam[group] = sampling.beam_width > 1
            if not sampling.keep_stop:
                ended = group[stopped[group]]
                lengths[ended] -= stop_token_counts(
                    ids.values, ids.offsets[ended + 1], lengths[ended], sampling, self._model
                )
        ids = ids.cut(np.zeros_like(lengths), lengths)

        prompts = Ragged.of(inputs["prompt"].take(owner).combine_chunks()) if self._job.output.include_prompt else None
        columns: dict[str, Any] = {}
        if self._tokenizer is not None:
            answers = [ids[line].tolist() for line in range(len(lines))]
            texts = whole = self._tokenizer.decode_answers(answers)
            if prompts is not None and self._has_text:  # decoded as one, for the space between the two
                whole = self._tokenizer.decode([prompts[line].tolist() + rest for line, rest in enumerate(answers)])
            for sampling, group in groups:
                for line in group.tolist() if sampling.stop else ():
                    if cut := cut_at_stop_string(answers[line], texts[line], sampling, self._tokenizer):
                        whole[line] = whole[line][: len(whole[line]) - len(texts[line]) + cut[1]]
                        texts[line], lengths[line], stopped[line] = texts[line][: cut[1]], cut[0], True
            ids = ids.cut(np.zeros_like(lengths), lengths)
            columns["output_text"] = pa.array(whole, pa.string(), mask=is_error)
            if self._layout.transcript:
                chats = inputs["chat"].take(pa.array(owner, mask=is_error)).to_pylist()
                columns |= transcript_columns(chats, texts, self._model)

        columns["output_ids"] = (ids if prompts is None else _join(prompts, ids, is_error)).to_ids(nulls=is_error)
        columns["num_output_tokens"] = pa.array(lengths, pa.int32())
        columns["finish_reason"] = pc.if_else(pa.array(stopped), "stop", lines["finish_reason"])
        for name in _logprob_fields(self._job):
            columns[name] = keep_first(lines[name], lengths) if name in _PER_TOKEN_COLUMNS else lines[name]
        if "logprobs" in columns:
            chosen = columns["logprobs"]
            line_of = np.repeat(np.arange(len(lines)), list_lengths(chosen))
            sums = pa.array(np.bincount(line_of, Ragged.of(chosen).values, len(lines)), pa.float64(), mask=is_error)
            columns["cumulative_logprob"] = pc.if_else(pa.array(is_beam), lines["cumulative_logprob"], sums)
        return columns

    def _group_by_options(self, inputs: pa.Table, owner: Int64s, lines: Int64s) -> list[tuple[Sampling, Int64s]]:
        """The generated lines, by the options that decide how they end."""
        if _STOP_OPTIONS.isdisjoint(self._layout.option_columns):
            return [(self._job.sampling, lines)]
        options, groups = inputs["options"].to_pylist(), dict[str, list[int]]()
        for line in lines.tolist():
            groups.setdefault(options[owner[line]] or "{}", []).append(line)
        return [(self._sampling_of(text), np.array(group)) for text, group in groups.items()]


def repeat_for_samples(column: pa.ChunkedArray, counts: Int64s, owner: Int64s) -> pa.ChunkedArray:
    """Each value once for each of its row's samples. Large values are shared among them, not copied."""
    if len(owner) == len(counts):
        return column
    values = column.combine_chunks()
    if values.nbytes < _SHARED_ROW_BYTES * len(values):
        return column.take(owner)
    return pa.chunked_array([values.slice(index, 1) for index in owner.tolist()], column.type)


def _join(prompts: Ragged, answers: Ragged, is_error: Flags) -> Ragged:
    starts = np.stack([prompts.offsets[:-1], answers.offsets[:-1] + len(prompts.values)], axis=1)
    lengths = np.stack([np.where(is_error, 0, prompts.lengths), answers.lengths], axis=1)
    values = np.concatenate([prompts.values, answers.values])[ranges(starts.ravel(), lengths.ravel())]
    return Ragged(values, offsets_of(lengths.sum(axis=1)))
