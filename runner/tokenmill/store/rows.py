"""A set of row numbers."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Rows = NDArray[np.int64]
NO_ROWS: Rows = np.empty(0, np.int64)


def rows_in(results: pa.Table) -> Rows:
    """Each once, however many samples it has."""
    return np.asarray(results["row"].to_numpy()[results["sample"].to_numpy() == 0])


class RowSet:
    """Some of the rows below `capacity`, at one bit each."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._bits = np.zeros(-(-capacity // 8), np.uint8)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, rows: Rows) -> None:
        """`rows` holds no row twice."""
        self._size += len(rows) - int(self.contains(rows).sum())
        np.bitwise_or.at(self._bits, rows >> 3, (1 << (rows & 7)).astype(np.uint8))

    def end(self) -> int:
        """One more than the highest row, or 0."""
        used = self._bits.tobytes().rstrip(b"\0")
        return 8 * (len(used) - 1) + used[-1].bit_length() if used else 0

    def contains(self, rows: Rows) -> NDArray[np.bool_]:
        return np.asarray((self._bits[rows >> 3] >> (rows & 7)) & 1, np.bool_)

    def missing(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of the rows from `start` up to `stop` are not in the set."""
        bits = np.unpackbits(self._bits[start >> 3 : (stop + 7) >> 3], bitorder="little")
        return np.asarray(bits[start & 7 :][: stop - start] == 0)
