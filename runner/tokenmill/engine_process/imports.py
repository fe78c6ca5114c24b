"""What a job's processes import, and from where."""

import os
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
