"""The command line and environment that start one replica's engine."""

import os
import shutil
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from tokenmill.cluster import step_request
from tokenmill.cluster.environment import LOOPBACK, ONE_HOST_SETTINGS, Command, clean_environment, scratch_settings
from tokenmill.cluster.gpus import Gpu
from tokenmill.cluster.mpi import LIBRARY_VARIABLE, Mpi, find_mpi, srun_settings
from tokenmill.cluster.placement import Place
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Blueprint

PLUGIN_VARIABLE = "TOKENMILL_SRUN_MPI"
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "fuse", "panfs", "wekafs", "afs")


def engine_command(place: Place, blueprint: Blueprint, argv: Sequence[str], scratch: Path) -> Command:
    """Wrap `argv`, the engine's Python, in its launcher. `scratch` is a private folder that the caller removes.

    A blueprint chooses its MPI library through MPI4PY_LIBMPI in its environment. It need not be that of the ranks.
    """
    one_host = len(place.nodes) == 1
    defaults = {
        "OMP_NUM_THREADS": str(place.threads),  # under any launcher, torch would take one thread
        "GOMP_SPINCOUNT": "2000",  # by default idle threads spin so long that one busy core makes torch crawl
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the numbering of NVML, Slurm and nvidia-smi
        **_triton_cache(scratch),
    }
    environment = defaults | clean_environment()
    if one_host:
        environment |= ONE_HOST_SETTINGS | scratch_settings(scratch) | _local_settings(place, blueprint)
    environment |= blueprint.environment
    argv = [*blueprint.wrapper, *argv]
    if one_host and blueprint.mode == "single":
        return Command(argv, environment)

    mpi = find_mpi(environment.get(LIBRARY_VARIABLE))
    if one_host:
        spawns = blueprint.mode == "orchestrator"
        return Command([*mpi.launch_here(1 if spawns else blueprint.world_size, spawns=spawns), *argv], environment)
    if blueprint.mode != "leader":
        raise InvalidJob(f"an engine across {len(place.nodes)} nodes must run in leader mode: set engine.mode: auto")
    if "SLURM_JOB_ID" not in environment:
        return Command(_host_list(place, mpi, argv, environment), environment)
    environment |= srun_settings()
    return Command(_slurm_step(place, mpi, argv, environment), environment)


def _local_settings(place: Place, blueprint: Blueprint) -> dict[str, str]:
    settings = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    if place.gpus:
        settings["CUDA_VISIBLE_DEVICES"] = _device_list(place.gpus)
    if blueprint.mode == "orchestrator":  # Open MPI's shared memory does not reach spawned processes
        settings |= {"OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_btl_tcp_if_include": LOOPBACK}
    return settings


def _device_list(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.name for gpu in gpus)


def _slurm_step(place: Place, mpi: Mpi, argv: Sequence[str], environment: dict[str, str]) -> list[str]:
    """A step beside the ranks' own. With no GPU option it sees all the job's GPUs on each node."""
    options = [
        "--overlap",
        "--overcommit",
        "--cpu-bind=none",
        "--kill-on-bad-exit=1",
        "--distribution=block",
        f"--mpi={_plugin(mpi)}",
        f"--nodes={len(place.nodes)}",
        f"--nodelist={','.join(place.nodes)}",
        f"--ntasks={place.num_gpus}",
        f"--ntasks-per-node={len(place.gpus)}",
    ]
    if step_request.FOLDER_VARIABLE in environment:
        changed = [name for name, value in environment.items() if os.environ.get(name) != value]
        return [sys.executable, "-m", step_request.__name__, ",".join(changed), *options, "--", *argv]
    if not shutil.which("srun"):
        raise InvalidJob(
            "an engine across nodes needs srun, which is not on PATH: in a container, use tokenmill submit"
        )
    return ["srun", *options, "--export=ALL", *argv]


def _plugin(mpi: Mpi) -> str:
    """The ranks' own plugin is known to work here, so it serves an engine with the same library."""
    return mpi.srun_plugin if mpi != find_mpi() else os.environ.get(PLUGIN_VARIABLE, mpi.srun_plugin)


def _host_list(place: Place, mpi: Mpi, argv: Sequence[str], environment: dict[str, str]) -> list[str]:
    """One section for each node, as their GPUs may have different names."""
    command, share = mpi.launch(), len(place.gpus)
    if not mpi.is_open_mpi:
        command += ["-hosts", ",".join(f"{node}:{share}" for node in place.nodes)]
    # Hydra passes the whole environment on by itself.
    exports = [word for name in environment if name.isidentifier() and name != "HOSTNAME" for word in ("-x", name)]
    for node, gpus in place.gpus_by_node.items():
        command += ["--host", f"{node}:{share}", *exports] if mpi.is_open_mpi else []
        command += ["-n", str(share), "env", f"CUDA_VISIBLE_DEVICES={_device_list(gpus)}", *argv, ":"]
    return command[:-1]


def _triton_cache(scratch: Path) -> dict[str, str]:
    """Triton's default is in the home folder, which breaks when shared over a network, and a container may lack."""
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))
    if os.access(home, os.W_OK) and not is_on_network(home):
        return {}
    cache = Path(f"/tmp/tokenmill-triton-{os.getuid()}")
    try:
        cache.mkdir(mode=0o700, exist_ok=True)
        status = cache.lstat()
        is_private = status.st_uid == os.getuid() and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
    except OSError:
        is_private = False
    return {"TRITON_CACHE_DIR": str(cache if is_private else scratch / "triton")}  # what is in it gets executed


def is_on_network(path: Path) -> bool:
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_FILE_SYSTEMS)
