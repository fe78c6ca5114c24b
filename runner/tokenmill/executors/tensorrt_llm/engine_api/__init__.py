"""The `tensorrt` backend: engine folders, through `tensorrt_llm.bindings.executor`."""

from tokenmill.executors.calls.executor import CallExecutor
from tokenmill.executors.protocol import Blueprint, Executor, Setup
from tokenmill.executors.tensorrt_llm.engine_api.engine_folder import read_engine_folder
from tokenmill.executors.tensorrt_llm.engine_api.runtime import TensorrtRuntime
from tokenmill.executors.tensorrt_llm.engine_api.settings import check_job, resolve_settings
from tokenmill.executors.tensorrt_llm.installation import ENVIRONMENT


def inspect(setup: Setup) -> Blueprint:
    built = read_engine_folder(setup.model)
    check_job(setup, built)
    settings = resolve_settings(setup, built)
    return Blueprint(settings.limits, built.world_size, settings.mode, environment=ENVIRONMENT, dtype=built.dtype)


def load(setup: Setup) -> Executor:
    built = read_engine_folder(setup.model)
    settings = resolve_settings(setup, built)
    runtime = TensorrtRuntime(setup, built, settings)
    return CallExecutor(setup, runtime, settings.limits, is_leader=runtime.is_leader)
