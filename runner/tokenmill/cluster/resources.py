"""Refuses limits under which MPI and the engines would hang, or die with no word of the cause."""

import os
import resource
import shutil

from tokenmill.errors import JobFailed

_MIN_OPEN_FILES = 64
_OPEN_FILES_PER_RANK = 4  # the launcher's pipes and socket
_MIN_ADDRESS_SPACE_GIB = 4
_SHARED_MEMORY_MIB_PER_RANK = 5.25  # MPICH 5.0 takes 5.15, and is killed by SIGBUS if they are not there


def check_resources(num_ranks: int = 1) -> None:
    """For this many ranks on this host."""
    open_files, wanted = _soft_limit(resource.RLIMIT_NOFILE), _MIN_OPEN_FILES + _OPEN_FILES_PER_RANK * (num_ranks - 1)
    if open_files < wanted:
        raise JobFailed(f"`ulimit -n` allows {open_files} open files, and the job needs at least {wanted}: raise it")
    if (gib := _soft_limit(resource.RLIMIT_AS) / 2**30) < _MIN_ADDRESS_SPACE_GIB:
        raise JobFailed(
            f"`ulimit -v` allows {gib:.1f} GiB of address space, and torch and CUDA reserve far more than they use: "
            "run `ulimit -v unlimited`, and limit memory with a cgroup or Slurm's --mem"
        )
    free_mib = shutil.disk_usage("/dev/shm").free / 2**20 if os.path.isdir("/dev/shm") else float("inf")
    if free_mib < (wanted_mib := _SHARED_MEMORY_MIB_PER_RANK * num_ranks):
        raise JobFailed(
            f"/dev/shm has {free_mib:.1f} MiB free, and MPI needs {wanted_mib:.1f} MiB there: clear it or make it "
            "larger. Under Docker, pass --shm-size=1g"
        )


def _soft_limit(kind: int) -> float:
    limit, _ = resource.getrlimit(kind)
    return float("inf") if limit == resource.RLIM_INFINITY else limit
