"""A reader for each kind of input file."""

from collections.abc import Callable, Iterator
from typing import Protocol

import pyarrow as pa

from tokenmill.inputs.arrays import Flags

Wanted = Callable[[int, int], Flags]
"""Which of the rows from start to stop are still to do."""

BATCH_BYTES = 2**21


class Reader(Protocol):
    """One file. What is wrong with it is raised as `ValueError`, `OSError` or Arrow's own error."""

    num_rows: int

    @property
    def schema(self) -> pa.Schema: ...

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Batches of about `BATCH_BYTES`, each with the number of its first row in the file.

        They hold those of the schema's columns that the file has, in a type that casts to the schema's. Rows that are
        not wanted may be left out.
        """
