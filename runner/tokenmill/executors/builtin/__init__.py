"""A small engine made for batch jobs, on torch and Triton. This module is its `Backend`."""

from tokenmill.executors.builtin.blueprint import inspect
from tokenmill.executors.protocol import Executor, Setup

__all__ = ["inspect", "load"]


def load(setup: Setup) -> Executor:
    from tokenmill.executors.builtin.executor import BuiltinExecutor

    return BuiltinExecutor(setup)
