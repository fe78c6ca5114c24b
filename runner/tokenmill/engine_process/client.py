"""A rank's handle on one engine process, from its start to its end."""

import contextlib
import dataclasses
import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

import pyarrow as pa

from tokenmill.cluster.engine_command import engine_command
from tokenmill.cluster.placement import Place
from tokenmill.engine_process.channel import (
    MESSAGE,
    SETUP_VARIABLE,
    Broken,
    Cancel,
    Channel,
    EngineLoaded,
    EngineMessage,
    Frame,
    Poll,
    Submit,
    encode_setup,
)
from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.reaper import ReapedProcess, make_scratch
from tokenmill.errors import JobFailed
from tokenmill.executors.protocol import Blueprint, ExecutorStats, Limits, Setup

_LOG_TAIL_BYTES = 1000
_EXIT_SECONDS = 2.0  # for a dead engine's status to arrive, on a host that may be short of memory


class EngineFailure(JobFailed):
    """The engine died, hung or could not load."""

    def __init__(self, message: str, *, job_is_at_fault: bool = False, is_worth_a_restart: bool = True) -> None:
        super().__init__(message)
        self.job_is_at_fault, self.is_worth_a_restart = job_is_at_fault, is_worth_a_restart


class EngineClient:
    """Starts the engine and returns at once. `wake` is called, from another thread, when `collect` has something."""

    def __init__(
        self, setup: Setup, blueprint: Blueprint, place: Place, log: Path | None, wake: Callable[[], None]
    ) -> None:
        self.limits: Limits | None = None
        """None until the engine has loaded."""
        self.stats = ExecutorStats()
        self.num_sent = 0
        """The calls of `submit` and `cancel` so far."""
        self.num_applied = 0
        """How many of them `stats` reflects."""
        self._settings, self._wake = setup.engine, wake
        self._inbox: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._channel: Channel[EngineMessage] | None = None
        self._failure: EngineFailure | None = None
        self._clock = WatchClock()
        self._progressed_at, self._had_work = 0.0, False

        scratch = make_scratch()
        socket_path = str(scratch / "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, scratch)
            on_failure.callback(self._listener.close)
            self._listener.bind(socket_path)
            self._listener.listen()
            environment = {"PYTHONUNBUFFERED": "1", **blueprint.environment, SETUP_VARIABLE: encode_setup(setup)}
            argv = [sys.executable, "-m", "tokenmill.engine_process.server", socket_path]
            command = engine_command(place, dataclasses.replace(blueprint, environment=environment), argv, scratch)
            self._log = on_failure.enter_context(_open_log(log))
            self._log_start = self._log.tell()
            self._process = ReapedProcess(command.argv, command.environment, scratch, self._log)
            on_failure.pop_all()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def submit(self, requests: pa.RecordBatch) -> None:
        self._send(Submit(), requests)

    def cancel(self, rows: list[int]) -> None:
        self._send(Cancel(rows=rows), None)

    def collect(self, *, has_work: bool) -> list[pa.RecordBatch]:
        """The completions that have arrived. Once there are no more from an engine that is lost, `EngineFailure`."""
        if self._failure:
            raise self._failure
        now, status = self._clock.now(), self._process.wait()
        if self.limits and not (has_work and self._had_work):
            self._progressed_at = now
        self._had_work = has_work
        batches = []
        for _ in range(self._inbox.qsize()):
            message, completions = self._inbox.get()
            if isinstance(message, EngineLoaded):
                self.limits, self._progressed_at = message.limits, now
            elif isinstance(message, Poll):
                if completions is not None or _work_done(message.stats) != _work_done(self.stats):
                    self._progressed_at = now
                self.stats, self.num_applied = message.stats, message.num_applied
                batches += [] if completions is None else [completions]
            elif isinstance(message, Broken):
                refused = message.job_is_at_fault and self.limits is None
                self._fail(message.cause if refused else f"the engine failed: {message.cause}", job_is_at_fault=refused)
            else:
                self._fail_by_exit(self._process.wait(_EXIT_SECONDS))
        if status is not None and self._never_connected():
            self._fail_by_exit(status)
        self._check_progress(now - self._progressed_at)
        if self._failure and not batches:
            raise self._failure
        return batches

    def close(self, grace_seconds: float = 0) -> None:
        """Give the executor this long to close by itself, and then end whatever is left. Safe to repeat."""
        if self._listener.fileno() < 0:
            return
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(1)
        self._listener.close()
        if self._channel:
            self._channel.close()
            self._process.wait(0 if self._failure else grace_seconds)
        self._process.end()
        self._fail("the engine has been closed")
        self._log.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            self._channel = Channel(connection, self._deliver, MESSAGE)

    def _deliver(self, frame: Frame) -> None:
        self._inbox.put(frame)
        self._wake()

    def _never_connected(self) -> bool:
        """An engine that connected before it died may have sent the cause."""
        self._acceptor.join(0.1)
        return self._channel is None

    def _send(self, message: Submit | Cancel, batch: pa.RecordBatch | None) -> None:
        if self._listener.fileno() < 0:
            raise EngineFailure("the engine has been closed")
        self._acceptor.join()
        assert self._channel, "the engine has not loaded"
        self._channel.send(message, batch)
        self.num_sent += 1

    def _check_progress(self, seconds: float) -> None:
        if self.limits is None and seconds > self._settings.load_seconds:
            cause = f"the engine did not load within {self._settings.load_seconds:g} s (engine.load_seconds)"
            self._fail(cause, is_worth_a_restart=False)
        if self.limits is not None and seconds > self._settings.stall_seconds:
            self._fail(f"the engine made no progress for {self._settings.stall_seconds:g} s (engine.stall_seconds)")

    def _fail_by_exit(self, status: int | None) -> None:
        if status == 128 + signal.SIGKILL:
            ending = "was killed (SIGKILL), as happens when the host runs out of memory"
        else:
            ending = f"exited with status {status}" if status else "exited"
        with contextlib.suppress(OSError):
            self._log.seek(max(self._log_start, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES))
            if lines := self._log.read().decode(errors="replace").strip().splitlines():
                ending += ", after printing:\n    " + "\n    ".join(lines[-5:])
        self._fail(f"the engine {ending}")

    def _fail(self, cause: str, **traits: bool) -> None:
        self._failure = self._failure or EngineFailure(cause, **traits)


def _open_log(path: Path | None) -> IO[bytes]:
    return path.open("a+b") if path else tempfile.TemporaryFile("a+b")


def _work_done(stats: ExecutorStats) -> tuple[int, int]:
    return stats.steps, stats.generated_tokens
