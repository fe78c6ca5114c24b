"""An `Executor` on top of an engine that schedules by itself."""

import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from tokenmill.errors import ErrorCode
from tokenmill.executors.batches import Request, completion_schema, error_completion, pack_completions, unpack_requests
from tokenmill.executors.calls.answer import Answer
from tokenmill.executors.calls.call import Call
from tokenmill.executors.calls.runtime import Reply, Runtime
from tokenmill.executors.protocol import ExecutorStats, Limits, Setup

logger = logging.getLogger(__name__)

MAX_FAILED_PASSES = 3  # under one call; then the engine counts as broken
CALLS_PER_SLOT = 2  # so that one call is queued in the engine behind each that runs


@dataclass
class _Row:
    request: Request
    ending_ids: tuple[int, ...]
    lines: dict[int, dict[str, Any]] = field(default_factory=dict)
    call_ids: set[int] = field(default_factory=set)


@dataclass
class _Work:
    """A sample of a row, or all its beams, through any retries."""

    row: _Row
    sample: int
    seed: int
    call: Call = field(init=False)
    opening: tuple[int, ...] = ()
    answers: list[Answer] = field(default_factory=list)
    num_streamed: int = 0
    num_failed_passes: int = 0
    first_reply_at: float = 0.0

    def next_call(self, call_id: int, *, has_min_tokens: bool) -> Call:
        request, ending_ids = self.row.request, self.row.ending_ids
        if not self.opening:
            count = request.sampling.num_samples if request.sampling.beam_width > 1 else 1
            self.answers = [Answer(request, self.sample + beam) for beam in range(count)]
        is_first_of_two = not has_min_tokens and len(self.opening) < request.sampling.min_tokens
        self.call = Call(call_id, request, self.seed, ending_ids, self.opening, ending_ids if is_first_of_two else ())
        return self.call

    def fell_short(self, reply: Reply) -> bool:
        """Whether a call that reached its length had been given less than it asked for."""
        if self.row.request.sampling.beam_width > 1:
            return reply.num_steps + 1 < self.call.max_tokens  # whether or not the prompt's step is counted
        return len(self.answers[0].ids) < len(self.opening) + self.call.max_tokens


