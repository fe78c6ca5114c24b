"""Parses CSV and TSV into records, one at a time."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tokenmill.inputs.formats.text import Records

log = logging.getLogger(__name__)

NAMES_HINT = "If the file has no header line, add one or list its columns in input.names"

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_ID_LINE = re.compile(r"[\s,;\"]*-?[0-9][-+.eE0-9\s,;\"]*")
_NUMBER = re.compile(r"-?[0-9][0-9.]*")
_NUMBERED_COLUMNS = ",".join(map(str, range(16)))
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_QUOTING = (
    """A cell that starts with " must be quoted as a whole, with each " in it doubled (in Spark, escape='"'). """
    "If quotes in this file are plain characters, set input.quoted: false"
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_spaced: bool
    """As people type it: `id, prompt`."""
    is_quoted: bool | None
    """None if no quote was met."""
    names: Sequence[str] | None
    """Of the columns of a file without a header."""
    first_line: int
    """The number of the header, or of the first row."""
    holds_ids: bool
    """Whether it is TensorRT-LLM's format: no header, and a prompt's ids on each line."""

    def reader(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_NONE if self.is_quoted is False else csv.QUOTE_MINIMAL
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True, quoting=quoting
        )


def find_dialect(
    lines: Iterator[str], delimiter: str, names: Sequence[str] | None, is_quoted: bool | None, shown: str
) -> Dialect:
    """`delimiter` is what the file's name says."""
    numbered = enumerate(lines, start=1)
    filled = ((number, line) for number, line in numbered if line.strip())
    number, first = next(filled, (1, ""))
    if stated := _SEPARATOR_LINE.fullmatch(first):  # Excel's
        delimiter, (number, first) = stated[1], next(filled, (number + 1, ""))
    elif delimiter not in first and len(names or "..") > 1:  # in much of the world, "CSV" has semicolons
        delimiter = max(delimiter + ",;\t", key=first.count)
    if names is None and first.lstrip(",").startswith(_NUMBERED_COLUMNS):
        raise ValueError("line 1 numbers the columns, as pandas does. Save ids with header=False and index=False")
    holds_ids = names is None and bool(_ID_LINE.fullmatch(first))
    is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ") if names else f"{delimiter} " in first
    dialect = Dialect(delimiter, is_spaced, is_quoted is not False, names, number, holds_ids)
    if is_quoted is not None or holds_ids or (names is None and '"' in first and delimiter == "\t"):
        return dialect
    width = len(names or next(csv.reader([first], delimiter=delimiter), []))
    return replace(dialect, is_quoted=_has_quoting(chain([(number, first)], numbered), dialect, width, shown))


def _has_quoting(lines: Iterator[tuple[int, str]], dialect: Dialect, width: int, shown: str) -> bool | None:
    """Whether quotes enclose cells. Many TSV files have no quoting, and in any file a stray quote could join rows."""
    is_tsv, has_stray, joined = dialect.delimiter == "\t", False, ""
    spanned: list[str] = []
    for number, line in lines:
        if '"' not in line:
            continue
        spanned = [line]
        try:
            cells = next(dialect.reader(chain([line], _noting(lines, spanned))))
        except csv.Error:
            return not is_tsv or '\\"' in line
        if len(spanned) > 1 and len(cells) == width and not _look_like_rows(spanned, cells, dialect):
            return True
        if len(spanned) > 1:
            joined = joined or f"a quote joins lines {number} to {number + len(spanned) - 1} into one row"
        elif is_tsv and len(cells) == width and "\t" in "".join(cells):
            return True
        elif is_tsv:
            has_stray |= not _is_quoted_as_writers_do(line.rstrip("\r\n").split("\t"))
    if joined and width == 1 and not has_stray:
        log.warning("%s: %s. If each line is a row, set input.quoted: false", shown, joined)
        return True
    if joined and not is_tsv:
        raise ValueError(
            f"{joined}, but each looks like a row of its own. Mend the quote, or set input.quoted: false if quotes "
            "in this file are plain characters, or input.quoted: true if that is one row"
        )
    if joined and not has_stray:
        log.warning("%s: each line is read as a row. If %s, set input.quoted: true", shown, joined)
    return not (joined or has_stray) if spanned else None


def _noting(lines: Iterator[tuple[int, str]], taken: list[str]) -> Iterator[str]:
    for _, line in lines:
        taken.append(line)
        yield line


def _look_like_rows(lines: list[str], row: list[str], dialect: Dialect) -> bool:
    """Whether the lines that were joined into `row` each have as many cells, and numbers where it has them."""
    delimiter = dialect.delimiter
    numbers = [index for index, cell in enumerate(row) if _NUMBER.fullmatch(cell)]

    def cells_of(line: str) -> list[str]:
        """A comma with a space after it is prose."""
        prose = "" if dialect.is_spaced or delimiter == "\t" else "(?! )"
        return re.split(re.escape(delimiter) + prose, line.rstrip("\r\n"))

    def is_row(line: str) -> bool:
        if len(cells := cells_of(line)) != len(row) or not cells[0] or '""' in line:
            return False
        return all(_NUMBER.fullmatch(cells[index].strip(' "') or "0") for index in numbers)

    # A cell's own lines are seldom that regular, while among rows an odd one may be.
    share = sum(map(is_row, lines)) / len(lines)
    return share == 1 if len(row) == 1 else share > 0.5


def _is_quoted_as_writers_do(cells: list[str]) -> bool:
    """They quote every cell, or those that are empty or hold a quote or (in Excel) a comma."""
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return False
    return len(quoted) == len(cells) > 1 or all('""' in cell or "," in cell for cell in quoted)


def table_rows(lines: Iterator[str], dialect: Dialect) -> Records:
    """Cells are strings or null, and keep all their characters."""
    for _ in range(dialect.first_line - 1):
        next(lines)
    reader = dialect.reader(lines)
    # A line of just "" is how pandas writes a null in a file of one column.
    rows = (cells for cells in reader if cells == [""] or any(map(str.strip, cells)))
    try:
        yield from _id_rows(rows) if dialect.holds_ids else _named_rows(rows, dialect)
    except csv.Error as error:
        hint = f". {_QUOTING}" if re.search("expected after|end of data", str(error)) else ""
        raise ValueError(f"line {dialect.first_line - 1 + reader.line_num}: {error}{hint}") from None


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


def _named_rows(rows: Iterator[list[str]], dialect: Dialect) -> Records:
    first = next(rows, [])
    header = [name.strip() for name in first]
    if dialect.names and header != list(dialect.names):
        header, rows = list(dialect.names), chain([first] if first else [], rows)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise csv.Error(f"the header names {repeated[0]!r} twice. {NAMES_HINT}")
    while header and not header[-1]:
        header.pop()
    for cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise csv.Error(_misfit(len(cells), header, dialect))
        # A column without a name is pandas' index.
        yield {name: cell or None for name, cell in zip(header, cells, strict=False) if name}, sum(map(len, cells))


def _misfit(num_cells: int, header: list[str], dialect: Dialect) -> str:
    advice = f"A cell that holds {dialect.delimiter!r} must be in double quotes"
    if dialect.is_quoted is False:
        advice = "Quotes in this file are read as plain characters; if they enclose cells, set input.quoted: true"
    elif len(header) == 1:
        advice += ". For one prompt a line, with no header, set input.format: txt"
    if dialect.names:
        return f"{num_cells} cells, but input.names has {len(header)}. {advice}"
    shown = f"{dialect.delimiter.join(header):.80}"
    return f"{num_cells} cells, but the header ({shown}) has {len(header)}. It must be the first line. {advice}"
