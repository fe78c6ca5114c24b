"""Gives the records of a text file a schema, and reads them as Arrow batches."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa

from tokenmill.inputs.columns import holds_json, json_array
from tokenmill.inputs.files import InputFile
from tokenmill.inputs.formats import BATCH_BYTES, Wanted, tables, text
from tokenmill.inputs.formats.shapes import CellShape, JsonShape
from tokenmill.inputs.layout import PROMPT_NAMES
from tokenmill.job.io import Input

MAX_COLUMNS = 4096
_DELIMITERS = {"csv": ",", "tsv": "\t"}


class Shapes:
    """Of the columns of all of an input's text files, so that their types never clash."""

    def __init__(self) -> None:
        self.of_json: dict[str, JsonShape | CellShape] = defaultdict(JsonShape)
        self.of_cells: dict[str, JsonShape | CellShape] = defaultdict(CellShape)


class RecordReader:
    """Reads the file once to count its rows and find its types, stopping once it has `enough_rows`."""

    def __init__(self, file: InputFile, settings: Input, shapes: Shapes, enough_rows: int) -> None:
        self._file, self._max_chars = file, int(settings.max_row_mb * 2**20)
        self.dialect = self._find_dialect(settings, enough_rows) if file.format in _DELIMITERS else None
        self._has_cells = file.format == "txt" or (self.dialect is not None and not self.dialect.holds_ids)
        self._shapes = shapes.of_cells if self._has_cells else shapes.of_json
        self._texts = {settings.column, *PROMPT_NAMES} if self._has_cells else set()
        self._names: dict[str, None] = {}
        self._decoder = json.JSONDecoder(parse_constant=self._constant)
        self.num_rows = 0
        self.has_mended_cells = self.dialect is not None and self.dialect.is_quoted is False
        """Whether it holds what 0.1.0 read otherwise: quotes as characters, a carriage return in a cell, or NaN."""
        for records in self._blocks():
            self._names |= (names := dict.fromkeys(chain.from_iterable(records)))
            if len(self._names) > MAX_COLUMNS:
                raise ValueError(f"its records have more than {MAX_COLUMNS:,} different keys")
            for name in names.keys() - self._texts:
                self._shapes[name].add([record.get(name) for record in records])
            if self._has_cells:
                self.has_mended_cells |= "\r" in "".join(filter(None, chain.from_iterable(map(dict.values, records))))
            self.num_rows += len(records)
            if self.num_rows >= enough_rows:
                break

    @property
    def schema(self) -> pa.Schema:
        """It is final once all the files have been scanned."""
        return pa.schema(
            pa.field(name, pa.string()) if name in self._texts else self._shapes[name].field(name)
            for name in self._names
        )

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        fields, start = [field for field in self.schema if field.name in schema.names], 0
        for records in self._blocks():
            if wanted(start, start + len(records)).any():
                arrays = [self._convert(field, [record.get(field.name) for record in records]) for field in fields]
                yield start, pa.record_batch(arrays or [pa.nulls(len(records))], pa.schema(fields or {"": pa.null()}))
            start += len(records)
            if start >= self.num_rows:
                return

    def _convert(self, field: pa.Field, values: list[Any]) -> pa.Array:
        if holds_json(field):
            return json_array(values)
        return pa.array(values).cast(field.type) if self._has_cells else pa.array(values, field.type)

    def _find_dialect(self, settings: Input, enough_rows: int) -> tables.Dialect:
        csv.field_size_limit(max(self._max_chars, csv.field_size_limit()))
        with self._open() as source:
            lines, delimiter = islice(text.lines(source, self._max_chars), enough_rows), _DELIMITERS[self._file.format]
            return tables.find_dialect(lines, delimiter, settings.names, settings.quoted, self._file.shown)

    def _blocks(self) -> Iterator[list[dict[str, Any]]]:
        block, size = [], 0
        for record, length in self._records():
            block.append(record)
            if (size := size + length + 64) >= BATCH_BYTES:
                yield block
                block, size = [], 0
        if block:
            yield block

    def _records(self) -> text.Records:
        with self._open() as source:
            is_array = "json" in self._file.format and text.starts_json_array(source.read(BATCH_BYTES)) is not None
        with self._open() as source:
            lines = text.lines(source, self._max_chars)
            if self.dialect:
                yield from tables.table_rows(lines, self.dialect)
            elif self._file.format == "txt":
                yield from text.plain_lines(lines)
            elif is_array:
                yield from text.json_array(source, self._max_chars, self._decoder)
            else:
                yield from text.json_lines(lines, self._decoder)

    def _constant(self, name: str) -> float | None:
        """NaN is how Python writes the null of a DataFrame."""
        self.has_mended_cells = True
        return None if name == "NaN" else float(name)

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        stream = io.BufferedReader(self._file.open_stream(), BATCH_BYTES)
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as source:
                yield source
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.end + 10]
            raise ValueError(f"it is not UTF-8, near {near!r}. Save it as UTF-8") from None
        except RecursionError:
            raise ValueError("a record is nested too deeply") from None
