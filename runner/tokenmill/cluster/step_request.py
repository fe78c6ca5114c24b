"""Stands in for srun inside a container, by asking the batch script to start the step.

    python -m tokenmill.cluster.step_request VARIABLE,... SRUN_OPTION... -- COMMAND...

A request is a folder in the one that the script watches. `settings`, `options` and `command` hold NUL-terminated
words, and `wanted` asks for the step. The script answers with `status`, and ends the step once `wanted`
is gone.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

FOLDER_VARIABLE = "TOKENMILL_STEP_REQUESTS"


def run_step(variables: Sequence[str], options: Sequence[str], command: Sequence[str]) -> int:
    request = Path(tempfile.mkdtemp(prefix="step-", dir=os.environ[FOLDER_VARIABLE]))
    settings = [f"{name}={os.environ[name]}" for name in variables if name]
    for name, words in (("settings", settings), ("options", options), ("command", command)):
        (request / name).write_bytes(b"".join(os.fsencode(word) + b"\0" for word in words))
    wanted = request / "wanted"
    wanted.touch()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: wanted.unlink(missing_ok=True))
    while "status" not in os.listdir(request):  # listing the folder, unlike a look-up, sees through NFS's cache
        time.sleep(0.2)
    return int((request / "status").read_text())


if __name__ == "__main__":
    divide = sys.argv.index("--")
    sys.exit(run_step(sys.argv[1].split(","), sys.argv[2:divide], sys.argv[divide + 1 :]))
