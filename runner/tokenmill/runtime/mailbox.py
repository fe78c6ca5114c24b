"""Messages between ranks. One thread owns MPI and never blocks in it; the others use queues."""

import pickle
from collections import deque
from typing import TYPE_CHECKING, Any

from tokenmill.engine_process.inbox import Inbox

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI's blocking calls spin on a core, so we poll and sleep.
_POLL_SECONDS = 0.002
_TRANSFER_POLL_SECONDS = 0.0003
_LONE_POLL_SECONDS = 0.02
_MOST_PER_POLL = 256


class MpiMailbox:
    """Messages from one rank to another keep their order. Those to oneself are neither copied nor delayed."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        from mpi4py import MPI

        self._comm, self._rank, self._status = comm, comm.rank, MPI.Status()
        self._test_some = MPI.Request.Testsome
        self._idle_seconds = _POLL_SECONDS if comm.size > 1 else _LONE_POLL_SECONDS
        self._outbox: Inbox[tuple[int, object]] = Inbox()
        self._sending: list[MPI.Request] = []
        self._receiving: dict[int, deque[tuple[MPI.Request, bytearray]]] = {}

    def send(self, rank: int, message: object) -> None:
        """From any thread."""
        self._outbox.put((rank, message))

    def exchange(self) -> list[tuple[int, Any]]:
        """Send, and return what has arrived with its senders. A frozen peer delays only its own messages."""
        arrived = []
        is_transferring = self._sending or self._receiving
        for rank, message in self._outbox.take_all(_TRANSFER_POLL_SECONDS if is_transferring else self._idle_seconds):
            if rank == self._rank:
                arrived.append((rank, message))
            else:
                self._sending.append(self._comm.Isend(pickle.dumps(message, protocol=5), rank))
        if self._sending and self._test_some(self._sending):
            self._sending = list(filter(None, self._sending))  # a request that has completed is null
        for _ in range(_MOST_PER_POLL):
            if not (incoming := self._comm.Improbe(status=self._status)):
                break
            buffer = bytearray(self._status.Get_count())
            self._receiving.setdefault(self._status.source, deque()).append((incoming.Irecv(buffer), buffer))
        for rank, transfers in list(self._receiving.items()):
            while transfers and transfers[0][0].Test():
                arrived.append((rank, pickle.loads(transfers.popleft()[1])))
            if not transfers:
                del self._receiving[rank]
        if arrived:
            self._outbox.wake()  # more may be waiting, so do not sleep
        return arrived
