"""The `trtllm` backend: Hugging Face checkpoints, through `tensorrt_llm.LLM`.

Nothing is ever spawned. One GPU's worker stays in the engine's process, and a sharded engine starts under upstream's
`trtllm-llmapi-launch`, which makes workers of all its processes and runs ours beside the first.
"""

import os
import shutil
import sys
from pathlib import Path

from tokenmill.executors.calls.executor import CallExecutor
from tokenmill.executors.limits import stored_dtype
from tokenmill.executors.protocol import Blueprint, Executor, Setup
from tokenmill.executors.tensorrt_llm.installation import ENVIRONMENT
from tokenmill.executors.tensorrt_llm.llm_api.arguments import check_job, job_limits
from tokenmill.executors.tensorrt_llm.llm_api.runtime import LlmRuntime

LAUNCH_SCRIPT = "trtllm-llmapi-launch"


def inspect(setup: Setup) -> Blueprint:
    check_job(setup)
    limits, dtype = job_limits(setup), stored_dtype(setup.model)  # it runs a checkpoint as it is, float32 too
    world_size = setup.engine.tensor_parallel * setup.engine.pipeline_parallel
    if world_size == 1:
        environment = ENVIRONMENT | {"TLLM_WORKER_USE_SINGLE_PROCESS": "1"}
        return Blueprint(limits, 1, "leader", environment=environment, dtype=dtype)
    # The script's `python3` must be this Python. Open MPI puts its own folder first on the PATH that it is given.
    path = os.pathsep.join((str(Path(sys.executable).parent), *os.get_exec_path()))
    script = shutil.which(LAUNCH_SCRIPT, path=path) or LAUNCH_SCRIPT
    return Blueprint(limits, world_size, "leader", ("env", f"PATH={path}", script), ENVIRONMENT, dtype)


def load(setup: Setup) -> Executor:
    return CallExecutor(setup, LlmRuntime(setup), job_limits(setup))
