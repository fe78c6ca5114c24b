"""Harms a running job at random, and runs the same command again whenever it ends unfinished."""

import contextlib
import random
import signal
import time
from collections import Counter

import psutil

from support.jobs import finish
from tokenmill.store.folder import OutputFolder
from tokenmill.store.progress import read_progress

VICTIMS = ("engine", "engine", "engine", "rank 0", "rank 1", "rank 2", "launcher", "reaper", "supervisor")


class Chaos:
    """The seed fixes the sequence of draws. Where each lands depends on timing too, so no two runs are the same."""

    def __init__(self, watched, job, seed, longest_freeze_seconds, victims=VICTIMS):
        self._watched, self._job, self._rng = watched, job, random.Random(seed)
        self._out = OutputFolder(job.parent / "out")
        self._longest_freeze_seconds, self._victims = longest_freeze_seconds, victims
        self._frozen = {}
        self._command = None
        self.faults = Counter()

    def run(self, num_faults):
        """Until the job is complete. The faults end sooner if there have been this many."""
        try:
            while not self._has_succeeded():
                self._thaw(until=time.monotonic())
                if self.faults.total() < num_faults and self._is_ripe():
                    self._strike()
                time.sleep(self._rng.uniform(0, 0.6))
        finally:
            self._thaw(until=float("inf"))

    def _has_succeeded(self):
        if self._command and self._command.poll() is None:
            return False
        if self._command:
            self._thaw(until=float("inf"))
            printed = finish(self._command, status=None)
            # It may give up under such treatment, but never for a fault of its own.
            assert self._command.returncode in (0, 1, 75, -signal.SIGKILL) and "unexpected" not in printed, printed
            if self._command.returncode == 0:
                return True
        replicas = self._rng.choice([1, 2, 3, 3])
        self._command = self._watched.start("run", self._job, "--quiet", "--set", f"replicas={replicas}")
        return False

    def _is_ripe(self):
        """Mostly while rows are running, but now and then at any moment."""
        progress, age = read_progress(self._out) or (None, None)
        is_running = progress and age < 1.2 and any(replica.state == "running" for replica in progress.replicas)
        return is_running or self._rng.random() < 0.02

    def _strike(self):
        role, kills = self._rng.choice(self._victims), self._rng.random() < 0.5
        if candidates := self._watched.processes().get(role):
            victim = self._rng.choice(candidates)
            with contextlib.suppress(psutil.NoSuchProcess):
                if kills:
                    victim.kill()
                else:
                    victim.suspend()
                    self._frozen[victim] = time.monotonic() + self._longest_freeze_seconds * self._rng.random() ** 2
                self.faults[role.split()[0], "kill" if kills else "freeze"] += 1
                time.sleep(1)  # so that the progress file shows its effect

    def _thaw(self, until):
        for process in [process for process, wakes_at in self._frozen.items() if wakes_at <= until]:
            del self._frozen[process]
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
