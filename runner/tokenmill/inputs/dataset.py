"""The input as one numbered sequence of rows, read in windows of bounded size."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import InvalidJob, JobFailed, TokenmillError
from tokenmill.inputs.arrays import Flags
from tokenmill.inputs.columns import common_field, conform, holds_json, plain_field, select_paths, split_path
from tokenmill.inputs.files import InputFile, find_files
from tokenmill.inputs.formats import Reader, Wanted
from tokenmill.inputs.formats.binary import ArrowReader, NpyReader, ParquetReader
from tokenmill.inputs.formats.records import RecordReader, Shapes
from tokenmill.inputs.formats.shapes import WHOLE_NUMBER
from tokenmill.inputs.formats.tables import NAMES_HINT
from tokenmill.inputs.layout import Layout, lay_out
from tokenmill.inputs.stamps import Stamp
from tokenmill.inputs.template import variable_name
from tokenmill.job.spec import Job

MIN_SCANNED_ROWS = 100_000
"""With `input.limit`, text files are scanned for their columns only this far, or to the limit."""

MAX_DEPTH = 40
"""Of lists and records within a column. Not much deeper, Arrow cannot pass it on, nor Parquet read it back."""

_BINARY_READERS: dict[str, Callable[[InputFile], Reader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "npy": NpyReader,
}
_BLOCK_BYTES = 2**24
_FLAGS_AT_ONCE = 2**20
_PLAN_BYTES_PER_ROW = 256
_THREADS = 8
_ROWS_SNIFFED = 16
_LIST_AS_TEXT = r"""(?s)^\[\s*(\d[\d\s,]*|\{\s*["'](role|content|from)["'].*)\]\s*$"""


def _all_rows(start: int, stop: int) -> Flags:
    return np.ones(stop - start, np.bool_)


@dataclass(frozen=True)
class Dataset:
    _job: Job
    files: list[InputFile]
    stamps: list[Stamp]
    """Of each file, from before it was first read."""
    _readers: list[tuple[InputFile, Reader]]
    """Of the files that have rows."""
    layout: Layout
    num_rows: int

    @property
    def has_mended_cells(self) -> bool:
        return any(isinstance(reader, RecordReader) and reader.has_mended_cells for _, reader in self._readers)

    @property
    def quoting(self) -> dict[str, bool | None]:
        """`Dialect.is_quoted` of each table, by its path. It goes by the rows up to `input.limit`."""
        texts = ((file, reader) for file, reader in self._readers if isinstance(reader, RecordReader))
        return {file.path: reader.dialect.is_quoted for file, reader in texts if reader.dialect}

    def rows_of_files(self) -> list[range]:
        """For each of `files`. Those past `input.limit` have none."""
        counts = {file.shown: reader.num_rows for file, reader in self._readers}
        ends = [min(end, self.num_rows) for end in accumulate(counts.get(file.shown, 0) for file in self.files)]
        return list(map(range, [0, *ends], ends))

    def windows(self, wanted: Wanted | None = None) -> Iterator[pa.Table]:
        """The wanted rows in input order. A window is several batches: take from it with `take_rows`."""
        limit, window = self._job.input.window_mb * 2**20, _Window()
        for whole in self.batches(wanted or _all_rows):
            row_size = whole.nbytes / len(whole) + _PLAN_BYTES_PER_ROW
            step = max(1, int(limit / row_size))
            for batch in (whole.slice(start, step) for start in range(0, len(whole), step)):
                size = int(row_size * len(batch))
                if window.size and (window.size + size > limit or batch.schema != window.schema):
                    yield window.take()
                window.add(batch, size)
        if window.size:
            yield window.take()

    def batches(self, wanted: Wanted = _all_rows) -> Iterator[pa.RecordBatch]:
        """As the files give them, a few megabytes at a time."""
        layout, first_row = self.layout, 0
        schema = layout.schema.insert(0, pa.field("row", pa.int64()))

        def wanted_in_file(first_row: int, start: int, stop: int) -> Flags:
            flags = np.zeros(stop - start, np.bool_)
            if (count := min(stop, self.num_rows - first_row) - start) > 0:
                flags[:count] = wanted(first_row + start, first_row + start + count)
            return flags

        for file, reader in self._readers:
            wanted_here = partial(wanted_in_file, first_row)
            end, reached = _end_of_wanted(wanted_here, reader.num_rows), 0
            if not end:
                first_row += reader.num_rows
                continue
            with _blaming(file, JobFailed):
                for start, batch in reader.batches(layout.sources, wanted_here):
                    reached = start + len(batch)
                    if (flags := wanted_here(start, reached)).any():
                        rows = pa.array(np.arange(first_row + start, first_row + reached))
                        columns = select_paths(conform(batch, layout.sources, file.partitions), layout.input_names)
                        batch = pa.record_batch([rows, *columns], schema=schema)
                        yield self._narrow(batch if flags.all() else batch.filter(flags))
                    if reached >= end:
                        break
                else:
                    raise ValueError("it has fewer rows than when the job started")
            first_row += reader.num_rows

    def _narrow(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Most tools write ids and masks as int64. A window holds far more of them in types that just fit."""
        if self.layout.kind != "ids":
            return batch
        for name, item in ((self.layout.prompt_column, pa.int32()), (self.layout.mask_column, pa.int8())):
            if name is not None and batch.schema.field(name).type.value_type in (pa.int64(), pa.uint64()):
                try:
                    narrow = batch[name].cast(pa.list_(item))
                except pa.ArrowInvalid:
                    continue
                batch = batch.set_column(batch.schema.get_field_index(name), name, narrow)
        return batch


def _end_of_wanted(wanted: Wanted, num_rows: int) -> int:
    """One more than the last wanted row, or 0. A block at a time, as a file may have billions."""
    for start in reversed(range(0, num_rows, _FLAGS_AT_ONCE)):
        stop = min(num_rows, start + _FLAGS_AT_ONCE)
        if (flags := wanted(start, stop)).any():
            return stop - int(flags[::-1].argmax())
    return 0


class _Window:
    """Joins batches into blocks as they come, since joining a whole window at once would hold it twice."""

    def __init__(self) -> None:
        self.schema: pa.Schema | None = None
        self.size = self._loose_size = 0
        self._blocks: list[pa.Table] = []
        self._loose: list[pa.RecordBatch] = []

    def add(self, batch: pa.RecordBatch, size: int) -> None:
        self._loose.append(batch)
        self.schema, self.size, self._loose_size = batch.schema, self.size + size, self._loose_size + size
        if self._loose_size >= _BLOCK_BYTES:
            self._close_block()

    def take(self) -> pa.Table:
        """All that was added, which it then lets go."""
        self._close_block()
        table, self._blocks, self.size = pa.concat_tables(self._blocks), [], 0
        return table

    def _close_block(self) -> None:
        if self._loose:
            self._blocks.append(pa.Table.from_batches(self._loose).combine_chunks())
        self._loose, self._loose_size = [], 0
        pa.default_memory_pool().release_unused()  # or it keeps the last window's pages beside the next one's


def open_dataset(job: Job, files: list[InputFile] | None = None) -> Dataset:
    """Looks at every file, so that a bad one is found before a model loads. `files` are the job's, in another order."""
    files = files or find_files(job)
    with ThreadPoolExecutor(_THREADS) as pool:
        stamps = list(pool.map(_stamp, files))
    if (job.input.names or job.input.quoted is not None) and not any(file.format in ("csv", "tsv") for file in files):
        raise InvalidJob(f"input.names and input.quoted are for CSV and TSV, and {files[0].shown} is neither")
    readers = [(file, reader) for file, reader in _open_readers(files, job) if reader.num_rows]
    if not readers:
        raise InvalidJob(f"input.path: there are no rows in {', '.join(job.input.path)}")
    partitions = _partition_fields(file for file, _ in readers)
    try:
        schema = _common_schema(readers)
    except RecursionError:
        raise InvalidJob(f"input.path: a column is nested far more than {MAX_DEPTH} deep") from None
    schema = pa.schema([*schema, *(field for field in partitions if field.name not in schema.names)])
    try:
        layout = lay_out(schema, {field.name for field in partitions}, job)
    except InvalidJob as error:
        file, reader = readers[0]
        is_header_odd = not all(re.fullmatch(r"[^\W\d][\w-]*( [\w-]+)?", name) for name in reader.schema.names)
        hint = f". {NAMES_HINT}" if file.format in ("csv", "tsv") and is_header_odd and not job.input.names else ""
        raise InvalidJob(f"{file.shown}: {error}{hint}") from None
    _check_files(readers, layout)
    num_rows = sum(reader.num_rows for _, reader in readers)
    if layout.kind == "text":
        _refuse_lists_as_text(Dataset(job, files, stamps, readers, layout, min(num_rows, _ROWS_SNIFFED)))
    _refuse_absent_members(Dataset(job, files, stamps, readers, layout, num_rows), job)
    return Dataset(job, files, stamps, readers, layout, min(num_rows, job.input.limit or num_rows))


@contextmanager
def _blaming(file: InputFile, when_unreachable: type[TokenmillError] = InvalidJob) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise when_unreachable(f"{file.shown}: {error}") from None
    except (ValueError, pa.ArrowException) as error:
        raise InvalidJob(f"{file.shown}: {error}") from None
    except RecursionError:
        raise InvalidJob(f"{file.shown}: a record is nested too deeply") from None


def _stamp(file: InputFile) -> Stamp:
    with _blaming(file):
        return file.stamp()


def _open_readers(files: list[InputFile], job: Job) -> Iterator[tuple[InputFile, Reader]]:
    def open_binary(file: InputFile) -> Reader | None:
        with _blaming(file):
            return _BINARY_READERS[file.format](file) if file.format in _BINARY_READERS else None

    shapes, enough_rows = Shapes(), max(job.input.limit or sys.maxsize, MIN_SCANNED_ROWS)
    with ThreadPoolExecutor(_THREADS) as pool:
        for file, reader in zip(files, pool.map(open_binary, files), strict=True):
            if reader is None:
                if enough_rows <= 0:
                    continue
                with _blaming(file):
                    reader = RecordReader(file, job.input, shapes, enough_rows)
            enough_rows -= reader.num_rows
            yield file, reader


def _refuse_lists_as_text(head: Dataset) -> None:
    """Ids or chats that were saved as strings would be tokenised, brackets and all."""
    name = head.layout.prompt_column
    if pc.all(pc.match_substring_regex(next(head.windows())[name], _LIST_AS_TEXT)).as_py():
        raise InvalidJob(
            f"input.column: {name} holds lists written as text. To have them read as lists, call the column input_ids "
            f'or messages. To send them as text, set input.template: "{{{{ {variable_name(name)} }}}}"'
        )


def _refuse_absent_members(dataset: Dataset, job: Job) -> None:
    """No schema says what is within JSON, so a misspelt path would be null in every row. As a rule, row 0 has it."""
    layout = dataset.layout
    named = {job.input.column, job.input.answer, *job.input.chat_columns.values(), *job.sampling.columns.values()}
    named.update(job.output.columns or ())
    unseen = {path for path in layout.input_names if path in named and path not in layout.sources.names}
    unseen = {path for path in unseen if holds_json(layout.schema.field(path))}
    for batch in dataset.batches() if unseen else ():
        if not (unseen := {path for path in unseen if batch[path].null_count == len(batch)}):
            return
    if unseen:
        raise InvalidJob(f"{dataset.files[0].shown}: no row has a value at {', '.join(sorted(unseen))}")


def _common_schema(readers: list[tuple[InputFile, Reader]]) -> pa.Schema:
    """A column whose files disagree keeps its first type here; that matters only if the job uses it."""
    fields: dict[str, pa.Field] = {}
    for file, reader in readers:
        if len(set(reader.schema.names)) < len(reader.schema):
            raise InvalidJob(f"{file.shown}: two columns have the same name, among {', '.join(reader.schema.names)}")
        for field in map(plain_field, reader.schema):
            known = fields.get(field.name, field)
            fields[field.name] = common_field(known, field) or known
    return pa.schema(fields.values())


def _partition_fields(files: Iterable[InputFile]) -> list[pa.Field]:
    is_number: dict[str, bool] = {}
    for file in files:
        for key, value in file.partitions.items():
            is_number[key] = is_number.get(key, True) and (value is None or bool(WHOLE_NUMBER.fullmatch(value)))
    return [pa.field(key, pa.int64() if number else pa.string()) for key, number in is_number.items()]


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [each.field(index).type for each in level for index in range(each.num_fields)]:
        depth += 1
    return depth


def _check_files(readers: list[tuple[InputFile, Reader]], layout: Layout) -> None:
    is_one_column = layout.kind not in ("template", "rollout")
    prompt = split_path(next(iter(layout.prompt_columns)), layout.sources.names)[0] if is_one_column else None
    for file, reader in readers:
        own = {field.name: plain_field(field) for field in reader.schema}
        for field, name in zip(layout.sources, layout.sources.names, strict=True):
            if name not in own:
                if name == prompt and name not in file.partitions:
                    raise InvalidJob(f"{file.shown}: it lacks the prompt column, {name}. It has: {', '.join(own)}")
            elif _depth(own[name].type) > MAX_DEPTH:
                raise InvalidJob(
                    f"{file.shown}: the column {name} is nested more than {MAX_DEPTH} deep. "
                    "Save it as JSON text, or leave it out of output.columns"
                )
            elif common_field(field, own[name]) is None:
                raise InvalidJob(
                    f"{file.shown}: the column {name} is {own[name].type} here, but {field.type} in the files before. "
                    "If the job does not need it, leave it out of output.columns"
                )
