"""Which ranks run a replica, and on which nodes and GPUs. Apart from `Seat.here`, all of it is pure."""

import os
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Literal

from tokenmill.cluster.cores import count_cores, usable_cpus
from tokenmill.cluster.gpus import Gpu, visible_gpus
from tokenmill.errors import InvalidJob

Replicas = Literal["auto"] | int
_Claim = tuple[int, dict[str, tuple[Gpu, ...]]]  # a rank, and its engine's GPUs on each node


@dataclass(frozen=True)
class Seat:
    """Where one rank runs, and what it can see from there."""

    node: str
    gpus: tuple[Gpu, ...] = ()
    cpus: frozenset[int] = frozenset({0})

    @classmethod
    def here(cls, device: str) -> "Seat":
        # Open MPI's and Hydra's daemons are tasks of srun too, so their ranks inherit the right name.
        return cls(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), visible_gpus(device), usable_cpus())


@dataclass(frozen=True)
class Place:
    """Where one replica's engine runs."""

    replica: int
    gpus_by_node: dict[str, tuple[Gpu, ...]]
    """The node of the replica's rank comes first. On the CPU there is one node, with no GPUs."""
    threads: int = 1
    """For each process of the engine."""

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.gpus_by_node)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Those on the rank's own node."""
        return self.gpus_by_node[self.nodes[0]]

    @property
    def num_gpus(self) -> int:
        return sum(map(len, self.gpus_by_node.values()))


@dataclass(frozen=True)
class Placement:
    """Each rank's place, or None where it stands aside. Replicas are numbered in the order of their ranks."""

    places: tuple[Place | None, ...]
    notes: tuple[str, ...]
    """What the user should know, such as GPUs left unused."""


