"""Ends a frozen rank 0 that has no other rank, supervisor or batch script to notice.

python -m tokenmill.launch.watchdog CONTROL_FOLDER PID STALL_SECONDS
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tokenmill.engine_process.reaper import make_scratch
from tokenmill.engine_process.startup import with_our_imports
from tokenmill.runtime.control import ControlFolder, HeartbeatWatcher, catch_signals, frozen


def start_watchdog(stall_seconds: float) -> ControlFolder:
    """It watches this process from its first beat on. When this process ends, it goes and removes the folder."""
    control = ControlFolder(make_scratch())
    argv = [sys.executable, "-m", __name__, str(control.path), str(os.getpid()), str(stall_seconds)]
    read_end, _write_end = os.pipe()  # left open until this process ends
    subprocess.Popen(argv, env=with_our_imports(os.environ), stdin=read_end, start_new_session=True)
    os.close(read_end)
    return control


def _watch(control: ControlFolder, pid: int, stall_seconds: float) -> None:
    watcher = HeartbeatWatcher(control, stall_seconds)
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        if watcher.is_frozen():
            message = f"tokenmill: rank 0 on {socket.gethostname()} {frozen(stall_seconds)}: ending it"
            print(message, file=sys.stderr, flush=True)
            os.kill(pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    catch_signals()  # Slurm sends them to every process of a step
    try:
        _watch(ControlFolder(Path(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3]))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
