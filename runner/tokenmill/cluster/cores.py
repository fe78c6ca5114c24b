"""The CPU cores that a rank and its engine may use."""

import contextlib
import os
import sys

import psutil

_HARDWARE_THREADS_PER_CORE = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)


def usable_cpus() -> frozenset[int]:
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def count_cores(cpus: frozenset[int]) -> int:
    """Physical cores: matrix products gain nothing from a core's second hardware thread."""
    return max(1, len(cpus) // max(1, _HARDWARE_THREADS_PER_CORE))


def release_binding() -> None:
    """Undo a launcher's habit of binding each rank to one core, which the engine would inherit.

    The rank gets what its launcher has, so a limit put on the launcher, by taskset or a cgroup, still holds.
    """
    if sys.platform != "linux" or count_cores(usable_cpus()) > 1:
        return
    with contextlib.suppress(OSError, psutil.Error):
        rank = psutil.Process()
        # A wrapper script between the launcher and the rank is bound like the rank.
        wrappers = ("sh", "bash", "dash", "env", "uv")
        launcher = next((parent for parent in rank.parents() if parent.name() not in wrappers), rank)
        cpus = usable_cpus() | os.sched_getaffinity(launcher.pid)
        for thread in rank.threads():
            os.sched_setaffinity(thread.id, cpus)