def count_ranks(seat: Seat, world_size: int, replicas: Replicas) -> int:
    """How many ranks to start on each node like this one, with no launcher to say."""
    if replicas != "auto":
        return replicas
    return max(1, len(seat.gpus) // world_size)


def place_replicas(seats: Sequence[Seat], world_size: int, replicas: Replicas) -> Placement:
    """Give each replica `world_size` GPUs of its own. Without GPUs, every rank can run a replica."""
    has_driver = any(gpu.uuid for seat in seats for gpu in seat.gpus)
    if has_driver:
        # A node whose driver is down would fall back to its CPU, and put results of another precision among the rest.
        seats = [replace(seat, gpus=tuple(gpu for gpu in seat.gpus if gpu.uuid)) for seat in seats]
    gpus_of_node: dict[str, set[str]] = {seat.node: set() for seat in seats}
    for seat in seats:
        gpus_of_node[seat.node].update(gpu.identity for gpu in seat.gpus)
    num_gpus = sum(map(len, gpus_of_node.values()))

    if not num_gpus:
        claims: list[_Claim] = [(rank, {seat.node: ()}) for rank, seat in enumerate(seats)]
    elif max(map(len, gpus_of_node.values())) >= world_size:
        claims = _within_nodes(seats, world_size)
    else:
        claims = _across_nodes(seats, world_size)
    if not claims:
        raise _no_room(seats, world_size, num_gpus)
    if replicas != "auto" and num_gpus and replicas * world_size > num_gpus:
        raise InvalidJob(
            f"replicas: {replicas} with {world_size} GPU(s) each needs {replicas * world_size} GPUs, but {num_gpus} "
            f"are visible: lower it, or leave it at auto"
        )
    if replicas != "auto":
        claims = _spread(claims, seats)[:replicas]
    claims.sort(key=lambda claim: claim[0])

    places: list[Place | None] = [None] * len(seats)
    for replica, ((rank, gpus), threads) in enumerate(zip(claims, _threads(claims, seats, world_size), strict=True)):
        places[rank] = Place(replica, gpus, threads)
    notes = list(_notes(len(claims), len(seats), world_size, num_gpus, replicas))
    if num_gpus and not has_driver:
        notes.append("CUDA_VISIBLE_DEVICES names GPUs, but no NVIDIA driver answers: the engines will find no GPU")
    return Placement(tuple(places), tuple(notes))


def _within_nodes(seats: Sequence[Seat], world_size: int) -> list[_Claim]:
    """Ranks that see the least choose first, so that those that see everything take what is left."""
    taken: set[tuple[str, str]] = set()
    claims: list[_Claim] = []
    for rank, seat in sorted(enumerate(seats), key=lambda item: len(item[1].gpus)):
        free = [gpu for gpu in seat.gpus if (seat.node, gpu.identity) not in taken][:world_size]
        if len(free) == world_size:
            taken.update((seat.node, gpu.identity) for gpu in free)
            claims.append((rank, {seat.node: tuple(free)}))
    return sorted(claims, key=lambda claim: claim[0])


def _across_nodes(seats: Sequence[Seat], world_size: int) -> list[_Claim]:
    """Groups of as few nodes as divide the engine evenly. Each group's first rank starts the engine."""
    first_ranks: dict[str, int] = {}
    for rank, seat in enumerate(seats):
        first_ranks.setdefault(seat.node, rank)
    for num_nodes in range(2, min(world_size, len(first_ranks)) + 1):
        share, remainder = divmod(world_size, num_nodes)
        able = [rank for rank in first_ranks.values() if len(seats[rank].gpus) >= share]
        if not remainder and len(able) >= num_nodes:
            groups = [able[start : start + num_nodes] for start in range(0, len(able) - num_nodes + 1, num_nodes)]
            return [(group[0], {seats[rank].node: seats[rank].gpus[:share] for rank in group}) for group in groups]
    return []


def _spread(claims: Sequence[_Claim], seats: Sequence[Seat]) -> list[_Claim]:
    """One claim of each node in turn."""
    by_node: dict[str, list[_Claim]] = {}
    for claim in claims:
        by_node.setdefault(seats[claim[0]].node, []).append(claim)
    return [claim for claim in chain.from_iterable(zip_longest(*by_node.values())) if claim]


def _threads(claims: Sequence[_Claim], seats: Sequence[Seat], world_size: int) -> Iterable[int]:
    """Engine processes whose ranks have the same CPUs divide them."""
    sharers = Counter((seats[rank].node, seats[rank].cpus) for rank, _ in claims)
    for rank, gpus in claims:
        seat = seats[rank]
        yield max(1, count_cores(seat.cpus) * len(gpus) // (sharers[seat.node, seat.cpus] * world_size))


def _no_room(seats: Sequence[Seat], world_size: int, num_gpus: int) -> InvalidJob:
    most_seen = max(len(seat.gpus) for seat in seats)
    problem = f"the engine needs {world_size} GPUs"
    if num_gpus < world_size:
        return InvalidJob(f"{problem}, but only {num_gpus} are visible: give the job more, or shard the engine less")
    if len({(seat.node, seat.gpus) for seat in seats if seat.gpus}) > len({seat.node for seat in seats if seat.gpus}):
        return InvalidJob(
            f"{problem}, but no rank sees more than {most_seen} of its node's GPUs, and an engine cannot use those "
            f"that its rank cannot see: ask for --gpus-per-node in place of --gpus-per-task or --gpu-bind"
        )
    return InvalidJob(f"{problem}, equally many on each of its nodes, which nodes of up to {most_seen} cannot give")


def _notes(num_replicas: int, num_ranks: int, world_size: int, num_gpus: int, replicas: Replicas) -> Iterable[str]:
    if replicas != "auto" and num_replicas < replicas:
        yield f"replicas is {replicas}, but the {num_ranks} rank(s) can run only {num_replicas}: start a rank for each"
    if num_gpus > num_replicas * world_size:
        unused = num_gpus - num_replicas * world_size
        yield f"{unused} of {num_gpus} GPUs are unused: {num_replicas} replica(s) take {world_size} each"
    if num_ranks > num_replicas:
        yield f"{num_ranks - num_replicas} of {num_ranks} ranks run no replica of their own"
