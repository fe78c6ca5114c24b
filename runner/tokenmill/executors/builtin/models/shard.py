"""One rank's place in a tensor-parallel engine, and the collectives that join the ranks."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LOOPBACK = "127.0.0.1"
_BLOCK = 32
_PATIENCE = timedelta(
    days=365
)  # ranks wait for each other to load, and for an idle leader; a stuck engine is its replica's to end


@dataclass(frozen=True)
class Shard:
    device: torch.device
    rank: int = 0
    size: int = 1

    def part(self, length: int) -> slice:
        """This rank's share. It begins and ends where a block of rounded weights may, if that leaves each rank some."""
        unit = _BLOCK if length % _BLOCK == 0 and length >= _BLOCK * self.size else 1
        return slice(*(length // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1)))

    def heads(self, count: int) -> slice:
        """This rank's share. Where ranks outnumber the heads, several hold the same one."""
        return slice(count * self.rank // self.size, -(-count * (self.rank + 1) // self.size))

    def split(self, outer_size: int) -> tuple["Shard", "Shard"]:
        """Two shares that together make this one: of the experts, say, and of each one's width."""
        inner_size = self.size // outer_size
        return Shard(self.device, self.rank // inner_size, outer_size), Shard(
            self.device, self.rank % inner_size, inner_size
        )

    def sum(self, partial: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    def join(self, columns: Tensor, length: int) -> Tensor:
        """Put each rank's `part(length)` of the columns side by side."""
        if self.size == 1:
            return columns
        shares = [Shard(self.device, rank, self.size).part(length) for rank in range(self.size)]
        widths = [share.stop - share.start for share in shares]
        columns = torch.nn.functional.pad(columns, (0, max(widths) - columns.shape[1]))
        parts = [torch.empty_like(columns) for _ in range(self.size)]
        dist.all_gather(parts, columns)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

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
        backend = "cpu:gloo,cuda:nccl"
        if torch.cuda.device_count() < ranks_per_node:  # NCCL lets ranks share a GPU only if it takes them for hosts
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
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
    store = dist.TCPStore(host, port, size, is_master=rank == 0, timeout=_PATIENCE, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    return rank, store
