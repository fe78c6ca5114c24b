"""One replica: asks for chunks, puts them through its pipeline and its engine, and commits the results."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.engine_process.inbox import Inbox
from tokenmill.rows.prepare import Prepared
from tokenmill.runtime import timeouts
from tokenmill.runtime.dispatch import Demand
from tokenmill.runtime.messages import (
    Assignment,
    Budget,
    Busy,
    Chunk,
    NoMoreRows,
    Notice,
    Report,
    State,
    Stop,
    Stopped,
    ToCoordinator,
    ToReplica,
)
from tokenmill.runtime.outcome import as_failure
from tokenmill.runtime.replica.pipeline import Pipeline, PromptPipeline
from tokenmill.runtime.replica.restarting_engine import RestartingEngine
from tokenmill.runtime.replica.rollouts import RolloutPipeline
from tokenmill.stats.recorder import ReplicaRecorder
from tokenmill.store.fingerprint import model_files
from tokenmill.store.writer import PartWriter

MAX_HELD_BYTES = 192 << 20
_TICK_SECONDS = 0.1
_REPORT_SECONDS = 1.0
ASK_AGAIN_SECONDS = 0.2


def serve(inbox: Inbox[ToReplica], send: Callable[[ToCoordinator], None]) -> None:
    """A rank's replica thread. A rank that runs no replica gets no assignment, and only waits to be stopped."""

    busy_at = 0.0

    def warn(text: str) -> None:
        send(Notice(text))

    def keep_alive() -> None:
        nonlocal busy_at
        if time.monotonic() - busy_at >= _REPORT_SECONDS:
            busy_at = time.monotonic()
            send(Busy())

    failure = None
    with ExitStack() as engine_stack:  # the engine closes last, while the coordinator is already writing the statistics
        try:
            if isinstance(assignment := inbox.take(), Assignment):
                assignment, place = assignment.received(), assignment.place
                files = model_files(assignment.setup)  # as they are before the engine reads them
                gpus = [gpu.identity for gpu in place.gpus]
                recorder = ReplicaRecorder(assignment.staging, place.replica, place.nodes[0], gpus, place.num_gpus)
                with closing(recorder):
                    engine = RestartingEngine(assignment, recorder, inbox.wake, warn)
                    engine_stack.callback(engine.close, timeouts.ENGINE_CLOSE)
                    pipeline: Pipeline = (
                        RolloutPipeline(assignment, engine, keep_alive, inbox.wake, warn)
                        if assignment.rollout
                        else PromptPipeline(assignment.job, assignment.layout, assignment, engine, keep_alive)
                    )
                    engine_stack.callback(pipeline.close)
                    writer = PartWriter(assignment.staging, pipeline.schema, assignment.job.output, files)
                    Replica(assignment, engine, pipeline, writer, inbox, send).run()
        except Exception as error:
            failure = as_failure(error)
        send(Stopped(failure))


