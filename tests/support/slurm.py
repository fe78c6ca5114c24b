"""A real Slurm cluster with fake GPUs, and the system's Open MPI.

Import a fixture into a test module to use it: `from support.slurm import slurm  # noqa: F401`.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import jobs
from tokenmill.cluster.mpi import OPEN_MPI_LIBRARY, find_mpi
from tokenmill.errors import InvalidJob

SCRIPT = Path(__file__).parents[2] / "slurm" / "local-cluster.sh"
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"}


def unavailable(reason):
    """Skip, except in CI, where a skip would hide that nothing was tested."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def wait_until(condition, seconds, describe):
    """Ask seldom: each question to Slurm starts several processes."""
    return jobs.wait_until(lambda: condition() or time.sleep(0.5), seconds, describe)


@dataclass(frozen=True)
class Cluster:
    """Nodes n1, n2, ..., each with 64 CPUs and 4 GPUs that exist only in CUDA_VISIBLE_DEVICES. It has no network."""

    folder: Path

    def command(self, *argv):
        """`argv` as it must be started to reach this cluster. It keeps its process id."""
        return [str(SCRIPT), "run", str(self.folder), *map(str, argv)]

    def run(self, *argv, check=True, timeout=120, **options):
        result = subprocess.run(
            self.command(*argv), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout, **options
        )
        assert not (check and result.returncode), f"exit status {result.returncode}\n{result.stdout}{result.stderr}"
        return result

    def show(self, job_id, field):
        """One of squeue's long fields, such as State, RestartCnt or exit_code."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={field}:").stdout.strip()

    def wait_for_end(self, job_id, seconds=120):
        """The job's last state."""
        return wait_until(lambda: ENDED & {self.show(job_id, "State")}, seconds, self._describe).pop()

    def kill_node(self, node):
        """SIGKILL a node's slurmd. Its tasks run on."""
        os.kill(int((self.folder / f"{node}.pid").read_text()), signal.SIGKILL)

    def boot_node(self, node):
        subprocess.run([SCRIPT, "boot", self.folder, node], check=True)

    def _describe(self):
        return self.run("squeue", "--states=all").stdout + (self.folder / "controller.log").read_text()[-2000:]


@contextlib.contextmanager
def local_cluster(nodes=2):
    search_path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [
        name for name in ("slurmctld", "slurmd", "srun", "munged", "ip") if not shutil.which(name, path=search_path)
    ]
    if missing:
        unavailable(f"the local Slurm cluster needs {', '.join(missing)}: run `slurm/local-cluster.sh install`")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        unavailable("the local Slurm cluster needs root, with the right to make a network namespace")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # sockets need a short path
        subprocess.run([SCRIPT, "up", folder, str(nodes)], check=True)
        try:
            yield Cluster(Path(folder))
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)


@pytest.fixture
def slurm():
    """A two-node cluster for this test alone. Whatever still runs in it afterwards is ended."""
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def open_mpi():
    """The system's Open MPI. `open_mpi.launch()` is its mpiexec with the options for root and few cores."""
    try:
        return find_mpi(OPEN_MPI_LIBRARY)
    except InvalidJob:
        unavailable("needs the system's Open MPI (on Debian and Ubuntu, the package openmpi-bin)")
