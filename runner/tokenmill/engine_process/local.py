"""An engine on this machine, with no job around it."""

import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.cluster.placement import Place
from tokenmill.engine_process.client import EngineClient
from tokenmill.executors.batches import completion_schema
from tokenmill.executors.protocol import Blueprint, ExecutorStats, Limits, Setup

CLOSE_SECONDS = 10.0
_WATCH_SECONDS = 0.1


class LocalEngine:
    """An `Executor` whose work is done in an engine process. Its methods raise `EngineFailure` if that is lost."""

    def __init__(self, setup: Setup, blueprint: Blueprint, place: Place, log: Path | None) -> None:
        """Returns once the engine has loaded. Its output is appended to `log`."""
        self._wake = threading.Event()
        self._nothing = pa.RecordBatch.from_pylist([], schema=completion_schema(setup.sampling))
        self._in_flight: set[int] = set()
        self._arrived: list[pa.RecordBatch] = []
        self._client = EngineClient(setup, blueprint, place, log, self._wake.set)
        try:
            while self._client.limits is None:
                self._listen(_WATCH_SECONDS)
        except BaseException:
            self._client.close()
            raise
        self.limits: Limits = self._client.limits

    def __enter__(self) -> "LocalEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, requests: pa.RecordBatch) -> None:
        self._in_flight.update(requests["row"].to_pylist())
        self._client.submit(requests)

    def poll(self, timeout_seconds: float) -> pa.RecordBatch:
        deadline = time.monotonic() + timeout_seconds
        while not self._arrived:
            self._listen(min(max(0, deadline - time.monotonic()), _WATCH_SECONDS))
            if time.monotonic() >= deadline:
                break
        batches, self._arrived = self._arrived, []
        return pa.Table.from_batches(batches).combine_chunks().to_batches()[0] if batches else self._nothing

    def cancel(self, rows: list[int]) -> None:
        self._client.cancel(rows)
        self._catch_up()
        self._in_flight.difference_update(rows)
        cancelled = pa.array(rows, pa.int64())
        kept = (batch.filter(pc.invert(pc.is_in(batch["row"], cancelled))) for batch in self._arrived)
        self._arrived = [batch for batch in kept if len(batch)]

    def stats(self) -> ExecutorStats:
        self._catch_up()
        return self._client.stats

    def close(self) -> None:
        self._client.close(CLOSE_SECONDS)

    def _catch_up(self) -> None:
        while self._client.num_applied < self._client.num_sent:
            self._listen(_WATCH_SECONDS)

    def _listen(self, timeout_seconds: float) -> None:
        self._wake.wait(timeout_seconds)
        self._wake.clear()
        for batch in self._client.collect(has_work=bool(self._in_flight)):
            self._arrived.append(batch)
            self._in_flight.difference_update(batch["row"].filter(batch["finish_reason"].is_valid()).to_pylist())
