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
        sizes = _distribute(_joined(tables, sort_bytes // 2), rows.start, rows_per_bucket, Path(folder))
        for bucket, size in sorted(sizes.items()):
            its_rows = rows[bucket * rows_per_bucket :][:rows_per_bucket]
            yield from in_input_order(_consume(Path(folder, str(bucket))), its_rows, size, scratch, sort_bytes)


def _distribute(tables: Iterable[pa.Table], first_row: int, rows_per_bucket: int, folder: Path) -> dict[int, int]:
    """Write each bucket to a file named by its number, and return their sizes in memory."""
    sizes: dict[int, int] = {}
    writers: dict[int, pa.ipc.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for table in tables:
            buckets = (table["row"].to_numpy() - first_row) // rows_per_bucket
            grouped, start = table.take(np.argsort(buckets, kind="stable")), 0
            for bucket, count in enumerate(np.bincount(buckets).tolist()):
                if not count:
                    continue
                if bucket not in writers:
                    stream = pa.ipc.new_stream(str(folder / str(bucket)), table.schema, options=_SPILL)
                    writers[bucket] = stack.enter_context(stream)
                piece, start = grouped.slice(start, count), start + count
                writers[bucket].write_table(piece)
                sizes[bucket] = sizes.get(bucket, 0) + piece.nbytes
    return sizes


def _joined(tables: Iterable[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    """Small tables would fall into pieces too small to be worth a write."""
    held, num_bytes = [], 0
    for table in tables:
        held.append(table)
        if (num_bytes := num_bytes + table.nbytes) >= least_bytes:
            yield pa.concat_tables(held)
            held, num_bytes = [], 0
    if held:
        yield pa.concat_tables(held)


def _consume(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    path.unlink()
