"""A rank's handle on one worker process of a rollout, from its start to its end."""

import contextlib
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from tokenmill.cluster.environment import clean_environment
from tokenmill.engine_process.channel import Channel, Closed
from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.inbox import Inbox
from tokenmill.engine_process.reaper import ReapedProcess, make_scratch
from tokenmill.errors import InvalidJob
from tokenmill.rollout.messages import (
    WORKER_MESSAGE,
    CallAnswers,
    Refused,
    StartRows,
    Update,
    WorkerLoaded,
    WorkerMessage,
    WorkerSetup,
)

_IMPORT_SECONDS = 300.0
_SILENCE_MARGIN_SECONDS = 3.0  # the worker gets the first chance to stop a row itself
_EXIT_SECONDS = 5.0


class WorkerLost(Exception):
    """The worker died, or is stuck where it cannot tell in which row."""

    def __init__(self, cause: str, *, is_stuck: bool = False) -> None:
        super().__init__(cause)
        self.is_stuck = is_stuck


class WorkerClient:
    """Starts the worker and returns at once. `wake` is called, from another thread, when `collect` has something."""

    def __init__(self, setup: WorkerSetup, log: Path | None, wake: Callable[[], None]) -> None:
        self.record_schema: pa.Schema | None = None
        """None until the worker has imported the function. It takes no rows before."""
        self._setup, self._wake = setup, wake
        self._inbox: Inbox[tuple[WorkerMessage | Closed, pa.RecordBatch | None]] = Inbox()
        self._channel: Channel[WorkerMessage] | None = None
        self._clock, self._heard_at = WatchClock(), 0.0

        scratch = make_scratch()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(scratch / "socket"))
        self._listener.listen()
        self._listener.setblocking(False)
        argv = [sys.executable, "-m", "tokenmill.rollout.worker", str(scratch / "socket")]
        # With a fixed hash seed, a set of strings has the same order on every replica.
        environment = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"} | clean_environment()
        with log.open("ab") if log else tempfile.TemporaryFile() as output:
            self._process = ReapedProcess(argv, environment, scratch, output)

    def send(self, message: StartRows | CallAnswers, batch: pa.RecordBatch | None = None) -> None:
        assert self._channel
        self._channel.send(message, batch)

    def collect(self) -> Iterator[tuple[Update, pa.RecordBatch | None]]:
        """What has arrived. Then `WorkerLost` if it is, or `InvalidJob` if the function is refused."""
        now = self._clock.now()
        if self._channel is None:
            self._connect()
        for message, batch in self._inbox.take_all(0):
            self._heard_at = now
            if isinstance(message, Update):
                yield message, batch
            elif isinstance(message, WorkerLoaded) and batch is not None:
                self.record_schema = batch.schema
            elif isinstance(message, Refused):
                raise InvalidJob(message.cause)
            else:
                raise self._exited(self._process.wait(_EXIT_SECONDS))
        # A process that it forked may hold the socket open, but not for long: the reaper ends that too.
        limit = _IMPORT_SECONDS if self.record_schema is None else self._setup.timeout_seconds + _SILENCE_MARGIN_SECONDS
        if now - self._heard_at > limit:
            raise WorkerLost(f"was stuck for {limit:g} s", is_stuck=True)

    def close(self) -> None:
        """Ends the worker, and every process that it started. Safe to repeat."""
        self._listener.close()
        self._process.end()
        if self._channel:
            self._channel.close()

    def _connect(self) -> None:
        if (status := self._process.wait()) is not None:
            raise self._exited(status)
        with contextlib.suppress(BlockingIOError):
            connection, _ = self._listener.accept()
            self._channel = Channel(connection, self._deliver, WORKER_MESSAGE)
            self._channel.send(self._setup)

    def _deliver(self, frame: tuple[WorkerMessage | Closed, pa.RecordBatch | None]) -> None:
        self._inbox.put(frame)
        self._wake()

    @staticmethod
    def _exited(status: int | None) -> WorkerLost:
        if status is not None and status - 128 in signal.valid_signals():
            return WorkerLost(f"was ended by signal {status - 128} ({signal.strsignal(status - 128)})")
        return WorkerLost(f"exited with status {status}")


def import_function(setup: WorkerSetup) -> pa.Schema:
    """Check the function, in a worker as it may import torch or crash, and return the columns of its records."""
    woken = threading.Event()
    with contextlib.closing(WorkerClient(setup, None, woken.set)) as worker:
        try:
            while worker.record_schema is None:
                woken.wait(0.02)
                woken.clear()
                list(worker.collect())
        except WorkerLost as loss:
            raise InvalidJob(f"rollout: the process that imported it {loss}") from None
        return worker.record_schema
