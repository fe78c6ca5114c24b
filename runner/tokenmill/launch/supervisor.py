"""Runs a job on this machine: starts its ranks, and starts them again if they die or freeze."""

import contextlib
import dataclasses
import logging
import math
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from pydantic import ValidationError

from tokenmill.cluster.mpi import rank_command
from tokenmill.cluster.placement import RankHost, local_hosts
from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.reaper import KeptProcess, make_scratch
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.load import dump_job
from tokenmill.job.spec import Job
from tokenmill.launch.supervised import Desk, Orders
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome
from tokenmill.store.folder import OutputFolder

log = logging.getLogger(__name__)

MAX_FRUITLESS_STARTS = 4
_WATCH_SECONDS = 0.02
_SILENCE_MARGIN_SECONDS = 6.0  # other ranks notice a frozen rank 0 first, and commit before they leave
_FIRST_BEAT_MARGIN_SECONDS = 20.0
_STOP_SECONDS = 15.0
_PARTING_SECONDS = 12.0
_LOST = "a rank or its launcher was lost"


def supervise(job: Job, options: RunOptions | None = None) -> dict[str, Any]:
    """The stats of a job that went well. Any other outcome is raised."""
    return run_to_the_end(job, options or RunOptions(), time.time()).unwrap()


def run_to_the_end(job: Job, options: RunOptions, started_at: float) -> Outcome:
    num_ranks, out = _count_ranks(job, options), OutputFolder(job.output.path)
    fruitless_starts, most_rows, has_begun = 0, 0, False
    with _counting_stop_signals() as stop_signals:
        while True:
            with Ranks(job, num_ranks, Orders(options=options, started_at=started_at)) as ranks:
                outcome = ranks.watch(stop_signals)
            was_asked_to_stop = stop_signals or out.stop_flag.exists()
            if outcome.exit_status != StoppedEarly.exit_status or (outcome.is_final and was_asked_to_stop):
                return outcome
            # Ranks also stop unasked when their launcher, or one of them, dies.
            cause = _LOST if outcome.is_final else outcome.message
            if ranks.committed_rows is not None:
                options, has_begun = dataclasses.replace(options, overwrite=False, retry_errors=False), True
            fruitless_starts = 0 if (ranks.committed_rows or 0) > most_rows else fruitless_starts + 1
            most_rows, started_at = max(most_rows, ranks.committed_rows or 0), time.time()
            if stop_signals or fruitless_starts == MAX_FRUITLESS_STARTS:
                break
            log.warning("%s. Starting the ranks again", cause)
    stats = _stats_so_far(out) if has_begun else None
    if stop_signals:
        return Outcome.of(StoppedEarly("stopped early. The same command resumes the job"), stats=stats)
    return Outcome.of(JobFailed(f"{cause}. Giving up, as {fruitless_starts} starts committed nothing"), stats=stats)


def _stats_so_far(out: OutputFolder) -> dict[str, Any] | None:
    """In place of a rank 0 that did not live to write them."""
    from tokenmill.report.finish import report_now

    with contextlib.suppress(TokenmillError):
        return report_now(out)
    return None


def _count_ranks(job: Job, options: RunOptions) -> int:
    """Rank 0 checks the job. Looking at the model here as well would only slow the start, unless the count needs it."""
    host = RankHost.here(job.engine.device)
    if job.replicas != "auto" or len(host.gpus) <= 1:
        return len(local_hosts(host, job.replicas, world_size=1))
    from tokenmill.runtime.resolve import resolve

    return len(resolve(job, overwrite=options.overwrite).hosts)


@contextlib.contextmanager
def _counting_stop_signals() -> Iterator[list[int]]:
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP) if is_main else ()
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)  # nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Ranks:
    """One start of the ranks. Leaving the context ends whatever is left of them."""

    def __init__(self, job: Job, num_ranks: int, orders: Orders) -> None:
        self.committed_rows: int | None = None
        """None until their attempt has begun."""
        self._stall_seconds = job.engine.stall_seconds
        self._desk = desk = Desk(make_scratch())
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, desk.folder, ignore_errors=True)
            desk.job.write_text(dump_job(job), encoding="utf-8")
            desk.orders.write_text(orders.model_dump_json())
            self._heartbeat = stack.enter_context(desk.heartbeat.open("w+b", buffering=0))
            self._outcome = stack.enter_context(desk.outcome.open("w+b", buffering=0))
            argv = [sys.executable, "-m", "tokenmill.launch.supervised", str(desk.folder)]
            command = rank_command(num_ranks, argv, desk.folder)
            self._process = KeptProcess(command.argv, command.environment, desk.folder)
            stack.callback(self._process.end)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def watch(self, stop_signals: list[int]) -> Outcome:
        """Only rank 0's own word counts: a launcher may exit with any status, or not at all."""
        clock, last_beat = WatchClock(), b""
        frozen_at, stop_by = self._stall_seconds + _FIRST_BEAT_MARGIN_SECONDS, math.inf
        while True:
            has_ended, now = self._process.wait(_WATCH_SECONDS) is not None, clock.now()
            if (beat := _read(self._heartbeat)) != last_beat:
                last_beat, frozen_at = beat, now + self._stall_seconds + _SILENCE_MARGIN_SECONDS
                self.committed_rows = rows if (rows := int(beat.split()[1])) >= 0 else None
            with contextlib.suppress(ValidationError):  # missing, or half written
                outcome = Outcome.model_validate_json(_read(self._outcome))
                self._process.wait(_PARTING_SECONDS)
                return outcome
            if stop_signals and stop_by == math.inf:
                stop_by = now + _STOP_SECONDS
                with contextlib.suppress(OSError):
                    self._desk.stop_flag.touch()
            if has_ended:
                return _loss(_LOST)
            if now > stop_by or stop_signals.count(signal.SIGINT) > 1:
                return _loss("the ranks did not stop in time")
            if now > frozen_at:
                who = f"rank 0 on {socket.gethostname()}" if last_beat else "a rank or its launcher"
                return _loss(f"{who} is frozen, silent for over {self._stall_seconds:g} s (engine.stall_seconds)")


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _loss(message: str) -> Outcome:
    return Outcome.of(StoppedEarly(message), is_final=False)
