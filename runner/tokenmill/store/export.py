"""A job's results as one file, in input order."""

import base64
import json
import math
from collections.abc import Callable, Iterable
from datetime import date, time
from functools import partial as bind
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_rows
from tokenmill.inputs.layout import TRANSCRIPT_COLUMNS
from tokenmill.rows.transcripts import has_transcripts
from tokenmill.store.destination import Destination
from tokenmill.store.folder import OutputFolder
from tokenmill.store.openai_batch import batch_lines
from tokenmill.store.part import PARQUET_OPTIONS
from tokenmill.store.results import Results, record_columns

_BY_POSITION = (".csv", ".npy")
_NPY_BLOCK_IDS = 1 << 22


def export_results(
    out: str | PathLike[str],
    file: str | PathLike[str],
    *,
    style: str | None = None,
    pad_id: int = -1,
    partial: bool = False,
    dropped: bool = False,
    overwrite: bool = False,
) -> Results:
    """Write `file`, a path or a URL, in the format that its name ends in. It appears whole or not at all.

    `style` is `openai-batch` for a batch's output file, or `sft` for the whole chats and nothing else.
    """
    folder, target = OutputFolder(Path(out)), Destination(file)
    writers, suffix = _writers(style, pad_id), target.suffix
    if suffix not in writers:
        raise InvalidJob(f"cannot export to {target.shown}: the name must end in one of {', '.join(writers)}")
    if target.local and target.local.resolve().is_relative_to(folder.data.resolve()):
        raise InvalidJob(f"cannot export to {target.shown}: in {folder.data} it would double every row")
    if target.exists() and not overwrite:
        raise InvalidJob(f"{target.shown} exists. Choose another name, or pass --overwrite")
    if not -(2**31) <= pad_id < 2**31:
        raise InvalidJob(f"the pad id {pad_id} does not fit into int32")
    results = Results(folder, partial=partial, dropped=dropped, scratch=target.scratch)
    if suffix in _BY_POSITION and record_columns(results.schema):
        raise InvalidJob(f"a {suffix} file holds token ids, and these are a rollout's records. Use .parquet or .jsonl")
    if suffix in _BY_POSITION and not results.is_complete:
        raise InvalidJob(f"a {suffix} file has no row numbers, so it needs a finished job. Use .parquet or .jsonl")
    with target.writing() as sink:
        writers[suffix](results, sink)
    return results


def _writers(style: str | None, pad_id: int) -> dict[str, Callable[[Results, BinaryIO], None]]:
    """By suffix."""
    if style is None:
        npy = bind(_write_npy, pad_id=pad_id)
        return {".parquet": _write_parquet, ".jsonl": _write_jsonl, ".csv": _write_csv, ".npy": npy}
    if style == "sft":
        return {".parquet": bind(_write_parquet, pick=_whole_chats), ".jsonl": bind(_write_jsonl, pick=_whole_chats)}
    if style == "openai-batch":
        return {".jsonl": lambda results, sink: _write_lines(batch_lines(results), sink)}
    raise InvalidJob(f"cannot export as {style}: the styles are openai-batch and sft")


def _whole_chats(table: pa.Table) -> pa.Table:
    returned = record_columns(table.schema)
    if not (has_transcripts(table.schema) or "messages" in returned):  # any other `messages` are the input's
        advice = "give the rollout's record a field `messages`" if returned else "run with output.messages: true"
        raise InvalidJob(f"these results have no messages that end with the answer: {advice}")
    is_whole = pc.and_(pc.equal(table["finish_reason"], "stop"), table["messages"].is_valid())
    return table.select([name for name in TRANSCRIPT_COLUMNS if name in table.column_names]).filter(is_whole)


def _write_parquet(results: Results, sink: BinaryIO, pick: Callable[[pa.Table], pa.Table] = pa.table) -> None:
    schema = pick(pa.Table.from_batches([], results.schema)).schema
    with pq.ParquetWriter(sink, schema, **PARQUET_OPTIONS) as writer:
        for table in results.tables():
            writer.write_table(pick(table))


def _write_jsonl(results: Results, sink: BinaryIO, pick: Callable[[pa.Table], pa.Table] = pa.table) -> None:
    for batch in results.batches():
        try:
            lines = python_rows(pick(pa.table(batch)), keep_nulls=True)
        except (ValueError, OverflowError) as error:
            raise InvalidJob(f"a carried column has a value with no JSON form ({error}). Export to .parquet") from None
        _write_lines(lines, sink)


def _write_lines(lines: Iterable[dict[str, Any]], sink: BinaryIO) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json).encode
    for line in lines:
        try:
            text = encode(line)
        except ValueError:
            text = encode(_finite(line))
        sink.write(f"{text}\n".encode(errors="backslashreplace"))  # half of a surrogate pair, as JSON spells it


def _as_json(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_csv(results: Results, sink: BinaryIO) -> None:
    """As TensorRT-LLM's executor examples write it. An error row's lines are empty."""
    for batch in results.batches(["output_ids"]):
        lines = pc.binary_join(batch["output_ids"].cast(pa.list_(pa.string())), ", ").fill_null("")
        sink.write("\n".join([*lines.to_pylist(), ""]).encode())


def _write_npy(results: Results, sink: BinaryIO, pad_id: int) -> None:
    """Padded on the right, to the most samples and the longest answer."""
    num_samples = length = 0
    for table in results.unordered(["sample", "output_ids"]):
        num_samples = max(num_samples, pc.max(table["sample"]).as_py() + 1)
        length = max(length, pc.max(pc.list_value_length(table["output_ids"])).as_py() or 0)
    shape = (results.num_rows, num_samples, length)
    np.lib.format.write_array_header_1_0(sink, {"descr": "<i4", "fortran_order": False, "shape": shape})
    lines_per_block = max(1, _NPY_BLOCK_IDS // max(1, length))
    for table in results.tables(["row", "sample", "output_ids"]):
        rows = table["row"].to_numpy()
        lines, end = rows * num_samples + table["sample"].to_numpy(), (rows[-1] + 1) * num_samples
        for start in range(lines[0], end, lines_per_block):
            block = np.full((min(lines_per_block, end - start), length), pad_id, "<i4")
            first, stop = np.searchsorted(lines, [start, start + len(block)])
            answers = table["output_ids"][first:stop].combine_chunks()
            lengths = np.zeros(len(block), np.int64)
            lengths[lines[first:stop] - start] = pc.list_value_length(answers).fill_null(0).to_numpy()
            block[np.arange(length) < lengths[:, None]] = answers.flatten().to_numpy()
            sink.write(block.tobytes())
