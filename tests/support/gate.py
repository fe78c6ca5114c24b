"""Keeps a job from ending before its test has done something to it, however slow the test is.

The job runs as usual on any backend, but each of its engines keeps one row back until the gate is opened.
"""

import dataclasses
import os
from pathlib import Path

import psutil

from tokenmill.executors.backends import get_backend, with_backend

FOLDER_VARIABLE = "GATE_FOLDER"


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)

    def before(self, backend):
        """What the job gives as `engine.backend`."""
        (self.folder / "backend").write_text(backend)
        return f"{__name__}:{GatedExecutor.__name__}"

    def open(self):
        (self.folder / "open").touch()

    @property
    def is_open(self):
        return (self.folder / "open").exists()

    def engine_processes(self, node):
        """Those that have started on a node of a Slurm cluster."""
        return [psutil.Process(int(path.suffix[1:])) for path in self.folder.glob(f"{node}.*")]


class GatedExecutor:
    def __init__(self, setup):
        self._gate = Gate(os.environ[FOLDER_VARIABLE])
        (self._gate.folder / f"{os.environ.get('SLURMD_NODENAME', 'here')}.{os.getpid()}").touch()
        backend, setup = _behind_the_gate(setup)
        self._executor, self._kept, self._num_waits = backend.load(setup), None, 0

    @staticmethod
    def inspect(setup):
        backend, setup = _behind_the_gate(setup)
        return backend.inspect(setup)

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def submit(self, requests):
        if self._kept is None and not self._gate.is_open:
            requests, self._kept = requests[:-1], requests[-1:]
        if len(requests):
            self._executor.submit(requests)

    def poll(self, timeout_seconds):
        if self._kept is not None:
            self._num_waits += 1
            if self._gate.is_open:
                self._executor.submit(self._kept)
                self._kept = None
        return self._executor.poll(timeout_seconds)

    def stats(self):
        """Waiting counts as steps, so that the engine is not taken to be stuck."""
        stats = self._executor.stats()
        return dataclasses.replace(stats, steps=stats.steps + self._num_waits)


def _behind_the_gate(setup):
    name = Path(os.environ[FOLDER_VARIABLE], "backend").read_text()
    return get_backend(name), with_backend(setup, name)
