"""Work that the coordinator has done on another thread, because it reads and so may hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import psutil

T = TypeVar("T")


class Task(Generic[T]):
    """Its thread cannot keep the process alive."""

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


def _cpu_seconds_by_thread() -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
