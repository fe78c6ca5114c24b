"""Gives the records of a text file a schema, and reads them as Arrow batches."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from tokenmill.inputs.columns import common_field, holds_json, json_field
from tokenmill.inputs.files import InputFile
from tokenmill.inputs.formats import BATCH_BYTES, Wanted, text
from tokenmill.inputs.layout import PROMPT_NAMES
from tokenmill.job.spec import Job

MAX_COLUMNS = 4096
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
"""Text that an integer would print as, so nothing is lost by reading it as one."""


class RecordReader:
    """Reads the file once to count its rows and find its types, stopping once it has `enough_rows`."""

    def __init__(self, file: InputFile, job: Job, enough_rows: float) -> None:
        self._file, self._max_chars = file, int(job.input.max_row_mb * 2**20)
        self._is_table = file.format in ("csv", "tsv")
        self._prompt_names = {job.input.column, *PROMPT_NAMES}
        self._schema_column = job.sampling.columns.get("json_schema")
        self.num_rows = 0
        fields: dict[str, pa.Field] = {}
        for records in self._blocks():
            names = dict.fromkeys(name for record in records for name in record)
            if len(names.keys() | fields.keys()) > MAX_COLUMNS:
                raise ValueError(f"its records have more than {MAX_COLUMNS:,} different keys")
            for name in names:
                field = self._infer(name, [record.get(name) for record in records])
                fields[name] = widen(fields.get(name, field), field, self._is_table)
            self.num_rows += len(records)
            if self.num_rows >= enough_rows:
                break
        self.schema = pa.schema(fields.values())

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        fields, start = [field for field in schema if field.name in self.schema.names], 0
        for records in self._blocks():
            if wanted(start, start + len(records)).any():
                columns = {field.name: self._convert(field, [r.get(field.name) for r in records]) for field in fields}
                yield start, pa.record_batch(columns or {"": pa.nulls(len(records))})
            start += len(records)
            if start >= self.num_rows:
                return

    def _infer(self, name: str, values: list[Any]) -> pa.Field:
        if name == self._schema_column and not self._is_table:
            return json_field(name)  # a struct would give all schemas one order of properties
        try:
            kind = pa.array(values).type
        except (pa.ArrowException, OverflowError, UnicodeError):
            return json_field(name)
        if pa.types.is_floating(kind) and bool in map(type, values):
            return json_field(name)  # Arrow would turn true into 1.0
        may_be_numbers = self._is_table and pa.types.is_string(kind) and name not in self._prompt_names
        if may_be_numbers and all(map(WHOLE_NUMBER.fullmatch, filter(None, values))):
            kind = pa.int64()
        return pa.field(name, kind) if _suits_parquet(kind) else json_field(name)

    def _convert(self, field: pa.Field, values: list[Any]) -> pa.Array:
        if holds_json(field):
            return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
        return pa.array(values) if self._is_table else pa.array(values, field.type)

    def _blocks(self) -> Iterator[list[dict[str, Any]]]:
        block, size = [], 0
        try:
            for record, length in self._records():
                block.append(record)
                if (size := size + length + 64) >= BATCH_BYTES:
                    yield block
                    block, size = [], 0
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end + 10]
            raise ValueError(f"it is not UTF-8, near {near!r}. Save it as UTF-8") from None
        except RecursionError:
            raise ValueError("a record is nested too deeply") from None
        if block:
            yield block

    def _records(self) -> text.Records:
        with self._open() as source:
            is_array = not self._is_table and text.starts_json_array(source.read(BATCH_BYTES)) is not None
        with self._open() as source:
            if self._is_table:
                yield from text.delimited(source, self._max_chars, "," if self._file.format == "csv" else "\t")
            elif is_array:
                yield from text.json_array(source, self._max_chars)
            else:
                yield from text.json_lines(source, self._max_chars)

    def _open(self) -> TextIO:
        return io.TextIOWrapper(io.BufferedReader(self._file.open_stream(), BATCH_BYTES), encoding="utf-8-sig")


def widen(first: pa.Field, second: pa.Field, is_table: bool) -> pa.Field:
    """Whatever a text file holds can be kept as text."""
    common = common_field(first, second)
    if common is not None and _suits_parquet(common.type):
        return common
    return pa.field(first.name, pa.string()) if is_table else json_field(first.name)


def _suits_parquet(kind: pa.DataType) -> bool:
    """Parquet has no struct without members, and one with hundreds is a dictionary in disguise."""
    if pa.types.is_struct(kind):
        return 0 < kind.num_fields <= 256 and all(_suits_parquet(field.type) for field in kind)
    return not pa.types.is_list(kind) or _suits_parquet(kind.value_type)
