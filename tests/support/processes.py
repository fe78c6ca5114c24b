"""Follows the processes of the commands that a test starts, so that it can harm them and see that none is left."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from support.jobs import finish, start_tokenmill, wait_until

_MODULES = {
    "tokenmill.engine_process.reaper": "reaper",
    "tokenmill.engine_process.server": "engine",
    "tokenmill.rollout.worker": "worker",
}


class Watched:
    """Its commands share a TMPDIR of their own, by which their processes are known even as orphans."""

    def __init__(self, temp_folder):
        self._temp_folder = temp_folder
        self._shared_memory = set()

    def start(self, *arguments, launcher=(), **variables):
        self.command = start_tokenmill(*arguments, launcher=launcher, TMPDIR=str(self._temp_folder), **variables)
        return self.command

    def run(self, *arguments, status=0, **options):
        return finish(self.start(*arguments, **options), status)

    def processes(self):
        """By role: supervisor, launcher, reaper, engine, worker, or `rank 0` and so on. Oldest first."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                variables = process.environ()
                if variables.get("TMPDIR") == str(self._temp_folder) and process.status() != psutil.STATUS_ZOMBIE:
                    found.setdefault(_role(process.cmdline(), variables), []).append(process)
                    maps = Path(f"/proc/{process.pid}/maps").read_text()
                    self._shared_memory.update(re.findall(r"/dev/shm/\S+$", maps, re.M))
        return found

    def first(self, role):
        return wait_until(lambda: self.processes().get(role))[0]

    def assert_nothing_is_left(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(), timeout=15)  # orphans are ended by their reapers, in a moment
        assert not self.processes()
        assert not [path for path in self._temp_folder.rglob("*") if path.is_socket() or "tokenmill" in path.name]
        assert not list(filter(os.path.exists, self._shared_memory))


def _role(argv, variables):
    if not argv or Path(argv[0]).name.startswith(("mpi", "hydra")):
        return "launcher"
    module = argv[2] if argv[1:2] == ["-m"] else None
    rank = variables.get("PMI_RANK") or variables.get("OMPI_COMM_WORLD_RANK")
    if module == "tokenmill.launch.entry" or (module == "tokenmill" and rank):
        return f"rank {rank or 0}"
    return "supervisor" if module == "tokenmill" else _MODULES.get(module, "other")


@pytest.fixture
def watched():
    """Fails the test if its commands leave a process, a socket, a scratch folder or shared memory behind."""
    watched = Watched(folder := Path(tempfile.mkdtemp(prefix="t-", dir="/tmp")))
    try:
        yield watched
        watched.assert_nothing_is_left()
    finally:
        for processes in watched.processes().values():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(folder, ignore_errors=True)
