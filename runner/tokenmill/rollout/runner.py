"""Runs the function for many rows on one event loop, so that a row that fails or hangs costs no other."""

import asyncio
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pydantic_core import from_json

from tokenmill.checkpoint.messages import standard_messages
from tokenmill.checkpoint.responses import with_reply
from tokenmill.errors import ErrorCode
from tokenmill.rollout.messages import ModelCall, RowEnding, WorkerSetup
from tokenmill.rollout.model import CallFailed, Model, PendingResults
from tokenmill.rollout.records import RecordType, WrongRecord
from tokenmill.rollout.source import Source
from tokenmill.rows.cells import BadRow, cell_values
from tokenmill.store.redact import redact
from tokenmill.store.results import Result

Function = Callable[[dict[str, Any], Model], Awaitable[Any]]
Posted = ModelCall | tuple[RowEnding, list[dict[str, Any]]]

_INTERRUPT = signal.SIGUSR2  # SIGALRM is left to the user's libraries, which time their own work with it
_INTERRUPT_SECONDS = 2.0
_SWEEPS_PER_TIMEOUT = 8
_QUEUEING = (asyncio.Lock.acquire.__code__, asyncio.Semaphore.acquire.__code__)
_MOST_THREADS = 1 << 16
_TRACEBACKS_LOGGED = 100
_MESSAGE_CHARACTERS = 1000


@dataclass(eq=False)
class _Row:
    number: int
    num_calls: int = 0
    calls: "dict[int, asyncio.Future[str]]" = field(default_factory=dict)
    """Those that the model has yet to answer, by ticket."""
    # Both count from the row's last call.
    running_seconds: float = 0
    waiting_seconds: float = 0


@dataclass
class _Scope:
    """One task of a row. It numbers its own calls and tasks, so no place depends on which answer comes first."""

    row: _Row
    place: str = ""
    calls: Iterator[int] = field(default_factory=count)
    tasks: Iterator[int] = field(default_factory=count)


