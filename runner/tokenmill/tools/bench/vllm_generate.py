"""The baseline for `--against vllm`: one call of `LLM.generate`, with the requests in the input's order.

python -m tokenmill.tools.bench.vllm_generate TASK.json RESULT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import vllm

from tokenmill.executors.protocol import Setup
from tokenmill.executors.vllm.arguments import llm_arguments, sampler_arguments
from tokenmill.job.sampling import Sampling

PromptAndLength = tuple[list[int], int]  # a prompt, and the length of its answer

_WARMUP_REQUESTS, _WARMUP_TOKENS = 16, 8


def load_model(setup: Setup) -> Any:
    """The engine that the vllm backend would load, but with no statistics, as `LLM` has it by default."""
    return vllm.LLM(**llm_arguments(setup) | {"disable_log_stats": True})


def generate(llm: Any, requests: list[PromptAndLength], sampling: Sampling) -> list[Any]:
    prompts = [{"prompt_token_ids": ids} for ids, _ in requests]
    options = sampler_arguments(sampling) | {"ignore_eos": True, "detokenize": False}
    parameters = [vllm.SamplingParams(max_tokens=length, **options) for _, length in requests]
    return list(llm.generate(prompts, parameters, use_tqdm=False))


def time_requests(llm: Any, requests: list[PromptAndLength], sampling: Sampling) -> dict[str, Any]:
    generate(llm, [(ids, min(length, _WARMUP_TOKENS)) for ids, length in requests[:_WARMUP_REQUESTS]], sampling)
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = generate(llm, requests, sampling)
    seconds = time.perf_counter() - began
    return {
        "output_tokens": sum(len(output.outputs[0].token_ids) for output in outputs),
        "prompt_tokens": sum(len(ids) for ids, _ in requests),
        "reused_tokens": sum(output.num_cached_tokens for output in outputs),
        "generation_seconds": seconds,
        "versions": {"vllm": vllm.__version__},
    }


if __name__ == "__main__":
    task = json.loads(Path(sys.argv[1]).read_bytes())
    setup = Setup.model_validate(task["setup"])
    Path(sys.argv[2]).write_text(json.dumps(time_requests(load_model(setup), task["requests"], setup.sampling)))
