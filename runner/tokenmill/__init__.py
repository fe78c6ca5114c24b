"""Turn a dataset of prompts into a dataset of completions, on as many GPUs as there are."""

import importlib
from typing import TYPE_CHECKING

from tokenmill.errors import InvalidJob, JobFailed, StoppedEarly, TokenmillError, TooManyErrorRows

if TYPE_CHECKING:
    from tokenmill.api.executor import OpenExecutor, open_executor
    from tokenmill.api.jobs import run
    from tokenmill.api.tokens import Tokens
    from tokenmill.job.load import load_job
    from tokenmill.job.spec import Job
    from tokenmill.rollout.model import CallFailed, Model
    from tokenmill.store.export import export_results
    from tokenmill.store.results import Result, Results, read_results

__version__ = "0.1.0"
__all__ = [
    "CallFailed",
    "InvalidJob",
    "Job",
    "JobFailed",
    "Model",
    "OpenExecutor",
    "Result",
    "Results",
    "StoppedEarly",
    "TokenmillError",
    "Tokens",
    "TooManyErrorRows",
    "export_results",
    "load_job",
    "open_executor",
    "read_results",
    "run",
]

# Imported on first use, since every process of a job, and `tokenmill --help`, pays for what is imported here.
_HOMES = {
    "api.executor": ("OpenExecutor", "open_executor"),
    "api.jobs": ("run",),
    "api.tokens": ("Tokens",),
    "job.load": ("load_job",),
    "job.spec": ("Job",),
    "rollout.model": ("CallFailed", "Model"),
    "store.export": ("export_results",),
    "store.results": ("Result", "Results", "read_results"),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"tokenmill.{home}"), name)
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
