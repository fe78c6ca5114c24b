"""Which ranks run a replica, and on which nodes and GPUs. Apart from `RankHost.here`, all of it is pure."""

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

MAX_LOCAL_RANKS = 256

Replicas = Literal["auto"] | int
_Claim = tuple[int, dict[str, tuple[Gpu, ...]]]  # a rank, and its engine's GPUs on each node


class NoRoom(InvalidJob):
    """The GPUs do not suffice for the replicas."""


@dataclass(frozen=True)
class RankHost:
    """Where one rank runs, and what it can see from there."""

    node: str
    gpus: tuple[Gpu, ...] = ()
    cpus: frozenset[int] = frozenset({0})

    @classmethod
    def here(cls, device: str) -> "RankHost":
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
    """Each rank's place, or None where it runs no replica. Replicas are numbered in the order of their ranks."""

    places: tuple[Place | None, ...]
    notes: tuple[str, ...]
    """What the user should know, such as GPUs left unused."""


def local_hosts(host: RankHost, replicas: Replicas, world_size: int) -> list[RankHost]:
    """The ranks to start on a machine like this one, with no launcher to say."""
    count = max(1, len(host.gpus) // world_size) if replicas == "auto" else replicas
    if count > MAX_LOCAL_RANKS:
        raise InvalidJob(f"replicas: one machine runs at most {MAX_LOCAL_RANKS}, not {count:,}. Use tokenmill submit")
    return [host] * min(count, len(host.gpus) or count)  # `place_replicas` refuses too few GPUs


def place_replicas(hosts: Sequence[RankHost], world_size: int, replicas: Replicas) -> Placement:
    """Give each replica `world_size` GPUs of its own. Without GPUs, every rank can run a replica."""
    has_driver = any(gpu.uuid for host in hosts for gpu in host.gpus)
    if has_driver:
        # A node whose driver is down would fall back to its CPU, and put results of another precision among the rest.
        hosts = [replace(host, gpus=tuple(gpu for gpu in host.gpus if gpu.uuid)) for host in hosts]
    gpus_of_node: dict[str, set[str]] = {host.node: set() for host in hosts}
    for host in hosts:
        gpus_of_node[host.node].update(gpu.identity for gpu in host.gpus)
    num_gpus = sum(map(len, gpus_of_node.values()))

    if not num_gpus:
        claims: list[_Claim] = [(rank, {host.node: ()}) for rank, host in enumerate(hosts)]
    elif max(map(len, gpus_of_node.values())) >= world_size:
        claims = _within_nodes(hosts, world_size)
    else:
        claims = _across_nodes(hosts, world_size)
    if not claims:
        raise _no_room(hosts, world_size, num_gpus)
    if replicas != "auto" and num_gpus and replicas * world_size > num_gpus:
        raise NoRoom(
            f"replicas: {replicas} with {world_size} GPU(s) each needs {replicas * world_size} GPUs, but {num_gpus} "
            f"are visible: lower it, or leave it at auto"
        )
    if replicas != "auto":
        claims = _spread(claims, hosts)[:replicas]
    claims.sort(key=lambda claim: claim[0])

    places: list[Place | None] = [None] * len(hosts)
    for replica, ((rank, gpus), threads) in enumerate(zip(claims, _threads(claims, hosts, world_size), strict=True)):
        places[rank] = Place(replica, gpus, threads)
    notes = list(_notes(len(claims), len(hosts), world_size, num_gpus, replicas))
    if num_gpus and not has_driver:
        notes.append("CUDA_VISIBLE_DEVICES names GPUs, but no NVIDIA driver answers: the engines will find no GPU")
    return Placement(tuple(places), tuple(notes))


def _within_nodes(hosts: Sequence[RankHost], world_size: int) -> list[_Claim]:
    """Ranks that see the least choose first, so that those that see everything take what is left."""
    taken: set[tuple[str, str]] = set()
    claims: list[_Claim] = []
    for rank, host in sorted(enumerate(hosts), key=lambda item: len(item[1].gpus)):
        free = [gpu for gpu in host.gpus if (host.node, gpu.identity) not in taken][:world_size]
        if len(free) == world_size:
            taken.update((host.node, gpu.identity) for gpu in free)
            claims.append((rank, {host.node: tuple(free)}))
    return sorted(claims, key=lambda claim: claim[0])


def _across_nodes(hosts: Sequence[RankHost], world_size: int) -> list[_Claim]:
    """Groups of as few nodes as divide the engine evenly. Each group's first rank starts the engine."""
    first_ranks: dict[str, int] = {}
    for rank, host in enumerate(hosts):
        first_ranks.setdefault(host.node, rank)
    for num_nodes in range(2, min(world_size, len(first_ranks)) + 1):
        share, remainder = divmod(world_size, num_nodes)
        able = [rank for rank in first_ranks.values() if len(hosts[rank].gpus) >= share]
        if not remainder and len(able) >= num_nodes:
            groups = [able[start : start + num_nodes] for start in range(0, len(able) - num_nodes + 1, num_nodes)]
            return [(group[0], {hosts[rank].node: hosts[rank].gpus[:share] for rank in group}) for group in groups]
    return []


def _spread(claims: Sequence[_Claim], hosts: Sequence[RankHost]) -> list[_Claim]:
    """One claim of each node in turn."""
    by_node: dict[str, list[_Claim]] = {}
    for claim in claims:
        by_node.setdefault(hosts[claim[0]].node, []).append(claim)
    return [claim for claim in chain.from_iterable(zip_longest(*by_node.values())) if claim]


def _threads(claims: Sequence[_Claim], hosts: Sequence[RankHost], world_size: int) -> Iterable[int]:
    """The threads of each engine process. Engines whose ranks have the same CPUs divide them."""
    sharers = Counter((hosts[rank].node, hosts[rank].cpus) for rank, _ in claims)
    for rank, gpus in claims:
        host = hosts[rank]
        yield max(1, count_cores(host.cpus) * len(gpus) // (sharers[host.node, host.cpus] * world_size))


def _no_room(hosts: Sequence[RankHost], world_size: int, num_gpus: int) -> NoRoom:
    most_seen = max(len(host.gpus) for host in hosts)
    problem = f"the engine needs {world_size} GPUs"
    if num_gpus < world_size:
        return NoRoom(f"{problem}, but only {num_gpus} are visible: give the job more, or shard the engine less")
    if len({(host.node, host.gpus) for host in hosts if host.gpus}) > len({host.node for host in hosts if host.gpus}):
        return NoRoom(
            f"{problem}, but no rank sees more than {most_seen} of its node's GPUs, and an engine cannot use those "
            f"that its rank cannot see: ask for --gpus-per-node in place of --gpus-per-task or --gpu-bind"
        )
    return NoRoom(f"{problem}, equally many on each of its nodes, which nodes of up to {most_seen} cannot give")


def _notes(num_replicas: int, num_ranks: int, world_size: int, num_gpus: int, replicas: Replicas) -> Iterable[str]:
    if replicas != "auto" and num_replicas < replicas:
        yield f"replicas is {replicas}, but the {num_ranks} rank(s) can run only {num_replicas}: start a rank for each"
    if num_gpus > num_replicas * world_size:
        unused = num_gpus - num_replicas * world_size
        yield f"{unused} of {num_gpus} GPUs are unused: {num_replicas} replica(s) take {world_size} each"
    if num_ranks > num_replicas:
        yield f"{num_ranks - num_replicas} of {num_ranks} ranks run no replica of their own"
