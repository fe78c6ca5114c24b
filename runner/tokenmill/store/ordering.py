"""Puts results into input order in bounded memory: a distribution sort on the row number, by way of temporary files."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

SORT_BYTES = 64 << 20
_MOST_BUCKETS = 128
_SPILL = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def in_input_order(
    tables: Iterable[pa.Table], rows: range, num_bytes: int, scratch: Path | None, sort_bytes: int = SORT_BYTES
) -> Iterator[pa.Table]:
    """`tables` hold about `num_bytes` of the given rows. Each table that comes out holds whole rows."""
    if num_bytes <= sort_bytes or len(rows) == 1:
        if held := list(tables):
            yield pa.concat_tables(held).sort_by([("row", "ascending"), ("sample", "ascending")])
        return
    rows_per_bucket = -(-len(rows) // min(_MOST_BUCKETS, 2 * -(-num_bytes // sort_bytes)))
    with tempfile.TemporaryDirectory(prefix=".tokenmill-sort-", dir=scratch) as folder:
        for bucket, size in sorted(_distribute(tables, rows.start, rows_per_bucket, Path(folder)).items()):
            its_rows = rows[bucket * rows_per_bucket :][:rows_per_bucket]
            yield from in_input_order(_consume(Path(folder, str(bucket))), its_rows, size, scratch, sort_bytes)


def _distribute(tables: Iterable[pa.Table], first_row: int, rows_per_bucket: int, folder: Path) -> dict[int, int]:
    """Write each bucket to a file named by its number, and return their sizes in memory."""
    sizes: dict[int, int] = {}
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for table in tables:
            buckets = (table["row"].to_numpy() - first_row) // rows_per_bucket
            for bucket in np.unique(buckets).tolist():
                if bucket not in writers:
                    stream = pa.ipc.new_stream(str(folder / str(bucket)), table.schema, options=_SPILL)
                    writers[bucket] = stack.enter_context(stream)
                piece = table.take(np.flatnonzero(buckets == bucket))
                writers[bucket].write_table(piece)
                sizes[bucket] = sizes.get(bucket, 0) + piece.nbytes
    return sizes


def _consume(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    path.unlink()
