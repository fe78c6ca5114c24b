"""Parquet, Arrow and NumPy files."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.inputs.files import InputFile
from tokenmill.inputs.formats import BATCH_BYTES, Wanted

_MAX_BATCH_ROWS = 1024


class ParquetReader:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with file.open() as source:
            parquet = pq.ParquetFile(source)
            self.schema, self.num_rows = parquet.schema_arrow, int(parquet.metadata.num_rows)

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        columns = [name for name in schema.names if name in self.schema.names]
        with self._file.open() as source:
            # With these two settings Arrow reads page by page, however large the row group.
            parquet = pq.ParquetFile(source, buffer_size=BATCH_BYTES, pre_buffer=False)
            stop, batch_rows = 0, 1
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                start, stop = stop, stop + group.num_rows
                if not wanted(start, stop).any():
                    continue
                # Stored sizes say little of repetitive columns, so batches start small and grow while they fit.
                most_rows = min(_MAX_BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size) + 1)
                for batch in parquet.iter_batches(min(batch_rows, most_rows), [index], columns, use_threads=False):
                    yield start, batch
                    start += len(batch)
                    fitting = BATCH_BYTES * len(batch) // max(1, batch.get_total_buffer_size()) + 1
                    batch_rows = min(4 * batch_rows, fitting, most_rows)
                    parquet.reader.set_batch_size(batch_rows)


class ArrowReader:
    """Arrow's stream format, which `datasets` saves, and its file format, also known as Feather."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self.schema, self.num_rows = pa.schema([]), 0
        for batch in self._read():
            self.schema, self.num_rows = batch.schema, self.num_rows + len(batch)

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        start = 0
        for batch in self._read():
            step = BATCH_BYTES * len(batch) // max(1, batch.nbytes) + 1
            for offset in range(0, len(batch), step):
                yield start + offset, batch.slice(offset, step)
            start += len(batch)

    def _read(self) -> Iterator[pa.RecordBatch]:
        with self._file.open() as source:
            if source.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(source)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                source.seek(0)
                yield from pa.ipc.open_stream(source)


class NpyReader:
    """An array of ids whose last axis runs along the prompt."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        with file.open() as source:
            is_first_version = np.lib.format.read_magic(source) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, self._by_column, self._dtype = read(source)
            self._data_start, size = source.tell(), source.size()
        if self._dtype.kind not in "iu" or not (len(shape) == 2 or (len(shape) == 3 and not self._by_column)):
            raise ValueError(f"it holds {self._dtype} of shape {shape}, not integers of shape (rows, length)")
        if size < self._data_start + math.prod(shape) * self._dtype.itemsize:
            raise ValueError(f"it is too short for its shape, {shape}")
        self.num_rows, self._length = math.prod(shape[:-1]), shape[-1]
        self.schema = pa.schema({"input_ids": pa.list_(pa.from_numpy_dtype(self._dtype.newbyteorder("=")))})

    def batches(self, schema: pa.Schema, wanted: Wanted) -> Iterator[tuple[int, pa.RecordBatch]]:
        width = self._dtype.itemsize
        step = BATCH_BYTES // max(1, self._length * width) + 1
        with self._file.open() as source:
            for start in range(0, self.num_rows, step):
                count = min(step, self.num_rows - start)
                if not wanted(start, start + count).any():
                    continue
                if self._by_column:
                    spans = [(column * self.num_rows + start, count) for column in range(self._length)]
                else:
                    spans = [(start * self._length, count * self._length)]
                data = b"".join(source.read_at(size * width, self._data_start + at * width) for at, size in spans)
                ids = np.frombuffer(data, self._dtype).reshape(
                    count, self._length, order="F" if self._by_column else "C"
                )
                offsets = np.arange(count + 1, dtype=np.int32) * self._length
                lists = pa.ListArray.from_arrays(offsets, ids.ravel().astype(self._dtype.newbyteorder("=")))
                yield start, pa.record_batch({"input_ids": lists})
