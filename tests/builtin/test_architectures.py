"""Models outside the Llama family run on transformers' code, and answer as they do there."""

import json
import os
import shutil

import numpy as np
import pytest

from support.builtin import answers, assert_greedy_matches, complete, random_prompts, reference_logprobs
from support.models import save_tiny_model
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models import architectures

DISTILGPT2 = "distilbert/distilgpt2"
# Each is given to the types whose configs have it.
SETTINGS = {
    "sliding_window": 20,
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 4.0,
    "query_pre_attn_scalar": 9,
    "scale_attn_by_inverse_layer_idx": True,
    "logits_scaling": 2.0,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
MAIN_TYPES = ("gpt2", "gemma2", "gemma3_text", "phi", "phi3", "mixtral", "qwen3_moe")
PROMPTS = random_prompts(2, longest=60) + random_prompts(26, longest=8, prefix=96)


def save_model(folder, model_type, **settings):
    import transformers

    known = transformers.AutoConfig.for_model(model_type).to_dict()
    fitting = {name: value for name, value in SETTINGS.items() if name in known}
    if "sliding_window" not in known or model_type in architectures.LLAMA_FAMILY:
        fitting.pop("layer_types", None)
    return save_tiny_model(folder, model_type, with_tokenizer=False, **fitting | settings)


def edit_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_matches(model, tolerance=1e-4, **engine):
    """Through chunked prefill, reused pages and a shared prefix."""
    lines, counters = complete(model, PROMPTS, {"max_tokens": 8, "logprobs": True}, max_batch_tokens=128, **engine)
    assert counters["shared_prefix_tiles"] > 0
    assert_greedy_matches(model, PROMPTS[:4], answers(lines)[:4], max_new_tokens=8)
    for prompt, line in zip(PROMPTS[:4], lines, strict=False):
        reference = reference_logprobs(model, prompt + line["output_ids"])[len(prompt) - 1 : -1]
        assert line["logprobs"] == pytest.approx(reference.max(1), abs=tolerance)


@pytest.mark.parametrize("model_type", sorted(set(architectures.OTHER_TYPES) - {"gemma3"}))
def test_each_type(model_type, tmp_path):
    assert_matches(save_model(tmp_path, model_type))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU test covers it")
def test_with_the_triton_kernels_interpreted(tmp_path, monkeypatch):
    from tokenmill.executors.builtin.kernels import fused

    for module in ("models.adapted", "device.worker"):
        monkeypatch.setattr(f"tokenmill.executors.builtin.{module}.kernels_for", lambda device: fused)
    model, prompt = save_model(tmp_path, "gemma2"), PROMPTS[2][:30]
    (line,), _ = complete(model, [prompt], {"max_tokens": 2, "logprobs": True})
    reference = reference_logprobs(model, prompt + line["output_ids"])[len(prompt) - 1 : -1]
    assert line["logprobs"] == pytest.approx(reference.max(1), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_on_the_gpu(model_type, tmp_path):
    model, engine = save_model(tmp_path, model_type), {"device": "cuda", "kv_tokens": 4096, "max_batch_size": 32}
    assert_matches(model, 2e-3, dtype="float32", **engine)
    (line,), _ = complete(model, PROMPTS[-1:], {"max_tokens": 2, "prompt_logprobs": True}, dtype="bfloat16", **engine)
    reference = reference_logprobs(model, PROMPTS[-1])[range(len(PROMPTS[-1]) - 1), PROMPTS[-1][1:]]
    assert np.median(np.abs(line["prompt_logprobs"][1:] - reference)) < 0.1


def test_the_text_of_a_gemma3_that_also_takes_images(tmp_path):
    import transformers

    text = transformers.AutoConfig.from_pretrained(save_model(tmp_path / "text", "gemma3_text")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    images = {"vision_config": {**vision, "image_size": 32}, "mm_tokens_per_image": 4}
    assert_matches(save_tiny_model(tmp_path / "both", "gemma3", with_tokenizer=False, text_config=text, **images))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}}),
        ("mistral", {"hidden_act": "gelu"}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 128,
                "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
            },
        ),
    ],
    ids=["llama-gelu", "dynamic-rope", "mistral-gelu", "longrope"],
)
def test_variants(model_type, settings, tmp_path):
    assert_matches(save_model(tmp_path, model_type, **settings))


def test_distilgpt2_on_real_prompts():
    import transformers

    texts = ["The capital of France is", "Once upon a time, in a village by the sea,", "def add(a, b):"]
    prompts = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(texts).input_ids
    lines, _ = complete(DISTILGPT2, prompts, {"max_tokens": 12})
    assert_greedy_matches(DISTILGPT2, prompts, answers(lines), max_new_tokens=12)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_random_weights_need_only_the_config(model_type, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(save_model(tmp_path / "whole", model_type) / "config.json", tmp_path / "bare")
    sampling = {"max_tokens": 5, "ignore_eos": True, "logprobs": True}
    first, second = (complete(tmp_path / "bare", PROMPTS[:2], sampling, weights="random")[0] for _ in range(2))
    assert [line["finish_reason"] for line in first] == ["length", "length"]
    assert first[0]["logprobs"] == second[0]["logprobs"]


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"num_hidden_layers": 3, "layer_types": None}, r"has no weight model\.layers\.2\."),
        ({"intermediate_size": 96}, r"model\.layers\.0\.mlp\..*config\.json"),
        ({"rope_parameters": None, "rope_scaling": {"rope_type": "llama3"}}, "cannot use .*config.json.*factor"),
        (None, "cannot be read"),
    ],
    ids=["missing", "misshapen", "config", "truncated"],
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(model_type, damage, cause, tmp_path):
    model = save_model(tmp_path, model_type)
    if damage:
        edit_config(model, **damage)
    else:
        shard = min(model.glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InvalidJob, match=cause):
        complete(model, PROMPTS[:1], {})


def test_attention_that_needs_more_than_the_kernels_give_is_refused_at_load(tmp_path, monkeypatch):
    """As if a release of transformers had added sinks to a listed type."""
    monkeypatch.setattr(architectures, "OTHER_TYPES", ("gpt_oss",))
    monkeypatch.setattr(architectures, "_OBSTACLE_OF_TYPE", {})
    with pytest.raises(InvalidJob, match=r"GptOssAttention .* needs s_aux"):
        complete(save_model(tmp_path, "gpt_oss"), PROMPTS[:1], {})
