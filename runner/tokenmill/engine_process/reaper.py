"""Runs a command, and sees that none of its processes or scratch files outlive whoever asked for it.

    python -m tokenmill.engine_process.reaper SCRATCH COMMAND...

The reaper's standard input is a pipe from its owner. It closes when the owner is done or dead, even by SIGKILL. A
death signal alone would miss a stopped process, a launcher's workers and the files.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from tokenmill.engine_process.startup import with_our_imports

_GRACE_SECONDS = 3.0  # between SIGTERM and SIGKILL: a launcher needs it to end its workers on other nodes
SCRATCH_VARIABLE = "TOKENMILL_SCRATCH"  # scratch folders nest, so that removing the outermost removes all
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def make_scratch() -> Path:
    """A private folder whose path is short enough to hold sockets, ours, a launcher's and vLLM's."""
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= 30 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="tokenmill-", dir=os.environ.get(SCRATCH_VARIABLE, parent)))


class ReapedProcess:
    """The owner's handle on a command under a reaper. Both are out of reach of the terminal's Ctrl-C."""

    def __init__(
        self, argv: Sequence[str], environment: Mapping[str, str], scratch: Path, log: IO[bytes] | None = None
    ) -> None:
        self._scratch = scratch
        self._reaper = subprocess.Popen(
            [sys.executable, "-m", __name__, str(scratch), *argv],
            env={**with_our_imports(environment), SCRATCH_VARIABLE: str(scratch)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def wait(self, timeout_seconds: float = 0) -> int | None:
        """The exit status as a shell gives it, or None while the command runs."""
        try:
            status = self._reaper.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return None
        return status if status >= 0 else 128 - status

    def end(self) -> None:
        """Return once every process is gone, or has proved that not even SIGKILL can end it."""
        self._reaper.send_signal(signal.SIGCONT)
        assert self._reaper.stdin
        self._reaper.stdin.close()
        self._reaper.terminate()  # a process that the owner forked may hold the pipe open
        self.wait(4 * _GRACE_SECONDS)
        if self._reaper.returncode in (-signal.SIGKILL, None):  # it could not do its work
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._reaper.pid, signal.SIGKILL)
        shutil.rmtree(self._scratch, ignore_errors=True)


def run_and_reap(argv: Sequence[str]) -> int:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # in case we have been stopped
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay in our tree, also those in sessions of their own
    command = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    )
    while command.poll() is None:
        readable, _, _ = select.select([sys.stdin, woken], [], [])
        if sys.stdin in readable or set(os.read(woken, 256)) - {signal.SIGCHLD, signal.SIGUSR1}:
            break
    _end_descendants(command)
    status = command.wait()
    return status if status >= 0 else 128 - status


def _end_descendants(command: subprocess.Popen[bytes]) -> None:
    _signal_descendants(signal.SIGCONT)
    command.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        command.wait(_GRACE_SECONDS)
    # Helpers that tidy up when their parent has gone, such as multiprocessing's, ignore SIGTERM and need a moment.
    deadline = time.monotonic() + _GRACE_SECONDS / 3
    while _signal_descendants(signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL):
        time.sleep(0.05)


def _signal_descendants(number: int) -> bool:
    """Returns whether any process was left to signal."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                found = True
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value))


if __name__ == "__main__":
    try:
        sys.exit(run_and_reap(sys.argv[2:]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
