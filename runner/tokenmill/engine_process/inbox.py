"""A queue of messages for one thread."""

import queue
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Inbox(Generic[Item]):
    """Any thread may put, and one takes."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Item | None] = queue.SimpleQueue()

    def put(self, item: Item) -> None:
        self._queue.put(item)

    def wake(self) -> None:
        self._queue.put(None)

    def take(self) -> Item | None:
        return self._queue.get()

    def take_all(self, timeout_seconds: float) -> list[Item]:
        """Wait for an item or a wake, and return all that there are."""
        try:
            first = self._queue.get(timeout=timeout_seconds)
        except queue.Empty:
            return []
        rest = [self._queue.get() for _ in range(self._queue.qsize())]
        return [item for item in (first, *rest) if item is not None]
