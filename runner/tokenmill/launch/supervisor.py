"""Runs a job on this machine: starts its ranks, and starts them again if they die or freeze."""

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterator

from tokenmill.cluster.mpi import rank_command
from tokenmill.cluster.placement import RankHost, local_hosts
from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.reaper import ReapedProcess, make_scratch
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.spec import Job
from tokenmill.launch.entry import supervised_rank_argv
from tokenmill.runtime import timeouts
from tokenmill.runtime.control import STOP_SIGNALS, ControlFolder, HeartbeatWatcher, catch_signals, frozen
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome
from tokenmill.stats.schema import (
    Stats,
)
from tokenmill.store.folder import OutputFolder

log = logging.getLogger(__name__)

MAX_FRUITLESS_STARTS = 4
_WATCH_SECONDS = 0.02
_LOST = "a rank or its launcher was lost"


def supervise(job: Job, options: RunOptions | None = None) -> Stats:
    """The stats of a job that went well. Any other outcome is raised.

    So is a stop signal that came too late to stop the job, or the caller would go on to its next one.
    """
    outcome = run_to_the_end(job, options or RunOptions())
    if outcome.was_signalled and outcome.exit_status != StoppedEarly.exit_status:
        raise StoppedEarly("interrupted as the job ended", outcome.stats)
    return outcome.unwrap()


def run_to_the_end(job: Job, options: RunOptions) -> Outcome:
    num_ranks, out = _count_ranks(job, options), OutputFolder(job.output.path)
    fruitless_starts, most_rows, has_begun = 0, 0, False
    with _counting_stop_signals() as stop_signals:
        while True:
            with Ranks(job, num_ranks, options) as ranks:
                outcome = ranks.watch(stop_signals)
            was_asked_to_stop = stop_signals or ControlFolder.of(out).stop_flag.exists()
            if outcome.exit_status != StoppedEarly.exit_status or (outcome.is_final and was_asked_to_stop):
                return dataclasses.replace(outcome, was_signalled=bool(stop_signals))
            # Ranks also stop unasked when their launcher, or one of them, dies.
            cause = _LOST if outcome.is_final else outcome.message
            if ranks.committed_rows is not None:
                options, has_begun = dataclasses.replace(options, overwrite=False, retry_errors=False), True
            fruitless_starts = 0 if (ranks.committed_rows or 0) > most_rows else fruitless_starts + 1
            most_rows = max(most_rows, ranks.committed_rows or 0)
            options = dataclasses.replace(options, started_at=time.time())
            if stop_signals or fruitless_starts == MAX_FRUITLESS_STARTS:
                break
            log.warning("%s. Starting the ranks again", cause)
    stats = _stats_so_far(out) if has_begun else None
    if stop_signals:
        return Outcome.of(StoppedEarly("stopped early. The same command resumes the job"), stats=stats)
    if outcome.is_outage:
        return Outcome.of(StoppedEarly(f"{cause}. The same command resumes the job"), stats=stats)
    return Outcome.of(JobFailed(f"{cause}. Giving up, as {fruitless_starts} starts committed nothing"), stats=stats)


def _stats_so_far(out: OutputFolder) -> Stats | None:
    """Write the stats and the report, which rank 0 died before writing."""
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
    numbers = [*STOP_SIGNALS] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield catch_signals(numbers)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Ranks:
    """One start of the ranks. Leaving the context ends whatever is left of them."""

    def __init__(self, job: Job, num_ranks: int, options: RunOptions) -> None:
        self._stall_seconds = job.engine.stall_seconds
        self._control = control = ControlFolder(make_scratch())
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, control.path, ignore_errors=True)
            # The reaper removes the folder as soon as the ranks end, so what is read from it is opened beforehand.
            self._heartbeat = HeartbeatWatcher(control, self._stall_seconds, timeouts.FIRST_BEAT_MARGIN)
            stack.callback(self._heartbeat.close)
            self._outcome = stack.enter_context(control.outcome.open("w+b", buffering=0))
            command = rank_command(num_ranks, supervised_rank_argv(job, options, control), control.path)
            self._process = ReapedProcess(command.argv, command.environment, control.path)
            stack.callback(self._process.end)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def committed_rows(self) -> int | None:
        return self._heartbeat.committed_rows

    def watch(self, stop_signals: list[int]) -> Outcome:
        """Only the outcome that rank 0 writes counts: a launcher may exit with any status, or not at all."""
        clock, stop_by = WatchClock(), math.inf
        while True:
            has_ended = self._process.wait(_WATCH_SECONDS) is not None
            is_frozen, now = self._heartbeat.is_frozen(), clock.now()
            with contextlib.suppress(ValueError):  # missing, or half written
                self._outcome.seek(0)
                outcome = Outcome(**json.load(self._outcome))
                self._process.wait(timeouts.SUPERVISED_EXIT)
                return outcome
            if stop_signals and stop_by == math.inf:
                stop_by = now + timeouts.SUPERVISED_STOP
                with contextlib.suppress(OSError):
                    self._control.stop_flag.touch()
            if has_ended:
                return _loss(_LOST)
            if now > stop_by or stop_signals.count(signal.SIGINT) > 1:
                return _loss("the ranks did not stop in time")
            if is_frozen:
                who = f"rank 0 on {socket.gethostname()}" if self._heartbeat.has_beaten else "a rank or its launcher"
                return _loss(f"{who} {frozen(self._stall_seconds)}")


def _loss(message: str) -> Outcome:
    return Outcome.of(StoppedEarly(message), is_final=False)