class Runner:
    """`post` is given each call, and each row's ending with its records."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        function: Function,
        record_type: RecordType,
        setup: WorkerSetup,
        post: Callable[[Posted], None],
    ) -> None:
        self.needs_restart = False
        self._loop, self._function, self._record_type, self._setup = loop, function, record_type, setup
        self._deliver = post
        self._tasks: dict[_Row, asyncio.Task[None]] = {}  # of the rows that have not ended
        self._scopes: WeakKeyDictionary[asyncio.Task[Any], _Scope] = WeakKeyDictionary()
        self._callers: dict[int, _Row] = {}
        self._tickets, self._tracebacks = count(), count()
        loop.set_task_factory(self._make_task)
        self._threads = _Threads(self._running_row)
        loop.set_default_executor(self._threads)
        signal.signal(_INTERRUPT, self._interrupt)
        self._quiet_seconds = 0.0
        loop.call_soon(self._charge_waiting_rows)

    def _post(self, item: Posted) -> None:
        self._quiet_seconds = 0
        self._deliver(item)

    def start(self, numbers: list[int], columns: pa.Table) -> None:
        self._quiet_seconds = 0
        names = columns.column_names
        for number, *cells in zip(numbers, *(cell_values(columns, name) for name in names), strict=True):
            if bad := next((cell for cell in cells if isinstance(cell, BadRow)), None):
                self._post((RowEnding(number, 0, *map(str, bad.args)), []))
                continue
            scope, values = _Scope(_Row(number)), dict(zip(names, cells, strict=True))
            task = self._tasks[scope.row] = asyncio.Task(self._run(scope, values), loop=self._loop)
            self._scopes[task] = scope

    def answer(self, answers: list[tuple[int, str]]) -> None:
        for ticket, results in answers:
            if not (future := self._callers.pop(ticket).calls.pop(ticket)).done():
                future.set_result(results)

    def _charge_waiting_rows(self) -> None:
        """Ends those that have waited too long for something other than the model.

        Sweeps are counted, not timed, so that no row pays for the time in which another blocked the loop. Nor does it
        pay for queueing at a lock, unless nothing at all has moved for long: that is a deadlock.
        """
        limit = self._setup.timeout_seconds
        seconds = limit / _SWEEPS_PER_TIMEOUT
        self._loop.call_later(seconds, self._charge_waiting_rows)
        self._quiet_seconds = 0 if self._callers else self._quiet_seconds + seconds
        for task, scope in list(self._scopes.items()) if self._quiet_seconds < 2 * limit else ():
            if not scope.row.calls and any(frame.f_code in _QUEUEING for frame, _ in _awaiting_frames(task)):
                scope.row.waiting_seconds = 0
        in_threads = set(self._threads.rows.copy().values())  # also rows that have ended, and left a thread behind
        for row in [row for row in in_threads.union(self._tasks) if not row.calls]:
            row.waiting_seconds += seconds
            if row.waiting_seconds > limit:
                if root := self._tasks.get(row):
                    self._time_out(row, "waited", _awaiting_frames(root))
                self.needs_restart |= row in in_threads

    def charge_running_row(self, seconds: float) -> bool:
        """From another thread. Interrupts the code that has the loop, if it is overdue. False if it is no row's."""
        if (row := self._running_row()) is None:
            return False
        row.running_seconds += seconds
        if (overdue := row.running_seconds - self._setup.timeout_seconds) > 0:
            main = threading.main_thread().ident
            assert main
            self._time_out(row, "ran", reversed(list(traceback.walk_stack(sys._current_frames()[main]))))
            self.needs_restart |= overdue > _INTERRUPT_SECONDS  # it is in native code, or catches everything
            signal.pthread_kill(main, _INTERRUPT)
        return True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if (row := self._running_row()) and row.running_seconds > self._setup.timeout_seconds:
            raise asyncio.CancelledError

    def _time_out(self, row: _Row, verb: str, frames: Iterable[tuple[FrameType, int]]) -> None:
        message = f"it {verb} for {self._setup.timeout_seconds:g} s without calling the model (rollout_timeout_seconds)"
        self._end(row, ErrorCode.ROLLOUT_TIMEOUT, message + _where(frames, self._setup.source))

    async def _run(self, scope: _Scope, values: dict[str, Any]) -> None:
        row = scope.row
        try:
            records = self._record_type.records(
                await self._function(values, Model(partial(self._call, scope), self._setup.options))
            )
        except WrongRecord as error:
            self._end(row, ErrorCode.BAD_RECORD, str(error))
        except BaseException as error:
            if row in self._tasks and next(self._tracebacks) < _TRACEBACKS_LOGGED:
                print(f"row {row.number}:", redact(traceback.format_exc()), file=sys.stderr)
            code = error.code if isinstance(error, CallFailed) else ErrorCode.ROLLOUT_ERROR
            self._end(row, code, describe_error(error, self._setup.source))
        else:
            if self._tasks.pop(row, None):
                self._post((RowEnding(row.number, len(records)), records))

    def _end(self, row: _Row, code: str, message: str) -> None:
        """As an error row, unless it has ended already. From any thread."""
        if task := self._tasks.pop(row, None):
            self._post((RowEnding(row.number, 0, str(code), message), []))
            self._loop.call_soon_threadsafe(task.cancel)

    def _call(self, root: _Scope, cells: dict[str, str]) -> PendingResults:
        scope = self._running_scope()
        scope = scope if scope and scope.row is root.row else root
        return self._ask(root.row, f"{scope.place}{next(scope.calls)}", cells)

    async def _ask(self, row: _Row, place: str, cells: dict[str, str]) -> list[Result]:
        row.num_calls += 1
        if row.num_calls > self._setup.max_calls:
            message = f"it made more than {self._setup.max_calls:,} calls (rollout_max_calls)"
            self._end(row, ErrorCode.TOO_MANY_CALLS, message)
        if row not in self._tasks:
            raise asyncio.CancelledError
        ticket, row.running_seconds, row.waiting_seconds = next(self._tickets), 0, 0
        future = row.calls[ticket] = self._loop.create_future()
        self._callers[ticket] = row
        self._post(ModelCall(ticket, row.number, place, cells))
        lines = from_json(await future)
        if lines[0]["error_code"]:
            raise CallFailed(lines[0]["error_code"], lines[0]["error"] or "")
        for line in lines:
            if line.get("messages"):
                line["messages"] = with_reply(standard_messages(from_json(cells["prompt"])), *line["messages"])
        return [Result(row=row.number, **line) for line in lines]

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
        if parent := self._running_scope():
            self._scopes[task] = _Scope(parent.row, f"{parent.place}{next(parent.tasks)}.")
        return task

    def _running_scope(self) -> _Scope | None:
        task = asyncio.current_task(self._loop)
        return None if task is None else self._scopes.get(task)

    def _running_row(self) -> _Row | None:
        scope = self._running_scope()
        return scope.row if scope else None


class _Threads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. There are as many as are asked for, so no row waits behind one that hangs."""

    def __init__(self, running_row: Callable[[], _Row | None]) -> None:
        super().__init__(_MOST_THREADS)
        self._running_row = running_row
        self.rows: dict[Future[Any], _Row] = {}
        """Whose work each busy thread does."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future = super().submit(work, *arguments, **options)
        if row := self._running_row():
            self.rows[future] = row
            future.add_done_callback(self.rows.pop)
        return future


def describe_error(error: BaseException, source: Source) -> str:
    """With the last place in the user's own code that it passed."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    summary = str(error) if isinstance(error, CallFailed) else summary
    text = summary[:_MESSAGE_CHARACTERS] + _where(traceback.walk_tb(error.__traceback__), source)
    return str(redact(text.encode(errors="backslashreplace").decode()))


def _where(frames: Iterable[tuple[FrameType, int]], source: Source) -> str:
    """`frames` go from the outermost to the innermost."""
    paths = {file.path for file in source.files.values()}
    own = [(frame.f_code, line) for frame, line in frames if frame.f_code.co_filename in paths]
    return "".join(f", at {code.co_filename.rpartition('/')[2]}:{line} in {code.co_name}" for code, line in own[-1:])


def _awaiting_frames(task: "asyncio.Task[Any]") -> Iterator[tuple[FrameType, int]]:
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
