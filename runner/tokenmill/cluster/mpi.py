"""Which MPI library this Python loads, how its ranks start, and how a rank joins them."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from tokenmill.cluster.cores import release_binding
from tokenmill.cluster.environment import ONE_HOST_SETTINGS, Command, clean_environment, scratch_settings
from tokenmill.cluster.resources import check_resources
from tokenmill.errors import InvalidJob

if TYPE_CHECKING:
    from mpi4py import MPI

LIBRARY_VARIABLE = "MPI4PY_LIBMPI"
OPEN_MPI_LIBRARY = "libmpi.so.40"

_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)), sep="\\n")
"""
# Distributions and NVIDIA's containers put Open MPI in these, and a batch job's PATH often lacks them.
_USUAL_FOLDERS = ("/usr/local/mpi/bin", "/usr/lib64/openmpi/bin", "/usr/local/bin", "/usr/bin")
_MAPS = Path("/proc/self/maps")
_LAUNCHER_NAMES = ("mpiexec", "mpiexec.openmpi", "mpiexec.hydra")


@dataclass(frozen=True)
class Mpi:
    """An MPI library and the launcher that belongs to it."""

    vendor: str
    version: str
    launcher: Path

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def srun_plugin(self) -> str:
        """What `srun --mpi=` must say."""
        return "pmix" if self.is_open_mpi else "pmi2"

    def launch(self) -> list[str]:
        """The launcher with the options that every use of it needs."""
        if self.is_open_mpi:
            return [str(self.launcher), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        return [str(self.launcher)]

    def launch_here(self, count: int, *, spawns: bool = False) -> list[str]:
        """The start of a command that runs `count` processes on this host."""
        # Hydra listens on every interface, even for one host. MPICH's other launcher opens no port.
        forker = self.launcher.with_name("mpiexec.gforker")
        if self.is_open_mpi or spawns or not forker.exists():
            return [*self.launch(), "-n", str(count)]
        # It dies at the first byte of output that is not ASCII, so the output goes past it, on spare descriptors.
        keep_output = ["/bin/sh", "-c", 'exec "$@" 8>&1 9>&2', "sh"]
        restore_output = ["/bin/sh", "-c", 'exec "$@" >&8 2>&9 8>&- 9>&-', "sh"]
        return [*keep_output, str(forker), "-n", str(count), *restore_output]


@functools.cache
def find_mpi(library: str | None = None) -> Mpi:
    """The MPI that mpi4py loads, by default or when pointed at `library`. It is not loaded into this process."""
    environment = clean_environment() | ({LIBRARY_VARIABLE: library} if library else {})
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True)
    if probe.returncode:
        raise _no_library(library, probe.stderr.strip().rpartition("\n")[2])
    vendor, version = probe.stdout.splitlines()[-2:]
    for launcher in _launchers(environment):
        banner = subprocess.run([launcher, "--version"], env=environment, capture_output=True, text=True).stdout
        if banner and any(name in banner for name in ("Open MPI", "OpenRTE")) == (vendor == "Open MPI"):
            return Mpi(vendor, version, launcher)
    raise InvalidJob(f"mpi4py loads {vendor} {version}, but its mpiexec was not found: put that folder on PATH")


def _no_library(library: str | None, detail: str) -> InvalidJob:
    if library and OPEN_MPI_LIBRARY in library:
        return InvalidJob(f"this engine needs Open MPI, which mpi4py cannot load ({detail}): install or load Open MPI")
    return InvalidJob(f"mpi4py finds no MPI library ({detail}): run `pip install mpich`, or load your site's MPI")


def _launchers(environment: Mapping[str, str]) -> Iterator[Path]:
    """Candidates, in the order in which mpi4py looks for their libraries."""
    library = Path(environment.get(LIBRARY_VARIABLE, ""))
    folders = [library.parent.parent / "bin"] if library.is_absolute() else []
    folders += map(Path, (sysconfig.get_path("scripts"), *os.get_exec_path(environment), *_USUAL_FOLDERS))
    candidates = (folder / name for folder in dict.fromkeys(folders) for name in _LAUNCHER_NAMES)
    return (path for path in candidates if path.is_absolute() and os.access(path, os.X_OK))


