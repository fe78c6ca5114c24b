"""What a rank and its engine say to each other, and the Unix socket that carries it."""

import base64
import contextlib
import queue
import socket
import struct
import threading
import zlib
from collections.abc import Callable
from typing import Annotated, Generic, Literal, TypeVar

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from tokenmill.executors.protocol import ExecutorStats, Limits, Setup

SETUP_VARIABLE = "TOKENMILL_SETUP"
_LENGTHS = struct.Struct("<QQ")  # of a message's JSON, and of its Arrow IPC stream


class Submit(BaseModel):
    """Comes with a batch of requests."""

    kind: Literal["submit"] = "submit"


class Cancel(BaseModel):
    kind: Literal["cancel"] = "cancel"
    rows: list[int]


class EngineLoaded(BaseModel):
    kind: Literal["loaded"] = "loaded"
    limits: Limits


class Poll(BaseModel):
    """Comes with any completions, from the thread that drives the executor: one that hangs falls silent."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    kind: Literal["poll"] = "poll"
    stats: ExecutorStats
    num_applied: int
    """The `Submit` and `Cancel` messages that had taken effect."""


class Broken(BaseModel):
    kind: Literal["broken"] = "broken"
    cause: str
    job_is_at_fault: bool


class Closed(BaseModel):
    """The other end has hung up or died. For an engine, this means shut down."""

    kind: Literal["closed"] = "closed"


EngineMessage = Submit | Cancel | EngineLoaded | Poll | Broken | Closed
Frame = tuple[EngineMessage, pa.RecordBatch | None]
MESSAGE: TypeAdapter[EngineMessage] = TypeAdapter(Annotated[EngineMessage, Field(discriminator="kind")])
M = TypeVar("M", bound=BaseModel)  # a rollout's worker has messages of its own


class Channel(Generic[M]):
    """Sends and receives on threads of its own: neither end ever waits for the other."""

    def __init__(
        self,
        connection: socket.socket,
        deliver: Callable[[tuple[M | Closed, pa.RecordBatch | None]], None],
        messages: TypeAdapter[M],
    ) -> None:
        self._connection, self._deliver, self._messages = connection, deliver, messages
        self._outbox: queue.SimpleQueue[tuple[bytes, pa.RecordBatch | None] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._receiver = threading.Thread(target=self._receive_all, daemon=True)
        self._sender.start()
        self._receiver.start()

    def send(self, message: M, batch: pa.RecordBatch | None = None) -> None:
        self._outbox.put((message.model_dump_json().encode(), batch))  # here, so that a failure reaches the caller

    def close(self, flush_seconds: float = 0) -> None:
        self._outbox.put(None)
        self._sender.join(flush_seconds)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._sender.join()
        self._receiver.join()
        self._connection.close()

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):  # the receiver reports the loss
            while frame := self._outbox.get():
                head, batch = frame
                body = b"" if batch is None else _to_ipc(batch)
                self._connection.sendall(b"".join((_LENGTHS.pack(len(head), len(body)), head, body)))

    def _receive_all(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    head, body = map(self._read, _LENGTHS.unpack(self._read(_LENGTHS.size)))
                    batch = pa.ipc.open_stream(body).read_next_batch() if body else None
                    self._deliver((self._messages.validate_json(head), batch))
        finally:
            self._deliver((Closed(), None))

    def _read(self, length: int) -> bytearray:
        buffer = bytearray(length)
        unfilled = memoryview(buffer)
        while unfilled:
            if not (count := self._connection.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                raise EOFError
            unfilled = unfilled[count:]
        return buffer


def connect(
    path: str, deliver: Callable[[tuple[M | Closed, pa.RecordBatch | None]], None], messages: TypeAdapter[M]
) -> Channel[M]:
    """The child's end."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return Channel(connection, deliver, messages)


def _to_ipc(batch: pa.RecordBatch) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return memoryview(sink.getvalue())


def encode_setup(setup: Setup) -> str:
    """For the environment, which reaches an engine's other nodes and, unlike its arguments, is private."""
    return base64.b64encode(zlib.compress(setup.model_dump_json().encode())).decode()


def decode_setup(text: str) -> Setup:
    return Setup.model_validate_json(zlib.decompress(base64.b64decode(text)))
