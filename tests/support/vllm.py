"""Real vLLM for the tests. A load takes far longer than a test, so tests with the same arguments share an engine."""

import json
import shutil

import pytest

from tokenmill.executors.vllm import is_installed

IS_INSTALLED = is_installed()
ON_GPU = IS_INSTALLED and shutil.which("nvidia-smi") is not None
MARKS = [pytest.mark.slow, pytest.mark.skipif(not IS_INSTALLED, reason="run tests/run-vllm.sh")]
HEAD_DIM = 64  # vLLM's attention kernels take no head as small as the tiny model's
SETTINGS = {
    "cuda_graphs": False,
    "max_batch_tokens": 4096,  # on the CPU, vLLM fails on a seeded prompt that is split between steps
    "dtype": "float16" if ON_GPU else "float32",  # FlashAttention takes no float32
    # By default it would take nearly all memory, and on the CPU its pages would be longer than the prompts.
    "options": {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.02, "block_size": 32},
}


@pytest.fixture(scope="module")
def shared_vllm():
    """Closing an executor leaves its engine loaded for the next one, which finds the prefix cache empty."""
    from tokenmill.executors.vllm import runtime

    load, loaded = runtime.load_llm, {}

    def load_once(setup):
        key = json.dumps(runtime.llm_arguments(setup))
        if key not in loaded:
            loaded[key] = load(setup)
        assert loaded[key].reset_prefix_cache(reset_running_requests=True)
        return loaded[key]

    with pytest.MonkeyPatch.context() as patch:
        if shutil.which("nvidia-smi"):  # this process loads several engines, and CUDA does not survive a fork
            patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        patch.setattr(runtime, "load_llm", load_once)
        patch.setattr(runtime.VllmRuntime, "close", lambda self: None)
        yield
    for llm in loaded.values():
        llm.llm_engine.engine_core.shutdown()
