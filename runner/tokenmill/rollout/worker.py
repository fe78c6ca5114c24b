"""The worker's process: imports the user's function, and runs it for each row that its rank sends.

python -m tokenmill.rollout.worker SOCKET
"""

import asyncio
import contextlib
import gc
import inspect
import os
import signal
import sys
import threading
import traceback
import typing
from collections import deque
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenmill.engine_process.channel import Channel, Closed, connect
from tokenmill.engine_process.inbox import Inbox
from tokenmill.engine_process.startup import begin_child_process
from tokenmill.errors import InvalidJob
from tokenmill.rollout.messages import (
    WORKER_MESSAGE,
    CallAnswers,
    ModelCall,
    Refused,
    StartRows,
    Update,
    WorkerLoaded,
    WorkerMessage,
    WorkerSetup,
)
from tokenmill.rollout.records import RecordType, as_batch
from tokenmill.rollout.runner import Function, Posted, Runner, describe_error
from tokenmill.rollout.source import Source

_LONGEST_TICK_SECONDS = 0.25
_LET_IN_SECONDS = 0.01
_SETTLING_ITERATIONS = 8  # of the event loop: enough for an answer to pass through a nested gather


def load_function(source: Source) -> tuple[Function, RecordType]:
    name, path = source.function, source.files[source.module].path
    function: Any = getattr(source.import_module(), name, None)
    if not callable(function):
        raise InvalidJob(f"rollout: {path} has no function {name}")
    if not inspect.iscoroutinefunction(function):
        raise InvalidJob(f"rollout: {name} should be an `async def` that returns its records")
    try:
        inspect.signature(function).bind("row", "llm")
    except TypeError:
        raise InvalidJob(
            f"rollout: {name} should take two arguments, the row and the model: {name}(row, llm)"
        ) from None
    annotated = inspect.unwrap(function)
    if "return" not in annotated.__annotations__:
        raise InvalidJob(
            f"rollout: {name} needs a return annotation, such as a TypedDict, to give the output's columns"
        )
    # The arguments' annotations may name what is imported only for a type checker.
    annotated.__annotations__ = {"return": annotated.__annotations__["return"]}
    return function, RecordType(typing.get_type_hints(annotated)["return"])


@contextlib.contextmanager
def _ending_on_failure() -> Iterator[None]:
    """The event loop would only log it, and the rank would wait for ever. A worker that ends is replaced."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        os._exit(1)


class RolloutWorker:
    """Carries the messages between the rank and the event loop. A thread watches the loop, which may be blocked."""

    def __init__(self, channel: Channel[WorkerMessage], setup: WorkerSetup, loop: asyncio.AbstractEventLoop) -> None:
        self._channel, self._loop = channel, loop
        function, record_type = load_function(setup.source)
        self._schema = record_type.schema
        self._runner = Runner(loop, function, record_type, setup, self._post)
        self._tick_seconds = min(_LONGEST_TICK_SECONDS, setup.timeout_seconds / 8)
        self._outbox: deque[Posted] = deque()
        self._sending = threading.Lock()
        self._num_handled = 0
        self._is_send_due = self._has_loop_ticked = False

    def run(self, inbox: Inbox[tuple[WorkerMessage | Closed, pa.RecordBatch | None]]) -> None:
        self._channel.send(WorkerLoaded(), as_batch([], self._schema))
        threading.Thread(target=self._receive, args=(inbox,), daemon=True).start()
        threading.Thread(target=self._watch_loop, daemon=True).start()
        # A regular expression or a huge power keeps the watching thread out, except while a signal is being handled.
        signal.signal(signal.SIGVTALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGVTALRM, False)
        signal.setitimer(signal.ITIMER_VIRTUAL, _LET_IN_SECONDS, _LET_IN_SECONDS)
        self._loop.call_soon(self._tick)
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # whoever awaits the task gets it too
                self._loop.run_forever()

    def _receive(self, inbox: Inbox[tuple[WorkerMessage | Closed, pa.RecordBatch | None]]) -> None:
        while (frame := inbox.take()) and not isinstance(frame[0], Closed):
            self._loop.call_soon_threadsafe(self._handle, *frame)
        os._exit(0)

    @_ending_on_failure()
    def _handle(self, message: WorkerMessage | Closed, batch: pa.RecordBatch | None) -> None:
        if isinstance(message, StartRows):
            self._runner.start(message.rows, pa.table(batch))
        elif isinstance(message, CallAnswers):
            self._runner.answer(message.answers)
        self._settle(_SETTLING_ITERATIONS)

    def _settle(self, iterations: int) -> None:
        if iterations:
            self._loop.call_soon(self._settle, iterations - 1)
        else:
            self._num_handled += 1
            self._send()

    def _post(self, item: Posted) -> None:
        self._outbox.append(item)
        if not self._is_send_due:
            self._is_send_due = True
            self._loop.call_soon_threadsafe(self._send)

    def _send(self) -> None:
        with self._sending, _ending_on_failure():
            self._is_send_due, num_handled, needs_restart = False, self._num_handled, self._runner.needs_restart
            calls, endings, records = [], [], []
            for item in (self._outbox.popleft() for _ in range(len(self._outbox))):
                if isinstance(item, ModelCall):
                    calls.append(item)
                else:
                    endings.append(item[0])
                    records += item[1]
            update = Update(calls=calls, endings=endings, num_handled=num_handled, needs_restart=needs_restart)
            self._channel.send(update, as_batch(records, self._schema) if records else None)

    def _tick(self) -> None:
        self._has_loop_ticked = True
        self._loop.call_later(self._tick_seconds, self._tick)

    def _watch_loop(self) -> None:
        never = threading.Event()
        while not never.wait(self._tick_seconds):
            if self._runner.charge_running_row(self._tick_seconds) or self._has_loop_ticked:
                self._has_loop_ticked = False
                self._send()


def main(socket_path: str) -> None:
    begin_child_process()
    inbox: Inbox[tuple[WorkerMessage | Closed, pa.RecordBatch | None]] = Inbox()
    channel = connect(socket_path, inbox.put, WORKER_MESSAGE)
    if (frame := inbox.take()) and isinstance(setup := frame[0], WorkerSetup):
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        try:
            worker = RolloutWorker(channel, setup, loop)
        except BaseException as error:
            traceback.print_exc()
            cause = f"rollout: importing it raised {describe_error(error, setup.source)}"
            channel.send(Refused(cause=str(error) if isinstance(error, InvalidJob) else cause))
            channel.close(flush_seconds=5)
            os._exit(1)
        gc.freeze()
        worker.run(inbox)


if __name__ == "__main__":
    main(sys.argv[1])
