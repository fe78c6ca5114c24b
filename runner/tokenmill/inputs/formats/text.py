"""Parses JSON Lines, JSON and plain text into records, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tokenmill.inputs.formats import BATCH_BYTES

Records = Iterator[tuple[dict[str, Any], int]]
"""Each record, with the length of its text."""

MAX_BLANK_LINES = 2_000_000
"""In a file of hardly anything else. A spreadsheet may save a million."""

_BLANK = " \t\r\n\f\v,;"
_BENCHMARK_SAMPLES = re.compile(r'\s*\{.*?"samples"\s*:\s*\[(?=\s*\{[^{}]*"input_ids")', re.DOTALL)
_SPACE = re.compile(r"\s*")


def plain_lines(lines: Iterator[str]) -> Records:
    return (({"text": line.rstrip("\r\n")}, len(line)) for line in lines if not line.isspace())


def json_lines(lines: Iterator[str], decoder: json.JSONDecoder) -> Records:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        try:
            record = decoder.decode(line)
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


def json_array(text: TextIO, max_chars: int, decoder: json.JSONDecoder) -> Records:
    buffer = text.read(BATCH_BYTES)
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


def lines(text: TextIO, max_chars: int) -> Iterator[str]:
    num_blank = 0
    for number, line in enumerate(iter(lambda: text.readline(max_chars + 1), ""), start=1):
        if len(line) > max_chars:
            raise ValueError(f"line {number} is longer than input.max_row_mb ({max_chars / 2**20:g} MiB)")
        if "\0" in line:
            raise ValueError(f"line {number} holds a null byte. Save the file as UTF-8 text")
        if not line.lstrip(_BLANK) and (num_blank := num_blank + 1) > max(MAX_BLANK_LINES, 0.99 * number):
            raise ValueError(f"{num_blank:,} of its first {number:,} lines are blank. Remove them")
        yield line
