"""Keeps input rows from when they are prepared until they finish."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa

from tokenmill.inputs.arrays import Flags, Int64s, row_bytes

_WORTH_COMPACTING_BYTES = 2**16


@dataclass
class _Chunk:
    table: pa.Table
    sizes: Int64s
    is_held: Flags


class PendingRows:
    """Tables with a `row` column. One slow row does not keep the rest of its table in memory."""

    def __init__(self) -> None:
        self._chunks: dict[int, _Chunk] = {}
        self._places: dict[int, tuple[int, int]] = {}  # each row's chunk, and its index there
        self._numbers = count()
        self.nbytes = 0

    def add(self, table: pa.Table) -> None:
        rows = table["row"].to_numpy().tolist()
        self.drop(rows)
        if rows:
            number, sizes = next(self._numbers), row_bytes(table)
            self._chunks[number] = _Chunk(table, sizes, np.ones(len(rows), np.bool_))
            self._places.update((row, (number, index)) for index, row in enumerate(rows))
            self.nbytes += int(sizes.sum())

    def sizes(self, rows: list[int]) -> Int64s:
        sizes = np.zeros(len(rows), np.int64)
        for number, positions, indices in self._by_chunk([self._places[row] for row in rows]):
            sizes[positions] = self._chunks[number].sizes[indices]
        return sizes

    def take(self, rows: list[int]) -> pa.Table:
        """These rows, in this order."""
        groups = self._by_chunk([self._places[row] for row in rows])
        pieces = [self._chunks[number].table.take(indices) for number, _, indices in groups]
        if len(pieces) == 1:
            return pieces[0]
        return pa.concat_tables(pieces).take(np.argsort(np.concatenate([positions for _, positions, _ in groups])))

    def drop(self, rows: list[int]) -> None:
        """Rows that are not held are ignored."""
        for number, _, indices in self._by_chunk([self._places.pop(row) for row in rows if row in self._places]):
            chunk = self._chunks[number]
            chunk.is_held[indices] = False
            held, total = int(chunk.sizes[chunk.is_held].sum()), int(chunk.sizes.sum())
            if held == 0 or total > max(2 * held, _WORTH_COMPACTING_BYTES):
                rest = chunk.table.filter(chunk.is_held)
                for row in rest["row"].to_numpy().tolist():
                    del self._places[row]
                del self._chunks[number]
                self.nbytes -= total
                self.add(rest)

    @staticmethod
    def _by_chunk(places: list[tuple[int, int]]) -> list[tuple[int, Int64s, Int64s]]:
        """Each chunk, with the positions of its places among those given and their indices in it."""
        if not places:
            return []
        numbers, indices = np.array(places).T
        order = np.argsort(numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        return [(int(numbers[positions[0]]), positions, indices[positions]) for positions in groups]
