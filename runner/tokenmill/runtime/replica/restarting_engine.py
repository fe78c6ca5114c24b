"""An engine that answers every request, however often its process has to be restarted."""

import dataclasses
from collections import deque
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.engine_process.client import EngineClient, EngineFailure
from tokenmill.errors import ROW_FAULTS, ErrorCode, InvalidJob, JobFailed, TokenmillError
from tokenmill.executors.batches import REQUESTS, completion_schema, error_completion, pack_completions
from tokenmill.executors.protocol import ExecutorStats, Limits
from tokenmill.runtime.messages import Assignment
from tokenmill.runtime.options import Warmup
from tokenmill.runtime.replica.crash_bisector import LONE_CRASHES, CrashBisector
from tokenmill.stats.recorder import ReplicaRecorder
from tokenmill.store.redact import redact

MAX_FAILED_STARTS = 3
MAX_ERRORS_IN_A_ROW = 1000
MAX_POISON_ROWS_IN_A_ROW = 8
_FIRST_PROBE_ROW = 1 << 62
_PROBE = Warmup(rows=1, prompt_tokens=2, max_tokens=1)


class RestartingEngine:
    """Restarts its engine and runs the rows again.

    No row is failed for a broken engine. An error is held back until the engine has answered a later request,
    and a restarted engine gets no rows until it has answered a probe.
    """

    def __init__(
        self, assignment: Assignment, recorder: ReplicaRecorder, wake: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        self._assignment, self._recorder, self._wake, self._warn = assignment, recorder, wake, warn
        staging = assignment.staging
        self.log = staging.out.logs / f"attempt-{staging.attempt:04d}-replica-{assignment.place.replica}.log"
        self.limits: Limits | None = None
        """None while the engine is starting."""
        self.failure: TokenmillError | None = None
        """Why it was given up."""
        self.generated_tokens = self.prefill_tokens = 0
        self._bisector = CrashBisector()
        self._requests: list[pa.RecordBatch] = []
        self._answers: list[pa.RecordBatch] = []
        self._failed_starts = self._errors_in_a_row = self._poison_rows_in_a_row = 0
        self._last_error = ""
        self._start(first_probe=assignment.warmup)

    @property
    def keeps_failing(self) -> bool:
        """If so, it gets no more rows, and is given up unless one of those that it holds succeeds.

        The planner brings similar rows together, so all the errors that the job may have can come in a row.
        """
        allowed = self._assignment.job.max_error_rate * self._assignment.total_rows
        return self._errors_in_a_row >= MAX_ERRORS_IN_A_ROW and self._errors_in_a_row > allowed

    @property
    def cache_tokens(self) -> int:
        """Some backends learn their KV cache's size only once they have run."""
        assert self.limits
        return int(self._client.stats.gauges.get("kv_tokens") or self.limits.cache_tokens)

    def waiting_sequences(self, sequences_per_row: float) -> float:
        """Those that have not started, whether they are here, in the socket or in the executor."""
        while self._in_transit and self._in_transit[0][0] <= self._client.num_applied:
            self._in_transit.popleft()
        num_rows = self._bisector.num_waiting + sum(count for _, count in self._in_transit)
        return self._client.stats.waiting_sequences + num_rows * sequences_per_row

    def add(self, requests: pa.RecordBatch) -> None:
        if len(requests):
            self._requests.append(requests)
            self._bisector.add(_rows(requests))

    def forget_all(self) -> list[int]:
        """Give back the rows, while none is in flight."""
        assert not self._bisector.in_flight
        rows, self._bisector, self._requests = self._bisector.waiting_rows(), CrashBisector(), []
        return rows

    def submit_what_is_due(self) -> None:
        if self.limits and (rows := self._bisector.next_rows()):
            for requests in self._requests_for(rows):
                self._client.submit(requests)
                self._in_transit.append((self._client.num_sent, len(requests)))
            self._recorder.submitted(len(rows))
        self._drop_finished_requests()

    def collect(self, *, may_restart: bool = True) -> list[pa.RecordBatch]:
        """The completions that can be trusted."""
        try:
            for completions in self._client.collect(has_work=bool(self._bisector.in_flight or self._probes)):
                self._receive(completions)
            self._follow_engine()
        except EngineFailure as failure:
            if may_restart:
                self._restart(failure)
        if self.keeps_failing and not (self._bisector.in_flight or self._bisector.num_waiting):
            self.failure = JobFailed(
                f"the engine failed {self._errors_in_a_row:,} requests in a row: {self._last_error}"
            )
        answers, self._answers = self._answers, []
        return answers

    def close(self, grace_seconds: float) -> None:
        self._client.close(grace_seconds)

    def _start(self, first_probe: Warmup | None) -> None:
        self._first_probe = first_probe
        self._probes: set[int] = set()
        self._held_errors: list[pa.RecordBatch] = []
        self._in_transit: deque[tuple[int, int]] = deque()
        self._stats_when_ready = self._stats = ExecutorStats()
        self._recorder.engine_starting()
        assignment = self._assignment
        self._client = EngineClient(assignment.setup, assignment.blueprint, assignment.place, self.log, self._wake)

    def _follow_engine(self) -> None:
        limits, stats = self._client.limits, self._client.stats
        if limits is None:
            return
        if not self._probes and (self._first_probe or self._held_errors):
            self._send_probe(self._first_probe or _PROBE, limits)
            self._first_probe = None
        if self.limits is None and not self._probes:
            self.limits, self._failed_starts = limits, 0
            self._stats_when_ready = self._stats = stats
            self._recorder.engine_ready()
        if self.limits and stats is not self._stats:
            new = _since(self._stats, stats)
            self.generated_tokens += new.generated_tokens
            self.prefill_tokens += int(new.counters.get("prefill_tokens", 0))
            self._stats = stats
            self._recorder.observe(_since(self._stats_when_ready, stats))

    def _send_probe(self, probe: Warmup, limits: Limits) -> None:
        length = min(probe.prompt_tokens, limits.max_prompt_tokens, limits.max_sequence_tokens - 1)
        max_tokens = min(
            probe.max_tokens, self._assignment.setup.sampling.max_tokens, limits.max_sequence_tokens - length
        )
        prompts = np.random.default_rng(_FIRST_PROBE_ROW).integers(limits.vocab_size, size=(probe.rows, length))
        lines = [
            {"row": row, "input_ids": ids, "max_tokens": max_tokens}
            for row, ids in enumerate(prompts.tolist(), _FIRST_PROBE_ROW)
        ]
        self._client.submit(pa.RecordBatch.from_pylist(lines, REQUESTS))
        self._probes = set(range(_FIRST_PROBE_ROW, _FIRST_PROBE_ROW + probe.rows))

    def _receive(self, completions: pa.RecordBatch) -> None:
        if completions["finish_reason"].null_count:
            completions = completions.filter(completions["finish_reason"].is_valid())  # streamed tokens
        rows = completions["row"].to_numpy()
        is_probe = rows >= _FIRST_PROBE_ROW
        is_error = failed = np.zeros(len(rows), np.bool_)
        if (codes := completions["error_code"]).null_count < len(rows):
            is_error = codes.is_valid().to_numpy(zero_copy_only=False)
            failed = is_error & ~pc.is_in(codes, pa.array(ROW_FAULTS)).to_numpy(zero_copy_only=False)
        # A row's own fault says nothing about the engine's health.
        if (~is_error | is_probe & ~failed).any():
            self._accept_held_errors()
        if (is_settled := ~failed & ~is_probe).any():
            self._accept(completions if is_settled.all() else completions.filter(is_settled))
        if (~is_error & ~is_probe).any():
            self._errors_in_a_row = self._poison_rows_in_a_row = 0
        if failed.any():
            self._last_error = completions["error"].filter(failed)[-1].as_py()
            if is_probe[failed].any():
                raise EngineFailure(f"the engine fails every request: {self._last_error}")
            self._held_errors.append(completions.filter(failed))
        self._probes.difference_update(rows[is_probe].tolist())

    def _accept_held_errors(self) -> None:
        for errors in self._held_errors:
            self._accept(errors)
            self._errors_in_a_row += len(errors)
        self._held_errors = []

    def _accept(self, completions: pa.RecordBatch) -> None:
        self._bisector.note_finished(_rows(completions))
        self._answers.append(completions)

    def _restart(self, failure: EngineFailure) -> None:
        self._recorder.engine_failed(str(failure))
        self._client.close()
        self._failed_starts += self.limits is None
        self.limits = None
        if (row := self._bisector.note_crash()) is not None:
            self._fail_poison_row(row, failure)
        if failure.job_is_at_fault:
            self.failure = InvalidJob(str(failure))
        elif self._failed_starts >= MAX_FAILED_STARTS or not failure.is_worth_a_restart:
            self.failure = JobFailed(f"{failure} (see {self.log})")
        elif self._poison_rows_in_a_row >= MAX_POISON_ROWS_IN_A_ROW:
            self.failure = JobFailed(f"each of the last {self._poison_rows_in_a_row} rows ended its engine: {failure}")
        else:
            self._warn(f"{failure}. Restarting it (see {self.log})")
            self._start(first_probe=self._assignment.warmup or _PROBE)

    def _fail_poison_row(self, row: int, failure: EngineFailure) -> None:
        self._warn(f"row {row} keeps ending its engine, and becomes an error row")
        message = f"run on its own, this row ended its engine {LONE_CRASHES} times: {redact(str(failure))}"
        schema = completion_schema(self._assignment.setup.sampling)
        self._answers.append(pack_completions([error_completion(row, ErrorCode.ENGINE_CRASH, message)], schema))
        self._poison_rows_in_a_row += 1

    def _requests_for(self, rows: list[int]) -> list[pa.RecordBatch]:
        wanted = pa.array(rows, pa.int64())
        if self._requests[-1]["row"].equals(wanted):
            return self._requests[-1:]
        return [kept for batch in self._requests if len(kept := batch.filter(pc.is_in(batch["row"], wanted)))]

    def _drop_finished_requests(self) -> None:
        if not self._bisector.num_waiting and sum(map(len, self._requests)) > 2 * len(self._bisector.in_flight):
            kept = self._requests_for(list(self._bisector.in_flight))
            self._requests = pa.Table.from_batches(kept, self._requests[0].schema).combine_chunks().to_batches()


def _rows(batch: pa.RecordBatch) -> list[int]:
    rows: list[int] = batch["row"].to_numpy().tolist()
    return rows


def _since(before: ExecutorStats, now: ExecutorStats) -> ExecutorStats:
    """The work between two snapshots."""
    return dataclasses.replace(
        now,
        steps=now.steps - before.steps,
        generated_tokens=now.generated_tokens - before.generated_tokens,
        counters={name: count - before.counters.get(name, 0) for name, count in now.counters.items()},
    )
