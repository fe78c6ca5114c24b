"""Keeps the workers of a sharded engine in step: each makes every call that the leader's makes."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tokenmill.executors.builtin.device.worker import Worker
from tokenmill.executors.builtin.models.shard import Shard

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class BroadcastWorker:
    """Stands for the leader's worker, and sends each call to the followers before making it."""

    def __init__(self, worker: Worker, shard: Shard) -> None:
        def broadcasting(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
                shard.broadcast((method.__name__, arguments, named))
                return method(*arguments, **named)

            return call

        self.forward, self.copy_pages = broadcasting(worker.forward), broadcasting(worker.copy_pages)
        self.move_tokens = broadcasting(worker.move_tokens)
        self.draw, self.score = broadcasting(worker.draw), broadcasting(worker.score)
        self.draft, self.close = broadcasting(worker.draft), broadcasting(worker.close)


def follow(worker: Worker, shard: Shard) -> None:
    """Serve the leader until it closes. All ranks see the same logits and noise, so they draw the same tokens."""
    name = None
    while name != "close":
        name, arguments, named = shard.broadcast(None)
        getattr(worker, name)(*arguments, **named)
