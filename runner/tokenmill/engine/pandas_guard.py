"""Keeps pyarrow from importing pandas."""

import sys

import pyarrow as pa


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_out() -> None:
    """On building its first array, pyarrow imports pandas if it can: a pause, and memory, that a job has no use for.

    pyarrow remembers the failure. Anyone who wants pandas can still import it.
    """
    sys.meta_path.insert(0, _NoPandas)
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(_NoPandas)