def rank_command(count: int, argv: Sequence[str], scratch: Path) -> Command:
    """Start `count` ranks on this host. One rank needs no launcher. The caller removes `scratch` afterwards."""
    check_resources(count)
    launcher = find_mpi().launch_here(count) if count > 1 else []
    environment = clean_environment() | ONE_HOST_SETTINGS | scratch_settings(scratch)
    return Command([*launcher, *argv], environment)


def launcher_size() -> int | None:
    """How many ranks this process's launcher started. SLURM_NTASKS would not do: a batch script has it too."""
    if _is_in_srun_shell():
        return None
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def under_launcher() -> bool:
    """Whether mpirun or srun started this process as a rank. Alone under `srun --pty`, it is none."""
    return (launcher_size() or 1) > 1 or (_has_process_manager() and "SLURM_PTY_PORT" not in os.environ)


def _is_in_srun_shell() -> bool:
    """What is typed into `srun --pty bash` inherits the variables of a rank, and passes them to any launcher."""
    if "SLURM_PTY_PORT" not in os.environ or _local_size():
        return False
    try:
        _, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):  # the variables have outlived the shell, as they do in tmux
        return True
    return all(word.startswith("-") for word in arguments)  # srun's task was given nothing to run


def _local_size() -> str | None:
    """Set by the launchers of Open MPI and MPICH, and not by srun."""
    return os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS")


def _has_process_manager() -> bool:
    return "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ


def _is_one_host() -> bool:
    size = launcher_size()
    if local_size := _local_size():
        return int(local_size) == size
    return size is None or os.environ.get("SLURM_STEP_NUM_NODES") == "1"


def srun_settings() -> dict[str, str]:
    """For the MPICH wheel between nodes. With UCX it pads its address with 4 KiB of whatever was on the heap, which
    now and then overflows a line of srun's PMI server and hangs the start. Its other transport has short addresses.
    """
    is_wheel = Path(sys.prefix, "lib/mpich/libfabric.so.1").exists() and LIBRARY_VARIABLE not in os.environ
    return {"MPIR_CVAR_CH4_NETMOD": "ofi"} if is_wheel else {}


def _rank_settings() -> dict[str, str]:
    settings = dict(ONE_HOST_SETTINGS) if _is_one_host() else {}
    if "PMI_FD" in os.environ:
        is_srun = not _local_size() and "SLURM_STEP_NUM_NODES" in os.environ
        if is_srun and not _is_one_host() and srun_settings():
            settings = srun_settings() | {"FI_PROVIDER": "tcp"}
    elif "PMIX_RANK" in os.environ:  # a launcher that the MPICH wheel cannot talk to
        choices = (f"{sys.prefix}/lib/{OPEN_MPI_LIBRARY}", OPEN_MPI_LIBRARY, "libmpi.so.12")
        settings[LIBRARY_VARIABLE] = os.pathsep.join(choices)
    return settings


def join_world() -> "MPI.Intracomm":
    """Initialise MPI with the library that fits the launcher, and refuse a world that is not the launcher's."""
    size = launcher_size() or 1
    if size > 1 and not _has_process_manager():
        raise _mismatch(size, "srun was given no MPI plugin")
    if _has_process_manager():
        release_binding()
    try:
        with _defaults(_rank_settings()):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise _no_library(None, str(error).rpartition("\n")[2]) from error
    if MPI.COMM_WORLD.size != size:
        raise _mismatch(size, f"{MPI.get_vendor()[0]} sees a world of {MPI.COMM_WORLD.size}")
    MPI.COMM_WORLD.Barrier()  # every rank has attached to its neighbours' memory
    _unlink_shared_memory()
    return MPI.COMM_WORLD


def _unlink_shared_memory() -> None:
    """MPICH keeps its files in /dev/shm until it finalises, which a killed job never does."""
    with contextlib.suppress(FileNotFoundError):
        for path in set(re.findall(r"/dev/shm/mpich_shm_\w+$", _MAPS.read_text(), re.M)):
            Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def _defaults(settings: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that are unset, for a while: engines must not inherit the ranks' choices."""
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _mismatch(size: int, symptom: str) -> InvalidJob:
    mpi = find_mpi()
    return InvalidJob(
        f"the launcher does not match the MPI library: it started {size} ranks, but {symptom}, so each would run the "
        f"whole job as rank 0. Use `{mpi.launcher}` or `srun --mpi={mpi.srun_plugin}`, or no launcher on one node"
    )
