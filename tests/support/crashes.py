"""Kills a process that uses the store before each of its changes to the file system in turn.

`python -m support.crashes FOLDER SCENARIO` copies FOLDER/start to FOLDER/0, FOLDER/1 and so on, and runs the scenario
on each in a forked child, which gets SIGKILL one step later than the one before. The last child is not killed.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from support import store
from tokenmill.report.finish import finish_attempt

NUM_ROWS = 12
NUM_SAMPLES = 2
OTHER_JOB = store.FINGERPRINT | {"sampling.seed": "1"}
_CHANGES = {"os.rename", "os.remove", "os.fsync", "os.utime"}  # audit events; replace and unlink raise the first two


def scenario(out, **options):
    """Commits a part and two longer versions of it. `safe-rows` notes what the writer has said is durable."""
    with store.attempt_on(out, NUM_ROWS, n=NUM_SAMPLES, num_ranks=1, **options) as attempt:
        writer, rows = store.writer_for(attempt), store.missing_rows(attempt)
        for third in range(3):
            safe = store.commit(writer, store.results(rows[third::3], NUM_SAMPLES))
            with (out / "safe-rows").open("a") as notes:
                print(*safe, file=notes)
        finish_attempt(attempt)


def die_at(step):
    steps = itertools.count()

    def watch(event, arguments):
        if event in _CHANGES and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    fsync, os.fsync = os.fsync, lambda file: sys.audit("os.fsync") or fsync(file)  # it has no event of its own
    sys.addaudithook(watch)


def main(folder, name):
    options = {
        "commit": {},
        "retry": {"retry_errors": True},
        "longer": {"max_tokens": 5},
        "overwrite": {"overwrite": True, "fingerprint": OTHER_JOB},
    }
    store.run(folder / "warm-up", 1)  # so that each child need not import and compile again
    for step in itertools.count():
        out = shutil.copytree(folder / "start", folder / str(step))
        if not (child := os.fork()):
            die_at(step)
            scenario(out, **options[name])
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
