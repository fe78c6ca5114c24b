"""The main thread of every rank: it owns MPI, and carries the messages of the threads that do the work."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from tokenmill.cluster.mpi import join_world
from tokenmill.cluster.placement import RankHost
from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.inbox import Inbox
from tokenmill.engine_process.startup import keep_pandas_out
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.spec import Job
from tokenmill.runtime import timeouts
from tokenmill.runtime.control import ControlFolder, announce
from tokenmill.runtime.coordinator.coordinator import Coordinator
from tokenmill.runtime.display import Display
from tokenmill.runtime.mailbox import MpiMailbox
from tokenmill.runtime.messages import Exit, Interrupted, Ping, Pong, Stop, ToCoordinator, ToReplica
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome, as_failure
from tokenmill.runtime.replica import replica

if TYPE_CHECKING:
    from mpi4py import MPI

log = logging.getLogger(__name__)


def run_rank(
    job: Job | TokenmillError, options: RunOptions, control: ControlFolder | None, signals: list[int]
) -> NoReturn:
    """Take part in the job, and exit. If the job could not be loaded, rank 0 says why, once for all ranks."""
    keep_pandas_out()
    # Joining blocks inside MPI, where only the default action of a signal can end a wait for a frozen rank.
    signal.alarm(timeouts.JOIN_MARGIN + (int(min(job.engine.stall_seconds, 3600)) if isinstance(job, Job) else 0))
    try:
        comm = join_world()
    except TokenmillError as error:
        sys.exit(announce(Outcome.of(error), control))
    hosts = _gather_hosts(comm, job)
    signal.alarm(0)
    display = Display(quiet=options.quiet)
    logging.basicConfig(handlers=[display], format="%(message)s", force=True)
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    if isinstance(hosts, TokenmillError):
        _finalize(comm.bcast(announce(Outcome.of(hosts), control) if comm.rank == 0 else None))
    assert isinstance(job, Job)
    try:
        Rank(comm, job, options, hosts, control, signals, display).run()
    except Exception:
        log.exception("rank %s met an unexpected error", comm.rank)
        _abort(comm, JobFailed.exit_status)


def _gather_hosts(comm: "MPI.Intracomm", job: Job | TokenmillError) -> Sequence[RankHost] | TokenmillError:
    """Rank 0 gets every rank's host, and the others only rank 0's. If any rank cannot take part, all get its error."""
    host: RankHost | TokenmillError
    try:
        host = RankHost.here(job.engine.device) if isinstance(job, Job) else job
    except TokenmillError as error:
        host = error
    hosts = comm.gather(host) or []
    shared = comm.bcast(next((host for host in hosts if isinstance(host, TokenmillError)), hosts[:1]))
    return shared if comm.rank or isinstance(shared, TokenmillError) else hosts


class Rank:
    def __init__(
        self,
        comm: "MPI.Intracomm",
        job: Job,
        options: RunOptions,
        hosts: Sequence[RankHost],
        control: ControlFolder | None,
        signals: list[int],
        display: Display,
    ) -> None:
        self._comm, self._control, self._signals, self._display = comm, control, signals, display
        self._mailbox = MpiMailbox(comm)
        self._replica_inbox: Inbox[ToReplica] = Inbox()
        self._replica_thread = threading.Thread(
            target=replica.serve, args=(self._replica_inbox, self._send_to_coordinator), daemon=True
        )
        self._coordinator = (
            None if comm.rank else Coordinator(job, options, hosts, control, display, self._mailbox.send)
        )
        self._coordinator_node = hosts[0].node
        self._silence_limit = job.engine.stall_seconds + (
            timeouts.RANK_MARGIN if comm.rank == 1 else timeouts.BACKUP_MARGIN
        )
        self._clock = WatchClock()
        self._pinged_at, self._has_answer = 0.0, True
        self._is_interrupted = False

    def run(self) -> NoReturn:
        self._replica_thread.start()
        if self._coordinator:
            threading.Thread(target=self._coordinate, args=(self._coordinator,), daemon=True).start()
        while True:
            for sender, message in self._mailbox.exchange():
                if isinstance(message, Exit):
                    self._finish(message)
                elif isinstance(message, Pong):
                    self._has_answer = True
                elif isinstance(message, ToReplica):
                    self._replica_inbox.put(message)
                elif self._coordinator:
                    self._coordinator.event_loop.inbox.put((sender, message))
            self._handle_signals()
            self._watch_coordinator()

    def _send_to_coordinator(self, message: ToCoordinator) -> None:
        if self._coordinator:
            self._coordinator.event_loop.inbox.put((0, message))
        else:
            self._mailbox.send(0, message)

    def _coordinate(self, coordinator: Coordinator) -> None:
        try:
            outcome = coordinator.run()
        except Exception as error:
            outcome = Outcome.of(as_failure(error))
        self._display.erase_bar()
        exit_status = announce(outcome, self._control)
        is_orderly = all(state.has_stopped for state in coordinator.rank_table.ranks)
        for rank in reversed(range(self._comm.size if is_orderly else 1)):
            self._mailbox.send(rank, Exit(exit_status, is_orderly))

    def _handle_signals(self) -> None:
        if self._signals and not self._is_interrupted:
            self._is_interrupted = True
            self._send_to_coordinator(Interrupted())
            self._replica_inbox.put(Stop())  # without waiting to be told: some launchers kill a second after SIGTERM

    def _watch_coordinator(self) -> None:
        waited = self._clock.now() - self._pinged_at
        if self._has_answer and waited >= timeouts.PING_INTERVAL:
            self._pinged_at, self._has_answer = self._clock.now(), False
            self._send_to_coordinator(Ping())
        elif not self._has_answer and waited > self._silence_limit:
            where = self._coordinator_node
            log.error("rank 0 on %s is frozen, silent for %.0f s (engine.stall_seconds): stopping", where, waited)
            self._abandon()

    def _abandon(self) -> NoReturn:
        """Commit what has finished, and abort all ranks. Whoever started them can start them again."""
        self._replica_inbox.put(Stop())
        self._replica_thread.join(timeouts.RANK_STOP)
        self._display.erase_bar()
        _abort(self._comm, StoppedEarly.exit_status)

    def _finish(self, exit_message: Exit) -> NoReturn:
        """MPI_Finalize waits for every rank, so it is entered only once all are known to be on their way."""
        self._replica_inbox.put(Stop())
        deadline = time.monotonic() + (timeouts.RANK_EXIT if exit_message.is_orderly else timeouts.ENGINE_CLOSE)
        while self._replica_thread.is_alive() and time.monotonic() < deadline:
            self._mailbox.exchange()
        if exit_message.is_orderly:
            barrier = self._comm.Ibarrier()
            while time.monotonic() < deadline + (timeouts.RANK_STOP if self._comm.rank else 0):
                if barrier.Test():
                    _finalize(exit_message.exit_status)
                self._mailbox.exchange()
        _abort(self._comm, exit_message.exit_status)


def _finalize(status: int) -> NoReturn:
    from mpi4py import MPI

    signal.alarm(timeouts.RANK_EXIT)
    MPI.Finalize()
    _exit(status)


def _abort(comm: "MPI.Intracomm", status: int) -> NoReturn:
    if comm.size > 1:
        signal.alarm(timeouts.RANK_EXIT)
        comm.Abort(status)
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Without waiting for threads that may be stuck in a read."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
