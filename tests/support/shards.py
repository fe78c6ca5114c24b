"""A sharded builtin engine whose ranks are threads, which start far sooner than processes do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from support.builtin import complete, make_setup
from tokenmill.executors import builtin
from tokenmill.executors.builtin.models.shard import Shard


class Collectives:
    """The part of `torch.distributed` that `Shard` uses."""

    ReduceOp = torch.distributed.ReduceOp

    def __init__(self, size):
        self.local, self.barrier, self.offers = threading.local(), threading.Barrier(size), [None] * size

    def exchange(self, offer):
        self.offers[self.local.rank] = offer
        self.barrier.wait()
        offers = list(self.offers)
        self.barrier.wait()
        return offers

    def all_reduce(self, tensor, op=None):
        parts = torch.stack(self.exchange(tensor.clone()))
        tensor.copy_(parts.sum(0) if op is None else parts.amin(0))

    def all_gather(self, parts, tensor):
        parts[:] = self.exchange(tensor.clone())

    def broadcast_object_list(self, messages, source, device):
        messages[:] = self.exchange(list(messages))[source]

    def destroy_process_group(self):
        pass


def complete_sharded(model, prompts, sampling, options=None, **engine):
    size = engine.get("tensor_parallel", 1)
    collectives = Collectives(size)

    def run(rank):
        collectives.local.rank = rank
        try:
            if rank == 0:
                return complete(model, prompts, sampling, options, **engine)[0]
            builtin.load(make_setup(model, sampling, **engine)).close()
        except threading.BrokenBarrierError:
            pass  # another rank has the cause
        except BaseException:
            collectives.barrier.abort()
            raise

    def join(*_):
        return Shard(torch.device("cpu"), collectives.local.rank, size)

    with (
        mock.patch("tokenmill.executors.builtin.models.shard.dist", collectives),
        mock.patch("tokenmill.executors.builtin.startup.join_shards", join),
        ThreadPoolExecutor(size) as threads,
    ):
        return [*threads.map(run, range(size))][0]  # noqa: RUF015 (any rank may raise)
