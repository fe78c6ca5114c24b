"""What the vllm backend decides before it loads, which needs no vLLM."""

import pytest

from support.models import with_config
from support.requests import inspect, setup_for
from tokenmill.errors import InvalidJob
from tokenmill.executors import vllm
from tokenmill.executors.backends import get_backend
from tokenmill.executors.vllm.arguments import llm_arguments

TEMPERED = {"temperature": 0.5, "logprobs": True, "tempered_logprobs": True}


def test_auto_takes_it_only_for_a_job_that_nothing_else_can_run(tiny_model, tmp_path, standin, monkeypatch):
    def chosen(model, sampling=(), **settings):
        return setup_for(model, sampling, **settings).engine.backend

    quantised = with_config(tiny_model, tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    monkeypatch.setattr(vllm, "is_installed", lambda: False)
    assert chosen(quantised) == "builtin"  # which will say why it cannot
    monkeypatch.setattr(vllm, "is_installed", lambda: True)
    assert chosen(quantised) == "vllm"
    assert chosen(quantised, {"beam_width": 2}) == "builtin"
    assert chosen(tiny_model) == "builtin"
    standin()
    assert chosen(tiny_model, pipeline_parallel=2, gpu_capability=(9, 0)) == "trtllm"
    assert chosen(tiny_model, {"repetition_penalty": 1.2}, pipeline_parallel=2, gpu_capability=(9, 0)) == "vllm"


@pytest.mark.parametrize(
    ("sampling", "engine", "key"),
    [
        ({"temperature": 0.001}, {}, "sampling.temperature"),
        ({"temperature": 2.5}, {}, "sampling.temperature"),
        ({"frequency_penalty": -3}, {}, "sampling.frequency_penalty"),
        ({"top_p": 0.9, "min_p": 0.1}, {}, "sampling.min_p"),
        ({"stop_ids": list(range(200))}, {}, "sampling.stop_ids"),
        ({"beam_width": {"column": "width"}}, {}, "sampling.beam_width"),
        ({"choices": ["a"], "logprobs": True}, {}, "sampling.logprobs"),
        ({"choices": ["a"], "min_tokens": 2}, {}, "sampling.min_tokens"),
        ({"choices": ["a"], "stop": "b"}, {}, "sampling.stop"),
        ({"choices": ["a"]}, {"eos_ids": 5}, "engine.eos_ids"),
        ({"regex": "("}, {}, "sampling.regex"),
        (TEMPERED | {"top_k": 5}, {}, "sampling.top_k"),
        (TEMPERED | {"prompt_logprobs": True}, {}, "sampling.prompt_logprobs"),
        ({"min_p": 0.1}, {"options": {"speculative_config": {"method": "ngram"}}}, "sampling.min_p"),
        ({}, {"tensor_parallel": 4, "expert_parallel": 2}, "engine.expert_parallel"),
        ({}, {"tensor_parallel": 16, "num_nodes": 2}, "one node"),
        ({}, {"chunked_prefill": False}, "engine.chunked_prefill"),
        ({}, {"scheduler_policy": "guaranteed_no_evict"}, "engine.scheduler_policy"),
        ({}, {"kv_fraction": 0.5}, "engine.kv_fraction"),
        ({}, {"options": {"max_num_seqs": 8}}, "engine.options.max_num_seqs: set engine.max_batch_size"),
    ],
    ids=str,
)
def test_what_vllm_would_give_another_meaning_is_refused(tiny_model, sampling, engine, key):
    with pytest.raises(InvalidJob, match=key):
        inspect(setup_for(tiny_model, sampling, backend="vllm", **engine))


def test_a_models_recommended_sampling_runs_on_as_many_gpus_as_it_is_sharded_over(tiny_model):
    sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0, "presence_penalty": 1.5, "logprobs": True}
    sharding = {"tensor_parallel": 2, "expert_parallel": 2, "pipeline_parallel": 2}
    setup = setup_for(tiny_model, sampling, backend="vllm", **sharding)
    assert (inspect(setup).world_size, inspect(setup).mode) == (4, "single")
    assert llm_arguments(setup)["enable_expert_parallel"]


def test_fp8_quantises_only_a_checkpoint_that_is_not_quantised(tiny_model, tmp_path):
    def fp8_setup(name, method):
        model = with_config(tiny_model, tmp_path / name, quantization_config=method)
        return setup_for(model, backend="vllm", quantization="fp8")

    assert llm_arguments(fp8_setup("plain", None))["quantization"] == "fp8_per_tensor"
    assert "quantization" not in llm_arguments(fp8_setup("fp8", {"quant_method": "fp8"}))
    with pytest.raises(InvalidJob, match=r"engine\.quantization"):
        inspect(fp8_setup("awq", {"quant_method": "awq"}))


def test_loading_without_vllm_says_how_to_install_it(tiny_model, monkeypatch):
    monkeypatch.setattr(vllm, "is_installed", lambda: False)
    with pytest.raises(InvalidJob, match=r"tokenmill\[vllm\]"):
        get_backend("vllm").load(setup_for(tiny_model, backend="vllm"))
