"""One rank's place in a tensor-parallel engine, and the collectives that join the ranks."""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PATIENCE = timedelta(days=365)  # followers wait as long as the leader is idle; a stuck engine is the rank's to end


@dataclass(frozen=True)
class Shard:
    device: torch.device
    rank: int = 0
    size: int = 1

    def part(self, length: int) -> slice:
        """This rank's share. Where `length` does not divide, the last shares are short."""
        share = -(-length // self.size)
        return slice(min(self.rank * share, length), min((self.rank + 1) * share, length))

    def sum(self, partial: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    def join(self, columns: Tensor, length: int) -> Tensor:
        """Put each rank's `part(length)` of the columns side by side."""
        if self.size == 1:
            return columns
        columns = torch.nn.functional.pad(columns, (0, -(-length // self.size) - columns.shape[1]))
        parts = [torch.empty_like(columns) for _ in range(self.size)]
        dist.all_gather(parts, columns)
        return torch.cat(parts, 1)[:, :length].contiguous()

    def least(self, value: int) -> int:
        values = torch.tensor([value])
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def broadcast(self, message: Any) -> Any:
        """Rank 0's message. It goes between hosts' memories, so no GPU waits for it."""
        messages = [message]
        dist.broadcast_object_list(messages, 0, device=torch.device("cpu"))
        return messages[0]

    def leave(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()


def join_shards(size: int, num_nodes: int, uses_gpu: bool) -> Shard:
    """The ranks meet through the MPI world that their launcher made, and go on in torch.distributed."""
    if size == 1:
        return Shard(torch.device("cuda:0" if uses_gpu else "cpu"))
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != size:
        raise RuntimeError(f"tensor_parallel is {size}, but the engine's MPI world has {world.size} ranks")
    ranks_per_node, device, backend = size // num_nodes, torch.device("cpu"), "gloo"
    if uses_gpu:
        device = torch.device("cuda", world.rank % ranks_per_node % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() >= ranks_per_node:  # NCCL refuses two ranks on one GPU
            backend = "cpu:gloo,cuda:nccl"

    store: dist.Store
    if num_nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        path = world.bcast(os.path.join(tempfile.gettempdir(), f"tokenmill-{uuid.uuid4()}"))
        store = dist.FileStore(path, size)  # the last rank to leave deletes the file
    elif world.rank == 0:
        store = server = dist.TCPStore(socket.gethostname(), 0, size, is_master=True, wait_for_workers=False)
        world.bcast((server.host, server.port))
    else:
        store = dist.TCPStore(*world.bcast(None), size)
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=size, timeout=_PATIENCE)
    return Shard(device, world.rank, size)
