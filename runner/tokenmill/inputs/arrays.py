"""What Arrow's own kernels lack for tables of long, ragged rows."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length: row i is `values[offsets[i]:offsets[i + 1]]`, and the first offset is 0."""

    values: NDArray[Any]
    offsets: Int64s

    @classmethod
    def of(cls, lists: pa.ListArray) -> "Ragged":
        """A null row is empty, and a null value is NaN."""
        return cls(lists.flatten().to_numpy(zero_copy_only=False), offsets_of(list_lengths(lists)))

    @classmethod
    def of_ids(cls, rows: list[list[int]]) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1]), offsets)

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    def __getitem__(self, row: int) -> NDArray[Any]:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def rows_of(self, positions: Int64s) -> Int64s:
        return np.searchsorted(self.offsets, positions, side="right") - 1

    def count(self, flags: Flags) -> Int64s:
        """How many values of each row are flagged."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.offsets))

    def keep(self, flags: Flags) -> "Ragged":
        return Ragged(self.values[flags], offsets_of(self.count(flags)))

    def cut(self, starts: Int64s, lengths: Int64s) -> "Ragged":
        if np.array_equal(lengths, self.lengths):
            return self
        return Ragged(self.values[ranges(self.offsets[:-1] + starts, lengths)], offsets_of(lengths))

    def to_ids(self, nulls: Flags | None = None) -> pa.ListArray:
        values = self.values.astype(np.int32, copy=False)
        mask = None if nulls is None else pa.array(nulls)
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), values, mask=mask)


def offsets_of(lengths: Int64s) -> Int64s:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Int64s, lengths: Int64s) -> Int64s:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def list_lengths(lists: pa.ListArray) -> Int64s:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def to_flags(booleans: pa.BooleanArray) -> Flags:
    return np.asarray(booleans.fill_null(False), np.bool_)


def keep_first(lists: pa.ListArray, lengths: Int64s) -> pa.ListArray:
    """Cut each list, of any type, to at most its length."""
    present = list_lengths(lists)
    lengths = np.minimum(lengths, present)
    if np.array_equal(lengths, present):
        return lists
    values = lists.values.take(ranges(lists.offsets.to_numpy()[:-1], lengths))
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), values, mask=lists.is_null())


def take_rows(table: pa.Table, indices: Int64s) -> pa.Table:
    """`table.take`, without first copying all of the table's batches into one."""
    batches = table.to_batches()
    if len(batches) <= 1 or not len(indices):
        return (table if len(indices) else table.slice(0, 0)).take(indices)
    starts = offsets_of(np.array([len(batch) for batch in batches]))
    ascending = np.argsort(indices, kind="stable")
    pieces = np.split(indices[ascending], np.searchsorted(indices[ascending], starts[1:-1]))
    taken = [
        batch.take(piece - start) for batch, piece, start in zip(batches, pieces, starts, strict=False) if len(piece)
    ]
    return pa.Table.from_batches(taken).combine_chunks().take(np.argsort(ascending))


def row_bytes(table: pa.Table) -> Int64s:
    """About how much memory each row takes."""
    sizes = [sum(map(value_bytes, batch.columns), np.zeros(len(batch), np.int64)) for batch in table.to_batches()]
    return np.concatenate([np.zeros(0, np.int64), *sizes])


def value_bytes(array: pa.Array) -> Int64s:
    kind = array.type
    if isinstance(kind, pa.JsonType):
        return value_bytes(array.storage)
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return np.asarray(pc.binary_length(array).fill_null(0), np.int64) + 4
    if pa.types.is_list(kind) and pa.types.is_primitive(kind.value_type) and not pa.types.is_null(kind.value_type):
        return list_lengths(array) * max(1, int(kind.value_type.bit_width) // 8) + 4
    if pa.types.is_list(kind):
        return np.diff(offsets_of(value_bytes(array.flatten()))[offsets_of(list_lengths(array))]) + 4
    if pa.types.is_struct(kind):
        return sum(map(value_bytes, array.flatten()), np.zeros(len(array), np.int64))
    return np.full(len(array), array.nbytes // max(1, len(array)), np.int64)


def split_by_size(sizes: Int64s, limit: float) -> list[tuple[int, int]]:
    """Consecutive spans, each within the limit or else a single row."""
    ends, spans, start = offsets_of(sizes), [], 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + int(limit), side="right")) - 1)
        spans.append((start, stop))
        start = stop
    return spans
