"""How a rank commits its results."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.executors.protocol import Limits
from tokenmill.inputs.columns import cast
from tokenmill.job.io import Output
from tokenmill.store.counts import RunMetrics
from tokenmill.store.files import TrackedFile
from tokenmill.store.part import ROW_GROUP_BYTES, Cuts, DamagedPart, Draft, open_part
from tokenmill.store.rows import NO_ROWS, Rows, rows_in
from tokenmill.store.staging import Staging

log = logging.getLogger(__name__)

# Extending a part means encoding it again, at some 100 MB/s. It stops growing before that takes more than about 2% of
# the time between two commits, so the cost stays proportional to the running time and never to its square.
_REWRITTEN_BYTES_PER_SECOND = 2 << 20
_SMALL_PART_BYTES = 8 << 20
_COMMIT_LEAD = 0.8  # the commit itself must fit into `commit_seconds`
_LOOSE_BATCHES = 128
FULL_ROWS = 500_000
"""A scan holds the row numbers of many parts at once, and a part of short rows could have millions."""


class PartWriter:
    """Each method returns the rows that it made durable. After `Fenced` or `DiskFull` the writer is of no more use."""

    def __init__(
        self, staging: Staging, schema: pa.Schema, output: Output, model_files: Sequence[TrackedFile] = ()
    ) -> None:
        """Nothing is committed once one of the model's files has changed: the engine may have read the change."""
        assert staging.rank is not None
        self._loaded: Limits | None = None
        self._model_files = model_files
        self._staging, self._rank, self._schema = staging, staging.rank, _as_stored(schema)
        self._wait_seconds = output.commit_seconds * _COMMIT_LEAD
        self._full_bytes = output.part_mb * (1 << 20)
        self._extensible_bytes = max(_SMALL_PART_BYTES, output.commit_seconds * _REWRITTEN_BYTES_PER_SECOND)
        self._index = 0
        self._extends_part = False
        self._draft: Draft | None = None
        self._results, self._completions = _Pile(), _Pile()
        self._metrics = RunMetrics()
        self._truncated_rows: list[int] = []
        self._drafted_rows: list[Rows] = []
        self._due_at: float | None = None

    def note_limits(self, blueprint: Limits, loaded: Limits) -> None:
        """If the engine holds less than its blueprint, a later attempt with a larger cache must know."""
        room = min(loaded.max_sequence_tokens, loaded.cache_tokens)
        if room < blueprint.max_sequence_tokens or loaded.max_prompt_tokens < blueprint.max_prompt_tokens:
            self._loaded = loaded

    def add(
        self,
        results: pa.RecordBatch | pa.Table,
        completions: pa.RecordBatch | pa.Table | None = None,
        truncated_rows: Sequence[int] = (),
    ) -> Rows:
        """Take whole rows, with the executor's lines for those that ran."""
        if not len(results):
            return NO_ROWS
        self._due_at = self._due_at or time.monotonic() + self._wait_seconds
        self._results.add(results)
        self._truncated_rows += truncated_rows
        if completions is not None:
            self._completions.add(completions)
        if self._results.num_bytes >= min(ROW_GROUP_BYTES, self._full_bytes):
            with self._writing():
                is_full = self._is_full(self._flush())
            if is_full:
                return self.commit()
        return self.commit_if_due()

    def commit_if_due(self) -> Rows:
        return self.commit() if self._due_at and time.monotonic() >= self._due_at else NO_ROWS

    def commit(self) -> Rows:
        if self._due_at is None:
            return NO_ROWS
        with self._writing():
            draft = self._flush()
            self._extends_part = not self._is_full(draft) and draft.decoded_bytes < self._extensible_bytes
            for file in self._model_files:
                file.check()
            metrics = self._metrics.model_copy(update={"truncated_rows": len(self._truncated_rows)})
            cuts = Cuts(truncated_rows=self._truncated_rows, loaded=self._loaded)
            draft.commit(metrics, cuts, self._staging.now())
        rows = np.concatenate(self._drafted_rows)
        self._draft, self._due_at, self._drafted_rows = None, None, []
        self._metrics, self._truncated_rows = RunMetrics(), []
        return rows

    def _is_full(self, draft: Draft) -> bool:
        return draft.file_bytes >= self._full_bytes or draft.counts.rows >= FULL_ROWS

    def _flush(self) -> Draft:
        """Move what is in memory to the draft."""
        earlier = [] if self._draft else self._begin_draft()
        assert self._draft
        if results := self._results.take():
            self._drafted_rows.append(rows_in(results))
            stored = pa.table(list(map(cast, results.columns, self._schema.types)), schema=self._schema)
            self._draft.write(pa.concat_tables([*earlier, stored]))
        if completions := self._completions.take():
            self._metrics += RunMetrics.of(completions)
        return self._draft

    def _begin_draft(self) -> list[pa.Table]:
        """Start the next version of the part, or the next part. Returns the row group that new rows should join."""
        if self._extends_part:
            try:
                return self._copy_part()
            except (DamagedPart, FileNotFoundError) as error:
                if not self._draft:
                    raise  # it is the staging folder that has gone
                log.warning("%s was damaged or deleted while the job ran: %s", self._draft.target, error)
                self._draft.discard()
        self._index += 1
        self._draft = self._new_draft()
        return []

    def _copy_part(self) -> list[pa.Table]:
        self._draft = self._new_draft()
        last = None
        with open_part(self._draft.target) as part:
            part.check()
            for table in part.tables():
                if last:
                    self._draft.write(last)
                last = table
            self._metrics += part.footer.metrics
            self._truncated_rows += part.footer.cuts.truncated_rows
        return [last]

    def _new_draft(self) -> Draft:
        target = self._staging.out.part(self._staging.attempt, self._rank, self._index)
        return Draft(self._staging, target, self._schema)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._staging.explaining_failure():
            try:
                yield
            except BaseException:
                if self._draft:
                    self._draft.discard()  # on a full disk, this leaves room to say so
                raise


def _as_stored(schema: pa.Schema) -> pa.Schema:
    """Parquet gives some types back as others, and new rows must match those that are read back from the part."""
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return pq.ParquetFile(sink.getvalue()).schema_arrow


class _Pile:
    """Batches waiting for a flush. Small ones are joined, since each costs kilobytes however few its rows."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._joined: list[pa.Table] = []
        self._loose: list[pa.Table] = []

    def add(self, lines: pa.RecordBatch | pa.Table) -> None:
        self._loose.append(pa.table(lines))
        self.num_bytes += lines.nbytes
        if len(self._loose) == _LOOSE_BATCHES:
            self._joined.append(pa.concat_tables(self._loose).combine_chunks())
            self._loose = []

    def take(self) -> pa.Table | None:
        tables = self._joined + self._loose
        self.num_bytes, self._joined, self._loose = 0, [], []
        return pa.concat_tables(tables) if tables else None
