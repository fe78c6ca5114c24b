"""What the coordinator does whenever it waits: receives messages, shows progress, and watches for trouble."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import psutil

from tokenmill.engine_process.inbox import Inbox
from tokenmill.errors import StoppedEarly, StorageUnreachable, TokenmillError
from tokenmill.runtime import timeouts
from tokenmill.runtime.control import ControlFolder, frozen
from tokenmill.runtime.coordinator.meter import Meter
from tokenmill.runtime.coordinator.rank_table import RankState, RankTable
from tokenmill.runtime.display import Display
from tokenmill.runtime.messages import Interrupted, ToCoordinator
from tokenmill.store.attempt import Attempt

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.2


class Task(Generic[T]):
    """Work that reads, and so may hang. It runs on a thread that cannot keep the process alive."""

    def __init__(self, description: str, work: Callable[[], T], on_done: Callable[[], None]) -> None:
        self.description = description
        self.future: Future[T] = Future()
        self._older_threads = _cpu_seconds_by_thread().keys()
        self._cpu_seconds: dict[int, float] = {}

        def perform() -> None:
            try:
                self.future.set_result(work())
            except BaseException as error:
                self.future.set_exception(error)
            on_done()

        threading.Thread(target=perform, daemon=True).start()

    def has_worked(self) -> bool:
        """Whether it, or a thread that began after it, has used CPU time since the last call.

        No limit on the whole would suit both a small file and a terabyte. But however slow a read is, its bytes take
        CPU time as they come, and a read that hangs takes none.
        """
        before, now = self._cpu_seconds, _cpu_seconds_by_thread()
        self._cpu_seconds = {thread: now[thread] for thread in now.keys() - self._older_threads}
        return any(seconds > before.get(thread, seconds) for thread, seconds in self._cpu_seconds.items())


class EventLoop:
    def __init__(
        self, rank_table: RankTable, control: ControlFolder | None, display: Display, stall_seconds: float
    ) -> None:
        self.inbox: Inbox[tuple[int, ToCoordinator]] = Inbox()
        self._rank_table, self._display, self._stall_seconds = rank_table, display, stall_seconds
        self._control = control
        self._stop_flags = {control.stop_flag} if control else set()
        self._attempt: Attempt | None = None
        self._meter: Meter | None = None
        self._interruption: TokenmillError | None = None
        self._ticked_at = -math.inf

    def watch(self, attempt: Attempt) -> None:
        self._attempt, self._meter = attempt, Meter(attempt, self._rank_table)
        self._stop_flags.add(ControlFolder.of(attempt.out).stop_flag)
        self._beat()

    def poll(self) -> None:
        """Wait a moment for messages. Raises if the attempt is not to go on."""
        self._receive()
        if self._interruption:
            raise self._interruption

    def in_thread(self, description: str, work: Callable[[], T]) -> Task[T]:
        return Task(description, work, self.inbox.wake)

    def wait_for(self, task: Task[T], *, is_interruptible: bool = True) -> T:
        """Raises `StorageUnreachable` if it hangs."""
        clock = self._rank_table.clock
        worked_at = looked_at = clock.now()
        while not task.future.done():
            if clock.now() - looked_at >= _TICK_SECONDS:
                looked_at = clock.now()
                worked_at = looked_at if task.has_worked() else worked_at
            if looked_at - worked_at > self._stall_seconds + timeouts.BACKUP_MARGIN:
                silence = f"no answer for over {self._stall_seconds:g} s (engine.stall_seconds)"
                raise StorageUnreachable(f"{task.description} hangs, with {silence}")
            self._receive()
            if is_interruptible and self._interruption:
                raise self._interruption
        return task.future.result()

    def run(self, description: str, work: Callable[[], T], *, is_interruptible: bool = True) -> T:
        return self.wait_for(self.in_thread(description, work), is_interruptible=is_interruptible)

    def give_up(self, state: RankState, why: str) -> None:
        assert self._attempt
        self._attempt.fence(state.rank)
        self._rank_table.give_up(state, why)

    def stop_ranks(self) -> None:
        """Returns once each has committed what it has, or has had its time to."""
        rank_table = self._rank_table
        rank_table.announce_stop()
        deadline = rank_table.clock.now() + timeouts.RANK_STOP
        while awaited := [state for state in rank_table.ranks if not state.has_stopped and state.exit_reason != "lost"]:
            if rank_table.clock.now() > deadline:
                for state in awaited:
                    log.warning("%s did not stop within %g s, and is left behind", state, timeouts.RANK_STOP)
                break
            self._receive()
        self._meter = None
        self._display.erase_bar()

    def _receive(self) -> None:
        for rank, message in self.inbox.take_all(_TICK_SECONDS):
            if isinstance(message, Interrupted):
                self._interrupt(StoppedEarly("stopped early"))
            self._rank_table.note_message(rank, message)
        if self._rank_table.clock.now() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = self._rank_table.clock.now()
            try:
                self._tick()
            except TokenmillError as error:
                self._interrupt(error)

    def _tick(self) -> None:
        self._beat()
        if any(flag.exists() for flag in self._stop_flags):
            self._interrupt(StoppedEarly("stopped early"))
        if self._attempt and self._attempt.files.change:
            self._interrupt(self._attempt.files.change)
        for state in self._rank_table.silent_for(self._stall_seconds + timeouts.RANK_MARGIN):
            self.give_up(state, frozen(self._stall_seconds))
        if self._meter and self._rank_table.working:
            self._display.show(self._meter.measure(), self._meter.total_rows)

    def _beat(self) -> None:
        if self._control:
            self._control.beat(self._meter.committed_rows() if self._meter else None)

    def _interrupt(self, reason: TokenmillError) -> None:
        self._interruption = self._interruption or reason


def _cpu_seconds_by_thread() -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
