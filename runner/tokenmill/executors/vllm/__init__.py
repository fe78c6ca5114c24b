"""The `vllm` backend: any checkpoint that vLLM knows, through the engine of `vllm.LLM`."""

import importlib.util

from tokenmill.errors import InvalidJob
from tokenmill.executors.calls.executor import CallExecutor
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Blueprint, Executor, Setup
from tokenmill.executors.vllm.arguments import check_job

MAX_BATCH_SIZE = 4096  # a bound: vLLM chooses by the GPU

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # its core gets a process, and never waits for our Python
}


def is_installed() -> bool:
    spec = importlib.util.find_spec("vllm")
    return spec is not None and spec.origin is not None  # no origin: a mere folder of that name


def inspect(setup: Setup) -> Blueprint:
    check_job(setup)
    world_size = setup.engine.tensor_parallel * setup.engine.pipeline_parallel
    return Blueprint(checkpoint_limits(setup, MAX_BATCH_SIZE), world_size, environment=ENVIRONMENT)


def load(setup: Setup) -> Executor:
    if not is_installed():
        raise InvalidJob('vLLM is not installed here: pip install "tokenmill[vllm]"')
    from tokenmill.executors.vllm.runtime import VllmRuntime

    runtime = VllmRuntime(setup)
    return CallExecutor(setup, runtime, runtime.limits)
