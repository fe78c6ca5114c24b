"""An executor of the user's own, named as `module:Class`."""

import os
import pkgutil
import sys
from typing import Any

from tokenmill.errors import InvalidJob
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Blueprint, Executor, Setup


class CustomBackend:
    """Builds `Class(setup)`. The class may describe itself with a static `inspect(setup) -> Blueprint`."""

    def __init__(self, name: str) -> None:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that a file there shadows no library
        try:
            self._executor_class: Any = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidJob(
                f"engine.backend: cannot import {name} ({error}). Is it in the working directory or on PYTHONPATH?"
            ) from error

    def inspect(self, setup: Setup) -> Blueprint:
        if hasattr(self._executor_class, "inspect"):
            blueprint: Blueprint = self._executor_class.inspect(setup)
            return blueprint
        world_size = setup.engine.tensor_parallel * setup.engine.pipeline_parallel
        return Blueprint(checkpoint_limits(setup), world_size, "leader" if world_size > 1 else "single")

    def load(self, setup: Setup) -> Executor:
        executor: Executor = self._executor_class(setup)
        return executor