class CallExecutor:
    """Each sample is a call of its own. That gives it its own seed, and `n` may exceed the batch size."""

    def __init__(self, setup: Setup, runtime: Runtime, limits: Limits, *, is_leader: bool = True) -> None:
        self.limits = limits
        self.is_leader = is_leader
        self._setup = setup
        self._runtime: Runtime | None = runtime
        self._schema = completion_schema(setup.sampling)
        self._rows: dict[int, _Row] = {}
        self._queued: deque[_Work] = deque()
        self._started: dict[int, _Work] = {}
        self._deadlines: dict[int, float] = {}
        self._lines: list[dict[str, Any]] = []
        self._call_ids = itertools.count(1)
        self._generated_tokens = 0
        self._num_retries = 0

    @property
    def runtime(self) -> Runtime:
        assert self._runtime is not None, "the executor is closed"
        return self._runtime

    def submit(self, requests: pa.RecordBatch) -> None:
        for request in unpack_requests(requests, self._setup.sampling):
            ending_ids = request.sampling.ending_ids(self._setup.model.eos_ids)
            row = self._rows[request.row] = _Row(request, tuple(dict.fromkeys(ending_ids)))
            if faults := self.runtime.values_out_of_range(request.sampling):
                self._fail(
                    row, ErrorCode.BAD_OPTION, "; ".join(f"{option}: {reason}" for option, reason in faults.items())
                )
                continue
            seeds = [seed >> 1 for seed in request.seeds()]  # torch's are signed
            seeds = seeds[: 1 if request.sampling.beam_width > 1 else None]
            self._queued.extend(_Work(row, sample, seed) for sample, seed in enumerate(seeds))
        self._start_calls()

    def poll(self, timeout_seconds: float) -> pa.RecordBatch:
        deadline = time.monotonic() + timeout_seconds
        while True:
            now = time.monotonic()
            for reply in self.runtime.wait(0 if self._lines else max(deadline - now, 0)):
                if reply.call_id in self._started:
                    self._take(reply)
            self._expire_rows()
            self._start_calls()
            if self._lines or time.monotonic() >= deadline:
                lines, self._lines = self._lines, []
                return pack_completions(lines, self._schema)

    def cancel(self, rows: list[int]) -> None:
        cancelled = set(rows)
        for row in cancelled & self._rows.keys():
            self._drop(self._rows[row])
        self._lines = [line for line in self._lines if line["row"] not in cancelled]
        self._queued = deque(filter(self._is_wanted, self._queued))

    def stats(self) -> ExecutorStats:
        stats = self.runtime.stats()
        running = min(stats.running_sequences, len(self._started))
        width = self._setup.sampling.beam_width
        return replace(
            stats,
            generated_tokens=max(stats.generated_tokens, self._generated_tokens),
            running_sequences=running * width,
            waiting_sequences=(len(self._queued) + len(self._started) - running) * width,
            counters={**stats.counters, "retried_requests": self._num_retries},
        )

    def close(self) -> None:
        if self._runtime is None:
            return
        try:
            self.cancel(list(self._rows))  # a shutdown would wait for them
        finally:
            runtime, self._runtime = self._runtime, None
            runtime.close()

    def _start_calls(self) -> None:
        """An engine's queue has no bound, and in TensorRT-LLM's a call can be cancelled only once it runs."""
        while self._queued and len(self._started) < CALLS_PER_SLOT * self.limits.max_batch_size:
            work = self._queued.popleft()
            if self._is_wanted(work):
                call = work.next_call(next(self._call_ids), has_min_tokens=self.runtime.has_min_tokens)
                work.row.call_ids.add(call.id)
                self._started[call.id] = work
                self.runtime.start(call)

    def _take(self, reply: Reply) -> None:
        work = self._started[reply.call_id]
        row, sampling = work.row, work.row.request.sampling
        if reply.error is not None:
            self._forget(reply.call_id)
            if reply.is_rows_fault:
                self._fail(row, reply.error_code, reply.error)
            else:
                self._retry(work, reply.error)
            return
        work.first_reply_at = work.first_reply_at or time.monotonic()
        if sampling.timeout_seconds:  # TensorRT-LLM's own clock would also count the wait for room in the cache
            self._deadlines.setdefault(row.request.row, work.first_reply_at + sampling.timeout_seconds)
        answer = work.answers[0]
        num_seen = len(answer.ids)
        for beam, delta in zip(work.answers, reply.answers, strict=False):
            beam.extend(delta)
            self._generated_tokens += len(delta["output_ids"])
        if answer.reaches_stop(num_seen, self._setup.model):
            if reply.finish_reason is None:
                self.runtime.cancel(reply.call_id)
                self._time_stopped(work)
            self._finish(work, ["stop"])
        elif reply.finish_reason is None:
            self._stream(work)
        elif reply.finish_reason == "length" and work.fell_short(reply):
            self._forget(reply.call_id)
            message = f"the engine lowered max_tokens from {row.request.max_tokens} to fit its KV cache"
            self._fail(row, ErrorCode.KV_CACHE_TOO_SMALL, f"{message}: give the cache more memory")
        elif work.call.banned_ids and len(answer.ids) < row.request.max_tokens:
            self._forget(reply.call_id)
            self._stream(work)
            work.opening = answer.end_opening()
            self._queued.appendleft(work)
        else:
            self._finish(work, [beam.settle(row.ending_ids) for beam in work.answers])

    def _time_stopped(self, work: _Work) -> None:
        line = work.answers[0].line
        if "first_token_seconds" in line:
            line["latency_seconds"] = line["first_token_seconds"] + time.monotonic() - work.first_reply_at

    def _stream(self, work: _Work) -> None:
        """Beams are not streamed: which of them lead changes to the end. A retry repeats no token."""
        request, ids = work.row.request, work.answers[0].ids
        if self._setup.streaming and request.sampling.beam_width == 1 and len(ids) > work.num_streamed:
            self._lines.append({"row": request.row, "sample": work.sample, "output_ids": ids[work.num_streamed :]})
            work.num_streamed = len(ids)

    def _finish(self, work: _Work, reasons: list[str]) -> None:
        self._forget(work.call.id)
        row = work.row
        for answer, reason in zip(work.answers, reasons, strict=True):
            row.lines[answer.line["sample"]] = {"finish_reason": reason} | answer.line
        self._stream(work)
        if len(row.lines) == row.request.sampling.num_samples:
            self._drop(row)
            self._lines.extend(line for _, line in sorted(row.lines.items()))

    def _retry(self, work: _Work, error: str) -> None:
        work.num_failed_passes += 1
        if work.num_failed_passes == MAX_FAILED_PASSES:
            raise RuntimeError(f"{MAX_FAILED_PASSES} forward passes failed under row {work.row.request.row}: {error}")
        logger.warning("Running row %d again after a failed forward pass: %s", work.row.request.row, error)
        self._num_retries += 1
        work.opening = ()
        self._queued.appendleft(work)

    def _expire_rows(self) -> None:
        now = time.monotonic()
        for row in [self._rows[row] for row, deadline in self._deadlines.items() if deadline <= now]:
            self._fail(row, ErrorCode.TIMEOUT, f"the row ran for more than {row.request.sampling.timeout_seconds} s")

    def _fail(self, row: _Row, code: ErrorCode, message: str) -> None:
        self._drop(row)
        self._lines.append(error_completion(row.request.row, code, message))

    def _drop(self, row: _Row) -> None:
        del self._rows[row.request.row]
        self._deadlines.pop(row.request.row, None)
        for call_id in list(row.call_ids):
            self._forget(call_id)
            self.runtime.cancel(call_id)

    def _forget(self, call_id: int) -> None:
        self._started.pop(call_id).row.call_ids.remove(call_id)

    def _is_wanted(self, work: _Work) -> bool:
        return self._rows.get(work.row.request.row) is work.row
