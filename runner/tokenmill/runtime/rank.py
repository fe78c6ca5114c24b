"""The main thread of every rank: it owns MPI, and carries the mail of the threads that do the work."""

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
from tokenmill.engine_process.imports import keep_pandas_out
from tokenmill.engine_process.inbox import Inbox
from tokenmill.errors import JobFailed, StoppedEarly, TokenmillError
from tokenmill.job.spec import Job
from tokenmill.runtime.coordinator.coordinator import Coordinator
from tokenmill.runtime.coordinator.event_loop import SILENCE_MARGIN_SECONDS, STOP_SECONDS
from tokenmill.runtime.display import Display
from tokenmill.runtime.mailbox import MpiMailbox
from tokenmill.runtime.messages import Exit, Interrupted, Ping, Pong, Stop, ToCoordinator, ToReplica
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.outcome import Outcome, as_failure
from tokenmill.runtime.overseer import Overseer
from tokenmill.runtime.replica import replica

if TYPE_CHECKING:
    from mpi4py import MPI

log = logging.getLogger(__name__)

_JOIN_SECONDS = 60
_PING_SECONDS = 1.0
_PARTING_SECONDS = 20


def run_rank(job: Job | TokenmillError, options: RunOptions, overseer: Overseer) -> NoReturn:
    """Take part in the job, or in saying once why it could not be loaded, and exit."""
    keep_pandas_out()
    # Joining blocks inside MPI, where only the default action of a signal can end a wait for a frozen rank.
    signal.alarm(_JOIN_SECONDS + (int(min(job.engine.stall_seconds, 3600)) if isinstance(job, Job) else 0))
    try:
        comm = join_world()
    except TokenmillError as error:
        sys.exit(overseer.conclude(Outcome.of(error)))
    hosts = _gather_seats(comm, job)
    signal.alarm(0)
    display = Display(quiet=options.quiet)
    logging.basicConfig(handlers=[display], format="%(message)s", force=True)
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    if isinstance(hosts, TokenmillError):
        _leave(comm.bcast(overseer.conclude(Outcome.of(hosts)) if comm.rank == 0 else None))
    assert isinstance(job, Job)
    try:
        Rank(comm, job, options, hosts, overseer, display).run()
    except Exception:
        log.exception("rank %s met an unexpected error", comm.rank)
        _abort(comm, JobFailed.exit_status)


def _gather_seats(comm: "MPI.Intracomm", job: Job | TokenmillError) -> Sequence[RankHost] | TokenmillError:
    """Rank 0 gets them all, and the others only rank 0's. If any rank cannot take part, all get its error."""
    host: RankHost | TokenmillError
    try:
        host = RankHost.here(job.engine.device) if isinstance(job, Job) else job
    except TokenmillError as error:
        host = error
    hosts = comm.gather(host) or []
    verdict = comm.bcast(next((host for host in hosts if isinstance(host, TokenmillError)), hosts[:1]))
    return verdict if comm.rank or isinstance(verdict, TokenmillError) else hosts


class Rank:
    def __init__(
        self,
        comm: "MPI.Intracomm",
        job: Job,
        options: RunOptions,
        hosts: Sequence[RankHost],
        overseer: Overseer,
        display: Display,
    ) -> None:
        self._comm, self._overseer, self._display = comm, overseer, display
        self._mailbox = MpiMailbox(comm)
        self._orders: Inbox[ToReplica] = Inbox()
        self._worker = threading.Thread(target=replica.serve, args=(self._orders, self._tell), daemon=True)
        self._coordinator = (
            None if comm.rank else Coordinator(job, options, hosts, overseer, display, self._mailbox.send)
        )
        self._coordinator_node = hosts[0].node
        # Rank 1 speaks for them all, unless it is frozen too.
        self._patience_seconds = job.engine.stall_seconds + SILENCE_MARGIN_SECONDS * (1 if comm.rank == 1 else 2)
        self._clock = WatchClock()
        self._pinged_at, self._has_answer = 0.0, True
        self._is_interrupted = False

    def run(self) -> NoReturn:
        self._worker.start()
        if self._coordinator:
            threading.Thread(target=self._coordinate, args=(self._coordinator,), daemon=True).start()
        while True:
            for sender, message in self._mailbox.exchange():
                if isinstance(message, Exit):
                    self._part(message)
                elif isinstance(message, Pong):
                    self._has_answer = True
                elif isinstance(message, ToReplica):
                    self._orders.put(message)
                elif self._coordinator:
                    self._coordinator.event_loop.inbox.put((sender, message))
            self._heed_signals()
            self._watch_coordinator()

    def _tell(self, news: ToCoordinator) -> None:
        if self._coordinator:
            self._coordinator.event_loop.inbox.put((0, news))
        else:
            self._mailbox.send(0, news)

    def _coordinate(self, coordinator: Coordinator) -> None:
        try:
            outcome = coordinator.run()
        except Exception as error:
            outcome = Outcome.of(as_failure(error))
        self._display.erase_bar()
        exit_status = self._overseer.conclude(outcome)
        is_orderly = all(member.has_stopped for member in coordinator.rank_table.members)
        for rank in reversed(range(self._comm.size if is_orderly else 1)):
            self._mailbox.send(rank, Exit(exit_status, is_orderly))

    def _heed_signals(self) -> None:
        if self._overseer.is_interrupted and not self._is_interrupted:
            self._is_interrupted = True
            self._tell(Interrupted())
            self._orders.put(Stop())  # without waiting for the order: some launchers kill a second after SIGTERM

    def _watch_coordinator(self) -> None:
        waited = self._clock.now() - self._pinged_at
        if self._has_answer and waited >= _PING_SECONDS:
            self._pinged_at, self._has_answer = self._clock.now(), False
            self._tell(Ping())
        elif not self._has_answer and waited > self._patience_seconds:
            where = self._coordinator_node
            log.error("rank 0 on %s is frozen, silent for %.0f s (engine.stall_seconds): stopping", where, waited)
            self._abandon()

    def _abandon(self) -> NoReturn:
        """Save what can be saved, and end the world. Whoever started it can start another."""
        self._orders.put(Stop())
        self._worker.join(STOP_SECONDS)
        self._display.erase_bar()
        _abort(self._comm, StoppedEarly.exit_status)

    def _part(self, exit_message: Exit) -> NoReturn:
        """MPI_Finalize waits for every rank, so it is entered only once all are known to be on their way."""
        self._orders.put(Stop())
        deadline = time.monotonic() + (_PARTING_SECONDS if exit_message.is_orderly else replica.CLOSE_SECONDS)
        while self._worker.is_alive() and time.monotonic() < deadline:
            self._mailbox.exchange()
        if exit_message.is_orderly:
            barrier = self._comm.Ibarrier()
            while time.monotonic() < deadline + (STOP_SECONDS if self._comm.rank else 0):
                if barrier.Test():
                    _leave(exit_message.exit_status)
                self._mailbox.exchange()
        _abort(self._comm, exit_message.exit_status)


def _leave(status: int) -> NoReturn:
    from mpi4py import MPI

    signal.alarm(_PARTING_SECONDS)
    MPI.Finalize()
    _exit(status)


def _abort(comm: "MPI.Intracomm", status: int) -> NoReturn:
    if comm.size > 1:
        signal.alarm(_PARTING_SECONDS)
        comm.Abort(status)
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Without waiting for threads that may be stuck in a read."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
