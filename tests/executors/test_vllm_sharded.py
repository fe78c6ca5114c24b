"""Sharding by real vLLM over NCCL, with two ranks on one GPU."""

import numpy as np
import pytest

from support import vllm
from support.jobs import random_prompts
from support.models import save_tiny_model
from support.requests import open_driver, setup_for

pytestmark = [*vllm.MARKS, pytest.mark.gpu]
PROMPTS = random_prompts(8)
ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # CUDA does not survive a fork
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # like its custom all-reduce, this needs a GPU for each rank
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
OPTIONS = vllm.SETTINGS["options"] | {
    "worker_cls": "support.vllm_worker.OneGpuWorker",
    "disable_custom_all_reduce": True,
}


@pytest.fixture
def engines(monkeypatch):
    """Lets vLLM start more ranks than there are GPUs, and collects what it loads."""
    from tokenmill.executors.vllm import runtime

    loaded, load, arguments = [], runtime.load_llm, runtime.llm_arguments

    def load_and_keep(setup):
        loaded.append(load(setup))
        return loaded[-1]

    monkeypatch.setattr(runtime, "load_llm", load_and_keep)
    # vLLM counts the GPUs only where it has to choose this itself.
    monkeypatch.setattr(
        runtime, "llm_arguments", lambda setup: arguments(setup) | {"distributed_executor_backend": "mp"}
    )
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return loaded


@pytest.mark.parametrize(
    ("sharding", "experts_by_layer"),
    [({"tensor_parallel": 2, "expert_parallel": 2}, [2, 2]), ({"pipeline_parallel": 2}, [4])],
    ids=["experts", "pipeline"],
)
def test_two_ranks_give_the_answers_of_transformers(tmp_path, engines, sharding, experts_by_layer):
    import torch
    import transformers

    folder = save_tiny_model(tmp_path, "mixtral", head_dim=vllm.HEAD_DIM, num_local_experts=4)
    settings = vllm.SETTINGS | {"options": OPTIONS, "max_batch_size": 8, "max_batch_tokens": 256} | sharding
    with open_driver(setup_for(folder, {"ignore_eos": True, "logprobs": True}, backend="vllm", **settings)) as driver:
        lines = driver.run(PROMPTS)
        held = engines[0].collective_rpc("count_experts")

    model, errors, shortfalls = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), [], []
    for prompt, line in zip(PROMPTS, lines, strict=True):
        answer = line["output_ids"]
        assert (len(answer), line["error"]) == (12, None)
        expected = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()
        chosen = expected[np.arange(len(answer)), answer]
        errors.extend(abs(chosen - line["logprobs"]))
        shortfalls.extend(expected.max(-1) - chosen)
    # In float16 a close choice of experts may go the other way. With one expert lost, the median error is 0.27.
    assert np.quantile(errors, 0.9) < 0.03
    assert np.quantile(shortfalls, 0.9) < 0.03
    assert held == [experts_by_layer] * 2