class Replica:
    def __init__(
        self,
        assignment: Assignment,
        engine: RestartingEngine,
        pipeline: Pipeline,
        writer: PartWriter,
        inbox: Inbox[ToReplica],
        send: Callable[[ToCoordinator], None],
    ) -> None:
        self._engine, self._pipeline, self._inbox, self._send = engine, pipeline, inbox, send
        job = assignment.job
        self._writer, self._blueprint = writer, assignment.blueprint
        self._demand = Demand()
        self._cost_of_held: dict[int, float] = {}
        self._sequences_per_row: float = job.sampling.num_samples
        self._has_been_ready = self._has_all_rows = self._is_stopping = False
        self._num_chunks = self._finished_rows = self._committed_rows = self._error_rows = 0
        self._budget, self._finish_reasons = Budget(), Counter[str]()
        self._reported: tuple[object, ...] = ()
        self._reported_at = 0.0

    def run(self) -> None:
        while not self._is_stopping and not self._engine.failure:
            for message in self._inbox.take_all(_TICK_SECONDS):
                self._handle(message)
            completions = self._engine.collect(may_restart=not self._is_stopping)
            self._feed_engine()
            self._report()  # asks for more before the writing, which may take a while
            self._write(completions)
            is_done = self._has_all_rows and not self._cost_of_held
            self._committed_rows += len(self._writer.commit() if is_done else self._writer.commit_if_due())
            self._report()
        self._committed_rows += len(self._writer.commit())
        self._report(force=True)
        if self._engine.failure:
            raise self._engine.failure

    def _handle(self, message: ToReplica) -> None:
        if isinstance(message, Chunk):
            self._num_chunks += 1
            self._demand.reserve, self._sequences_per_row = message.reserve, message.num_sequences / len(message.table)
            self._cost_of_held.update(zip(message.table["row"].to_numpy().tolist(), message.cost.tolist(), strict=True))
            if prepared := self._pipeline.add(message.table):
                self._budget += _budget_of(prepared)
        self._has_all_rows = isinstance(message, NoMoreRows)
        self._is_stopping |= isinstance(message, Stop)

    def _feed_engine(self) -> None:
        if self._is_stopping:
            return
        if self._engine.limits:
            self._has_been_ready = True
            self._writer.note_limits(self._blueprint.limits, self._engine.limits)
            self._demand.note_started(time.monotonic())
        self._release(self._pipeline.feed())  # the coordinator's next scan finds them missing

    def _write(self, completions: list[pa.RecordBatch]) -> None:
        for finished in self._pipeline.finish(completions):
            results = finished.results
            is_first = results["sample"].to_numpy() == 0
            rows = results["row"].to_numpy()[is_first].tolist()
            self._finished_rows += len(rows)
            self._finish_reasons.update(results["finish_reason"].to_pylist())
            self._error_rows += len(results["error_code"].filter(is_first).drop_null())
            self._demand.note_finished(len(results), self._release(rows), time.monotonic())
            self._committed_rows += len(self._writer.add(results, finished.completions, finished.truncated_rows))
            self._report()

    def _release(self, rows: list[int]) -> float:
        """Stop holding these rows, and return their planned cost."""
        return sum(map(self._cost_of_held.pop, rows))

    def _wanted_sequences(self) -> int:
        if self._is_stopping or self._engine.keeps_failing or self._pipeline.held_bytes > MAX_HELD_BYTES:
            return 0
        waiting = self._pipeline.waiting_sequences(self._sequences_per_row)
        if (
            not self._has_been_ready
        ):  # an empty executor starts all of its first chunk at once, so a second should be waiting
            waiting /= 2
        return self._demand.wanted_sequences(waiting, self._pipeline.max_batch_size, self._sequences_per_row)

    def _report(self, *, force: bool = False) -> None:
        """Report at once if there is something for the coordinator to act on, and otherwise every second."""
        state: State
        if self._engine.limits is None:
            state = "restarting" if self._has_been_ready else "loading"
        else:
            state = "running" if self._cost_of_held else "idle"
        wanted = self._wanted_sequences()
        is_settled = not self._cost_of_held and self._committed_rows == self._finished_rows
        essentials = (state, self._num_chunks, bool(wanted), is_settled)
        pause = ASK_AGAIN_SECONDS if wanted and not self._has_all_rows else _REPORT_SECONDS
        if force or essentials != self._reported or time.monotonic() - self._reported_at >= pause:
            self._reported, self._reported_at = essentials, time.monotonic()
            report = Report(
                state=state,
                num_chunks=self._num_chunks,
                wanted_sequences=wanted,
                load=self._demand.load(sum(self._cost_of_held.values())),
                is_settled=is_settled,
                finished_rows=self._finished_rows,
                committed_rows=self._committed_rows,
                error_rows=self._error_rows,
                generated_tokens=self._engine.generated_tokens,
                prefill_tokens=self._engine.prefill_tokens,
                budget=self._budget,
                finish_reasons=dict(self._finish_reasons),
            )
            self._send(report)


def _budget_of(prepared: Prepared) -> Budget:
    requests, facts = prepared.requests, prepared.facts
    num_samples = facts["num_samples"].filter(facts["prompt"].is_valid()).to_numpy()
    prompt_tokens = pc.sum(pc.list_value_length(requests["input_ids"]), min_count=0).as_py()
    return Budget(len(facts), prompt_tokens, int(num_samples @ requests["max_tokens"].to_numpy()))
