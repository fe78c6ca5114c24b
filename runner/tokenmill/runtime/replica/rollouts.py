"""The pipeline of a rollout job: rows go to a worker, and the calls that it makes go through a pipeline of prompts."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.errors import ErrorCode, JobFailed
from tokenmill.inputs.arrays import split_by_size
from tokenmill.rollout.calls import Calls, completions_of
from tokenmill.rollout.client import WorkerClient, WorkerLost
from tokenmill.rollout.messages import CallAnswers, RowEnding, StartRows, Update
from tokenmill.rollout.results import EndedRow, result_lines, rollout_schema
from tokenmill.rows.finish import PIECE_BYTES, Finished
from tokenmill.rows.pending import PendingRows
from tokenmill.runtime.messages import Assignment
from tokenmill.runtime.preflight import FIRST_ROWS
from tokenmill.runtime.replica.crash_bisector import LONE_CRASHES, CrashBisector
from tokenmill.runtime.replica.pipeline import PromptPipeline
from tokenmill.runtime.replica.restarting_engine import MAX_FAILED_STARTS, MAX_POISON_ROWS_IN_A_ROW, RestartingEngine

_LIVE_BATCHES, _LEAST_LIVE_ROWS = 4, 256  # how far to go in taking more rows while the others wait for their tools


class _Sent(NamedTuple):
    """A message that the worker has yet to handle."""

    num_rows: int
    to_release: list[int]


class RolloutPipeline:
    """A worker that is lost is replaced, and its rows start again. One that keeps ending its worker is an error row."""

    def __init__(
        self,
        assignment: Assignment,
        engine: RestartingEngine,
        keep_alive: Callable[[], None],
        wake: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        assert assignment.rollout
        self._rollout, self._layout, self._job = assignment.rollout, assignment.layout, assignment.job
        self._engine, self._wake, self._warn = engine, wake, warn
        self.schema = rollout_schema(self._rollout.record_schema, self._layout)
        self._prompts = PromptPipeline(
            self._rollout.call_job, self._rollout.call_layout, assignment, engine, keep_alive
        )
        self._calls = Calls(self._rollout)
        self._inputs, self._bisector = PendingRows(), CrashBisector()
        self._ended: dict[int, EndedRow] = {}
        self._first_rows: set[int] = set()
        self._num_rows = self._num_first_errors = self._failed_starts = self._poison_rows_in_a_row = 0
        self._has_warned = False
        self._unstarted: list[int] = []
        """Rows that were in flight on the last worker."""
        self._log = engine.log.with_stem(f"{engine.log.stem}-rollout")
        self._start_worker()

    @property
    def held_bytes(self) -> int:
        return self._inputs.nbytes

    @property
    def max_batch_size(self) -> int:
        return self._prompts.max_batch_size

    def waiting_sequences(self, sequences_per_row: float) -> float:
        """Rows that are about to call count as waiting, and those that wait for a tool do not."""
        if len(self._bisector.in_flight) >= max(_LIVE_BATCHES * self.max_batch_size, _LEAST_LIVE_ROWS):
            return math.inf
        rows = (
            self._bisector.num_waiting + self._calls.admission.num_held_rows + sum(sent.num_rows for sent in self._sent)
        )
        return self._prompts.waiting_sequences(sequences_per_row) + rows * sequences_per_row

    def add(self, chunk: pa.Table) -> None:
        rows = chunk["row"].to_numpy().tolist()
        self._first_rows.update(rows[: max(0, FIRST_ROWS - self._num_rows)])
        self._num_rows += len(rows)
        self._inputs.add(chunk.combine_chunks())
        self._bisector.add(rows)

    def feed(self) -> list[int]:
        self._receive()
        if self._worker.record_schema is not None and (rows := self._unstarted or self._bisector.next_rows()):
            self._unstarted = []
            names = self._layout.prompt_columns
            columns = self._inputs.take(rows).select(list(names.values())).rename_columns(list(names))
            self._worker.send(StartRows(rows=rows), columns.combine_chunks().to_batches()[0])
            self._sent.append(_Sent(len(rows), []))
        self._calls.take_back(self._prompts.feed())
        while self._engine.limits and (chunk := self._calls.next_chunk(self._engine.cache_tokens)):
            self._calls.note_requests(self._prompts.add(chunk).requests)
            self._calls.take_back(self._prompts.feed())
        return []

    def finish(self, completions: list[pa.RecordBatch]) -> Iterator[Finished]:
        answered = [
            row for finished in self._prompts.finish(completions) for row in self._calls.note_finished(finished)
        ]
        if answers := self._calls.take_answers():
            self._worker.send(CallAnswers(answers=answers))
            self._sent.append(_Sent(len(set(answered)), answered))
        else:
            self._release(answered)
        # A row waits for calls that it has left behind, so that its counts do not depend on timing.
        done = [self._ended.pop(row) for row in list(self._ended) if self._calls.are_answered(row)]
        rows = [each.ending.row for each in done]
        sizes = self._inputs.sizes(rows) * np.array([max(1, each.ending.num_records) for each in done], np.int64)
        for start, stop in split_by_size(sizes, PIECE_BYTES) if done else ():
            inputs, calls = self._inputs.take(rows[start:stop]), list(map(self._calls.pop, rows[start:stop]))
            self._inputs.drop(rows[start:stop])
            lines = result_lines(done[start:stop], calls, [inputs[name] for name in self._layout.carried], self.schema)
            truncated_rows = [row for row, each in zip(rows[start:stop], calls, strict=True) if each.is_truncated]
            yield Finished(lines, completions_of(calls), truncated_rows)

    def close(self) -> None:
        self._worker.close()

    def _start_worker(self) -> None:
        self._worker = WorkerClient(self._rollout.worker_setup, self._log, self._wake)
        self._sent: deque[_Sent] = deque()
        self._num_handled = 0
        self._unstarted = list(self._bisector.in_flight)

    def _receive(self) -> None:
        try:
            for update, records in self._worker.collect():
                self._note_update(update, records)
                if update.needs_restart:
                    return self._replace_worker("has code of an ended row still running")
        except WorkerLost as loss:
            self._failed_starts = self._failed_starts + 1 if self._worker.record_schema is None else 0
            if self._failed_starts >= MAX_FAILED_STARTS:
                raise JobFailed(f"rollout: the process that imported it {loss} (see {self._log})") from None
            if (row := self._bisector.note_crash()) is not None:
                self._fail_poison_row(row, loss)
            self._replace_worker(str(loss))

    def _note_update(self, update: Update, records: pa.RecordBatch | None) -> None:
        for call in update.calls:
            self._calls.add(call)
        for _ in range(update.num_handled - self._num_handled):
            self._release(self._sent.popleft().to_release)
        self._num_handled, start = update.num_handled, 0
        self._bisector.note_finished(ending.row for ending in update.endings)
        for ending in update.endings:
            if ending.error is not None:
                self._note_error(ending.row, ending.error)
            self._ended[ending.row] = EndedRow(ending, records, start)
            self._poison_rows_in_a_row, start = 0, start + ending.num_records

    def _note_error(self, row: int, error: str) -> None:
        """A function with a plain mistake would otherwise use up the whole allocation."""
        self._num_first_errors += row in self._first_rows
        if self._num_first_errors == FIRST_ROWS and self._job.max_error_rate < 1:
            raise JobFailed(
                f"the rollout failed on all of its first {FIRST_ROWS:,} rows (row {row}: {error}). "
                "To run the job all the same, set max_error_rate: 1"
            )
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"the first error row is row {row}: {error} (see {self._log})")

    def _fail_poison_row(self, row: int, loss: WorkerLost) -> None:
        code = ErrorCode.ROLLOUT_TIMEOUT if loss.is_stuck else ErrorCode.ROLLOUT_CRASH
        message = f"run on its own, {LONE_CRASHES} times, this row's process {loss}"
        self._ended[row] = EndedRow(RowEnding(row, 0, str(code), message), None)
        self._poison_rows_in_a_row += 1
        if self._poison_rows_in_a_row >= MAX_POISON_ROWS_IN_A_ROW:
            raise JobFailed(f"on each of the last {self._poison_rows_in_a_row} rows, the rollout's process {loss}")

    def _replace_worker(self, why: str) -> None:
        self._warn(f"the rollout's process {why}. Restarting it (see {self._log})")
        self._worker.close()
        self._calls.forget_tickets()
        for sent in self._sent:
            self._release(sent.to_release)
        self._start_worker()

    def _release(self, rows: list[int]) -> None:
        for row in rows:
            self._calls.admission.release(row)
