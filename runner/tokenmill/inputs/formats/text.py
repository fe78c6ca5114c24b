"""Parses JSON Lines, JSON, CSV and TSV into records, one at a time."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from tokenmill.inputs.formats import BATCH_BYTES

Records = Iterator[tuple[dict[str, Any], int]]
"""Each record, with the length of its text."""

_BENCHMARK_SAMPLES = re.compile(r'\s*\{.*?"samples"\s*:\s*\[(?=\s*\{[^{}]*"input_ids")', re.DOTALL)
_ID_LINE = re.compile(r"[\s,;\"]*-?[0-9][-+.eE0-9\s,;\"]*")
_NUMBERED_COLUMNS = ",".join(map(str, range(16)))
_QUOTING = """A cell that starts with " must be quoted as a whole, with each " in it doubled (in Spark, escape='"')"""
_SPACE = re.compile(r"\s*")


def json_lines(text: TextIO, max_chars: int) -> Records:
    for number, line in enumerate(_lines(text, max_chars), start=1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg} (column {error.pos + 1})") from None
        if not isinstance(record, dict):
            raise ValueError(f'line {number} should be a JSON object, such as {{"prompt": "Hello"}}')
        if number == 1 and record and all(isinstance(cells, dict) and "0" in cells for cells in record.values()):
            raise ValueError('it holds columns, as pandas writes by default. Save it with orient="records"')
        yield record, len(line)


def starts_json_array(head: str) -> int | None:
    """Where the records start in one array of them, or in gptManagerBenchmark's object. None for JSON Lines."""
    opening = re.match(r"\s*\[", head) or _BENCHMARK_SAMPLES.match(head)
    return opening.end() if opening else None


def json_array(text: TextIO, max_chars: int) -> Records:
    decoder, buffer = json.JSONDecoder(), text.read(BATCH_BYTES)
    position = starts_json_array(buffer) or 0
    opening, lines_before, separator = buffer[:position], 0, ""

    def skip_space(start: int) -> int:
        return _SPACE.match(buffer, start).end()  # type: ignore[union-attr]

    while True:
        try:
            start = skip_space(position)
            if buffer.startswith("]", start):
                break
            if not buffer.startswith(separator, start):
                raise json.JSONDecodeError("Expecting ',' or ']'", buffer, start)
            record, end = decoder.raw_decode(buffer, skip_space(start + len(separator)))
        except json.JSONDecodeError as error:
            pending = len(buffer) - position
            if pending <= max_chars and (more := text.read(max(BATCH_BYTES, pending))):
                lines_before += buffer.count("\n", 0, position)
                buffer, position = buffer[position:] + more, 0
                continue
            too_long = ", or its record is longer than input.max_row_mb" if pending > max_chars else ""
            raise ValueError(f"line {lines_before + error.lineno} is not JSON: {error.msg}{too_long}") from None
        if not isinstance(record, dict):
            raise ValueError(f'the array should hold objects, such as {{"prompt": "Hello"}}, not {record!r:.40}')
        yield record, end - position
        position, separator = end, ","
    try:
        json.loads(opening + buffer[start:] + text.read(max_chars))
    except json.JSONDecodeError as error:
        raise ValueError(f"what surrounds the array of records is not JSON: {error.msg}") from None


def delimited(text: TextIO, max_chars: int, delimiter: str) -> Records:
    """A table with a header, whose cells are strings or null; or TensorRT-LLM's bare lines of ids."""
    lines, leading = _lines(text, max_chars), []
    for line in lines:
        leading.append(line)
        if line.strip():
            break
    first = leading[-1] if leading else ""
    if delimiter not in first:  # spreadsheets in much of the world save "CSV" with semicolons
        delimiter = max(delimiter + ",;\t", key=first.count)
    csv.field_size_limit(max(max_chars, csv.field_size_limit()))
    is_spaced = f"{delimiter} " in first  # as people type it: `id, prompt`
    reader = csv.reader(chain(leading, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    # A line of just "" is how pandas writes a null in a file of one column.
    rows = (cells for cells in reader if cells == [""] or any(map(str.strip, cells)))
    try:
        yield from _id_rows(rows) if _is_line_of_ids(first) else _named_rows(rows, delimiter)
    except csv.Error as error:
        hint = f". {_QUOTING}" if "expected after" in str(error) else ""
        raise ValueError(f"line {reader.line_num}: {error}{hint}") from None


def _is_line_of_ids(first: str) -> bool:
    if first.lstrip(",").startswith(_NUMBERED_COLUMNS):
        raise ValueError("line 1 numbers the columns, as pandas does. Save ids with header=False and index=False")
    return bool(_ID_LINE.fullmatch(first))


def _id_rows(rows: Iterator[list[str]]) -> Records:
    for cells in rows:
        while cells and not cells[-1].strip():
            cells.pop()
        try:
            ids = list(map(int, cells))
        except ValueError:
            ids = list(map(_whole_number, cells))
        yield {"input_ids": ids}, 8 * len(cells)


def _whole_number(cell: str) -> int:
    """NumPy's `savetxt` writes 5 as 5.000000000000000000e+00."""
    with suppress(ValueError):
        if float(cell).is_integer():
            return int(float(cell))
    raise csv.Error(f"expected token ids with commas between them, not {cell!r:.40}")


def _named_rows(rows: Iterator[list[str]], delimiter: str) -> Records:
    header = [name.strip() for name in next(rows, [])]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise csv.Error(f"the header names {repeated[0]!r} twice")
    while header and not header[-1]:
        header.pop()
    for cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise csv.Error(
                f"{len(cells)} cells, but the header ({delimiter.join(header):.80}) has {len(header)}. "
                f"The header must be the first line, and a cell that holds {delimiter!r} must be in double quotes"
            )
        # A column without a name is pandas' index.
        yield {name: cell or None for name, cell in zip(header, cells, strict=False) if name}, sum(map(len, cells))


def _lines(text: TextIO, max_chars: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(max_chars + 1), ""), start=1):
        if len(line) > max_chars:
            raise ValueError(f"line {number} is longer than input.max_row_mb ({max_chars / 2**20:g} MiB)")
        if "\0" in line:
            raise ValueError(f"line {number} holds a null byte. Save the file as UTF-8 text")
        yield line
