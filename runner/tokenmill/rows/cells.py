"""Reads the cells that a prompt is made from. One that cannot be read costs only its own row."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tokenmill.errors import ErrorCode
from tokenmill.inputs.columns import python_values

_LONGEST_LITERAL_CHARS = 2**20  # Python's parser takes hundreds of bytes for each item
_NUMPY_GAP = re.compile(r"(?<=\})\s*\n\s*(?=\{)")  # where NumPy prints no comma. Within a string, a line break is \n


class BadRow(Exception):
    """Its arguments are the error code and the message."""


def cell_values(chunk: pa.Table, name: str) -> list[Any]:
    """Parquet can hold what Python cannot, such as a string that is not UTF-8. Such a cell is a `BadRow`."""
    try:
        return python_values(chunk, name)
    except (ValueError, OverflowError) as error:
        if len(chunk) == 1:
            return [BadRow(ErrorCode.BAD_TEXT, f"{name} cannot be read: {error}")]
        return cell_values(chunk.slice(0, len(chunk) // 2), name) + cell_values(chunk.slice(len(chunk) // 2), name)


def parse_text(text: str) -> Any:
    """A value written as JSON, or as pandas writes it into a CSV cell. Raises `ValueError`."""
    try:
        try:
            return json.loads(text)
        except ValueError:
            if len(text) > _LONGEST_LITERAL_CHARS:
                raise
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            literal = ast.literal_eval(_NUMPY_GAP.sub(",", text.strip()))
        return json.loads(json.dumps(literal))  # which refuses sets, bytes and NumPy's ... for what it left out
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


def parse_list(cell: Any) -> Any:
    """Ids or messages in a column of strings."""
    try:
        return parse_text(cell) if isinstance(cell, str) and cell else cell
    except ValueError:
        advice = ". From pandas, save the table with to_parquet" if cell.startswith("[") else ""
        raise BadRow(ErrorCode.BAD_PROMPT, f"expected a list in JSON, not {cell!r:.60}{advice}") from None


def checked_ids(ids: Any) -> list[int]:
    if not isinstance(ids, list):
        raise BadRow(ErrorCode.BAD_PROMPT, f"expected a list of token ids, not {ids!r:.60}")
    for position, value in enumerate(ids):
        if type(value) is not int or abs(value) >= 2**63:
            raise BadRow(ErrorCode.BAD_TOKEN_ID, f"token {position} is {value!r:.60}, which is not a token id")
    return ids


def chat_option(name: str, cell: Any) -> Any:
    """The value that a cell stands for: to a template, the text `false` would be true."""
    if isinstance(cell, BadRow):
        raise cell
    if name in ("tools", "documents"):
        return _records(name, cell)
    if isinstance(cell, str) and cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError):
            return parse_text(cell)
    return None if cell != cell else cell


def _records(name: str, cell: Any) -> list[dict[str, Any]] | None:
    """Data sets often keep each tool, or the list of them, as JSON text."""

    def parsed(value: Any) -> Any:
        return parse_text(value.strip() or "null") if isinstance(value, str) else value

    with suppress(ValueError):
        if (value := parsed(cell)) is None:
            return None
        records = list(map(parsed, value)) if isinstance(value, list) else [value]
        if all(isinstance(record, dict) for record in records):
            return records
    way_out = ". To leave the column unused, set input.chat_options: {tools: null}" if name == "tools" else ""
    raise BadRow(ErrorCode.BAD_OPTION, f"{name} should be a list of records, not {cell!r:.60}{way_out}")
