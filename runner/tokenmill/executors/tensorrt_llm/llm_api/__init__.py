"""The `trtllm` backend: Hugging Face checkpoints, through `tensorrt_llm.LLM`.

Nothing is ever spawned. One GPU's worker stays in the engine's process, and a sharded engine starts under upstream's
`trtllm-llmapi-launch`, which makes workers of all its processes and runs ours beside the first. One GPU could use that
too, but some releases of it race for a port, which eight replicas starting at once would often lose.
"""

import os
import shutil
import sys
from pathlib import Path

from tokenmill.executors.calls.executor import CallExecutor
from tokenmill.executors.protocol import Blueprint, Executor, Setup
from tokenmill.executors.tensorrt_llm.common.upstream import ENVIRONMENT, find_installation
from tokenmill.executors.tensorrt_llm.llm_api.arguments import check_job, choose_sampler, job_limits
from tokenmill.executors.tensorrt_llm.llm_api.runtime import LlmRuntime

LAUNCH_SCRIPT = "trtllm-llmapi-launch"


def inspect(setup: Setup) -> Blueprint:
    installation = find_installation()
    check_job(setup, choose_sampler(setup, has_cpp_sampler=installation is not None and installation.has_engines))
    limits = job_limits(setup)
    world_size = setup.engine.tensor_parallel * setup.engine.pipeline_parallel
    if world_size == 1:
        return Blueprint(limits, 1, "leader", environment=ENVIRONMENT | {"TLLM_WORKER_USE_SINGLE_PROCESS": "1"})
    # The script's `python3` must be this Python. Open MPI puts its own folder first on the PATH that it is given.
    path = os.pathsep.join((str(Path(sys.executable).parent), *os.get_exec_path()))
    script = shutil.which(LAUNCH_SCRIPT, path=path) or LAUNCH_SCRIPT
    return Blueprint(limits, world_size, "leader", ("env", f"PATH={path}", script), ENVIRONMENT)


def load(setup: Setup) -> Executor:
    return CallExecutor(setup, LlmRuntime(setup), job_limits(setup))
