"""Keeps the workers of a sharded engine in step: each makes every call that the leader's makes."""

from collections.abc import Callable
from typing import Any

from tokenmill.executors.builtin.device.worker import Worker
from tokenmill.executors.builtin.models.shard import Shard


class Mirror:
    """Stands for the leader's worker, and sends each call to the followers before making it."""

    def __init__(self, worker: Worker, shard: Shard) -> None:
        self._worker, self._shard = worker, shard

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._shard.broadcast((name, arguments))
            return getattr(self._worker, name)(*arguments)

        return call


def follow(worker: Worker, shard: Shard) -> None:
    """Serve the leader until it closes. All ranks see the same logits and noise, so they draw the same tokens."""
    name = None
    while name != "close":
        name, arguments = shard.broadcast(None)
        getattr(worker, name)(*arguments)
