"""A small engine made for batch jobs, on torch and Triton. This module is its `Backend`."""

import os

from tokenmill.executors.builtin.blueprint import inspect
from tokenmill.executors.protocol import Executor, Setup

__all__ = ["inspect", "load"]


def load(setup: Setup) -> Executor:
    # Without it, weights settle in the gaps that their float32 copies leave, and what is between them is lost.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    from tokenmill.executors.builtin.executor import BuiltinExecutor

    return BuiltinExecutor(setup)
