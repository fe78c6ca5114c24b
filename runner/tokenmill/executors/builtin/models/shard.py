"""One rank's place in a tensor-parallel engine, and the collectives that join the ranks."""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LOOPBACK = "127.0.0.1"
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
    if size == 1:
        return Shard(torch.device("cuda:0" if uses_gpu else "cpu"))
    rank, store = _meet(size, num_nodes)
    ranks_per_node, device, backend = size // num_nodes, torch.device("cpu"), "gloo"
    if uses_gpu:
        device = torch.device("cuda", rank % ranks_per_node % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() >= ranks_per_node:  # NCCL refuses two ranks on one GPU
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    return Shard(device, rank, size)


def _meet(size: int, num_nodes: int) -> tuple[int, Any]:
    """This rank's number, and the store that the ranks find each other by. MPI only tells them where that is."""
    from mpi4py import MPI

    world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    if world.size != size:
        raise RuntimeError(f"tensor_parallel is {size}, but the engine's MPI world has {world.size} ranks")
    address, descriptor = None, None
    if rank == 0:  # with a socket of its own, the store would always listen on every interface
        listener = socket.create_server((_LOOPBACK if num_nodes == 1 else "", 0))
        address = (_LOOPBACK if num_nodes == 1 else socket.gethostname(), listener.getsockname()[1])
        descriptor = listener.detach()
    host, port = world.bcast(address)
    MPI.Finalize()  # now, as a killed process would leave its shared memory behind
    store = dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    return rank, store
