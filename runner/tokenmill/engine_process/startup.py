"""How a job's processes start: what they import, and from where."""

import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path


def with_our_imports(environment: Mapping[str, str]) -> dict[str, str]:
    """A child finds this very package, and does not take the working directory's tokenize.py for Python's own."""
    home = Path(__file__).parents[2]
    path = [] if home.name.endswith("-packages") else [str(home)]
    path += filter(None, [environment.get("PYTHONPATH")])
    return {**environment, "PYTHONSAFEPATH": "1"} | ({"PYTHONPATH": os.pathsep.join(path)} if path else {})


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_out() -> None:
    """On building its first array, pyarrow imports pandas if it can: a pause, and memory, that a job has no use for.

    pyarrow remembers the failure. Anyone who wants pandas can still import it.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, _NoPandas)
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(_NoPandas)


def begin_child_process() -> None:
    """The first thing that an engine or a rollout's worker does."""
    faulthandler.enable()
    gc.set_threshold(10_000)  # importing torch and transformers makes many objects, and little garbage
    keep_pandas_out()
    os.environ.pop("PYTHONSAFEPATH", None)  # it was meant for this process, not for those that it starts
    signal.signal(signal.SIGUSR1, lambda *_: None)  # Slurm's warning may reach a whole step, but is for the ranks
