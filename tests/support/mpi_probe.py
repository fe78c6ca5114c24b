"""Run as a rank or as an engine, this prints what each process finds, as one JSON list.

With the argument `spawn` it starts two more processes as TensorRT-LLM's orchestrator does. With `engine MODE W` it is a
rank that starts a copy of itself as its engine, and prints what that prints.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tokenmill.cluster.mpi import LIBRARY_VARIABLE, OPEN_MPI_LIBRARY, join_world, under_launcher

PROBE = [sys.executable, __file__]


def read_findings(printed):
    """One list for each MPI world that reported."""
    return [json.loads(line) for line in printed.splitlines() if line.startswith("[{")]


def _findings():
    from mpi4py import MPI

    me = psutil.Process()
    family = [me, *(parent for parent in me.parents()[:2] if parent.name().startswith(("mpiexec", "hydra")))]
    sockets = [socket for process in family for socket in process.net_connections() if socket.status == "LISTEN"]
    return {
        "vendor": MPI.get_vendor()[0],
        "under_launcher": under_launcher(),
        "node": os.environ.get("SLURMD_NODENAME"),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "note": os.environ.get("NOTE"),
        "cpus": sorted(os.sched_getaffinity(0)),
        "listens_on": sorted({socket.laddr.ip for socket in sockets}),
        "shared_memory": [
            area.path for area in me.memory_maps() if "/dev/shm/" in area.path and os.path.exists(area.path)
        ],
    }


def _start_engine(world, mode, world_size):
    from tokenmill.cluster.engine_command import engine_command
    from tokenmill.cluster.placement import RankHost, place_replicas
    from tokenmill.executors.protocol import Blueprint, Limits

    place = place_replicas(world.allgather(RankHost.here("auto")), world_size, "auto").places[world.rank]
    library = {LIBRARY_VARIABLE: OPEN_MPI_LIBRARY} if os.environ.get("ENGINE_NEEDS_OPEN_MPI") else {}
    blueprint = Blueprint(Limits(1, 1, 1, 1), world_size, mode, environment={"NOTE": 'it\'s "here"', **library})
    if place:
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            command = engine_command(place, blueprint, PROBE + ["spawn"] * (mode == "orchestrator"), Path(scratch))
            subprocess.run(command.argv, env=command.environment, stdin=subprocess.DEVNULL, check=True)


def main(task=None, *arguments):
    if task == "spawned":
        from mpi4py import MPI

        parent = MPI.Comm.Get_parent()
        parent.gather(_findings())
        return parent.Disconnect()
    world = join_world()
    if task == "engine":
        return _start_engine(world, arguments[0], int(arguments[1]))
    findings = world.gather(_findings())
    if task == "spawn":
        from mpi4py import MPI

        workers = MPI.COMM_SELF.Spawn(sys.executable, [__file__, "spawned"], 2)
        findings += workers.gather(None, root=MPI.ROOT)
        workers.Disconnect()
    if findings:
        os.write(1, json.dumps(findings).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
