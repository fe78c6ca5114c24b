"""Ends a frozen rank 0 that has no other rank, supervisor or batch script to notice.

python -m tokenmill.launch.watchdog PID SECONDS
"""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys

from tokenmill.engine_process.clock import WatchClock
from tokenmill.engine_process.imports import with_our_imports

_MARGIN_SECONDS = 6.0  # for the rank to leave MPI, after its last beat


class Watchdog:
    """Watches from the first `feed` on, and goes when this process does."""

    def __init__(self, stall_seconds: float) -> None:
        argv = [sys.executable, "-m", __name__, str(os.getpid()), str(stall_seconds)]
        watched, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self._process = subprocess.Popen(argv, env=with_our_imports(os.environ), stdin=watched, start_new_session=True)
        os.close(watched)

    def feed(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, b".")


def watch(pid: int, stall_seconds: float) -> None:
    clock, deadline = WatchClock(), math.inf
    while clock.now() < deadline:
        if select.select([sys.stdin], [], [], 0.5)[0]:
            if not os.read(0, 4096):
                return
            deadline = clock.now() + stall_seconds + _MARGIN_SECONDS
    silence = f"silent for over {stall_seconds:g} s (engine.stall_seconds)"
    print(f"tokenmill: rank 0 on {socket.gethostname()} is frozen, {silence}: ending it", file=sys.stderr, flush=True)
    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]))
