"""Every type of model answers as it does in transformers."""

import json
import os
import shutil

import numpy as np
import pytest

from support.builtin import (
    answers,
    assert_greedy_matches,
    complete,
    random_prompts,
    reference_generate,
    reference_logprobs,
)
from support.families import edit_config, save_model
from support.models import save_random
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models import architectures, families

DISTILGPT2 = "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
TEXT_TYPES = sorted(
    {*architectures.DECODER_TYPES, *architectures.OTHER_TYPES} - {*families.MULTIMODAL, *architectures.ALIASES}
)
CACHE_TYPES = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3")  # one for each kind of cache
MAIN_TYPES = ("gpt2", *CACHE_TYPES, "olmo3")  # and of feed-forward and of code
PROMPTS = random_prompts(2, longest=60) + random_prompts(26, longest=8, prefix=96)


def assert_matches(model, tolerance=1e-4, **engine):
    """Through chunked prefill, reused pages and a shared prefix."""
    lines, counters = complete(model, PROMPTS, {"max_tokens": 8, "logprobs": True}, max_batch_tokens=128, **engine)
    assert counters["shared_prefix_tiles"] > 0
    assert_greedy_matches(model, PROMPTS[:4], answers(lines)[:4], max_new_tokens=8)
    for prompt, line in zip(PROMPTS[:4], lines, strict=False):
        reference = reference_logprobs(model, prompt + line["output_ids"])[len(prompt) - 1 : -1]
        assert line["logprobs"] == pytest.approx(reference.max(1), abs=tolerance)


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_each_type(model_type, tmp_path):
    assert_matches(save_model(tmp_path, model_type))


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in CACHE_TYPES else pytest.mark.slow) for name in TEXT_TYPES]
)
def test_samples_beams_and_preemption(model_type, tmp_path):
    model, sampling = save_model(tmp_path, model_type), {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
    # Short answers teach the scheduler to hope, so that the long ones are preempted.
    short = [{"stop_ids": list(range(384))}] * 40
    prompts, options = [[5]] * 40 + PROMPTS[2:6], short + [{"n": 4, "temperature": 1.0}] * 4
    kv_tokens = 2000 if model_type.startswith(("qwen3_5", "qwen3_next")) else 400  # a state takes many pages
    lines, counters = complete(model, prompts, sampling, options, kv_tokens=kv_tokens, max_batch_tokens=64)
    assert counters["preemptions"] > 0
    assert [line["num_reused_tokens"] for line in lines[40::4]] == [0, 96, 96, 96]
    assert len({tuple(answer) for answer in answers(lines[40:])}) == 16
    for line in lines[40:]:
        prompt, answer = prompts[line["row"]], line["output_ids"]
        reference = reference_logprobs(model, prompt + answer)[len(prompt) - 1 : -1]
        assert line["logprobs"] == pytest.approx(reference[range(40), answer], abs=3e-4)

    beams, _ = complete(model, PROMPTS[:1], {"max_tokens": 24, "beam_width": 3, "n": 3, "min_tokens": 24})
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "num_beams": 3, "num_return_sequences": 3}
    assert answers(beams) == reference_generate(model, PROMPTS[0], **settings).sequences[:, -24:].tolist()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU test covers it")
@pytest.mark.parametrize("model_type", CACHE_TYPES)
def test_with_the_triton_kernels_interpreted(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.executors.builtin.kernels.uses_triton", lambda tensor: True)
    model, prompt = save_model(tmp_path, model_type), PROMPTS[2][:5]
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


@pytest.mark.parametrize("model_type", families.MULTIMODAL)
def test_the_text_of_a_model_that_also_takes_images(model_type, tmp_path):
    import transformers

    alone = save_model(tmp_path / "text", f"{model_type}_text", final_logit_softcapping=None)
    text = json.loads((alone / "config.json").read_text())
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    vision |= {
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 64,
        "position_embedding_size": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    assert_matches(save_random(tmp_path / "both", transformers.AutoModelForImageTextToText, config))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}}),
        ("mistral", {"hidden_act": "relu"}),
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
        ("deepseek_v2", {"q_lora_rank": None, "attention_bias": True, "topk_method": "group_limited_greedy"}),
        ("deepseek_v3", {"rope_interleave": False, "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 128,
                "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
            },
        ),
    ],
)
def test_variants(model_type, settings, tmp_path):
    assert_matches(save_model(tmp_path, model_type, **settings))


def test_kimi_k2_is_a_deepseek_v3_by_another_name(tmp_path):
    """Its config is in the style of transformers 4, and names code of its own."""
    yarn = {"factor": 4.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope = {"rope_theta": 50000.0, "rope_scaling": {"type": "yarn", "original_max_position_embeddings": 128, **yarn}}
    deepseek = save_model(tmp_path / "deepseek", "deepseek_v3", n_routed_experts=12, n_group=1, topk_group=1, **rope)
    config = json.loads((deepseek / "config.json").read_text())
    config.pop("rope_parameters", None)
    own_code = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}
    kimi = shutil.copytree(deepseek, tmp_path / "kimi")
    (kimi / "config.json").write_text(json.dumps(config | rope | {"model_type": "kimi_k2", "auto_map": own_code}))
    (line,), _ = complete(kimi, PROMPTS[2:3], {"max_tokens": 4, "logprobs": True})
    reference = reference_logprobs(deepseek, PROMPTS[2] + line["output_ids"])[len(PROMPTS[2]) - 1 : -1]
    assert line["logprobs"] == pytest.approx(reference.max(1), abs=1e-4)


def test_distilgpt2_on_real_prompts():
    import transformers

    texts = ["The capital of France is", "Once upon a time, in a village by the sea,", "def add(a, b):"]
    prompts = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(texts).input_ids
    lines, _ = complete(DISTILGPT2, prompts, {"max_tokens": 12})
    assert_greedy_matches(DISTILGPT2, prompts, answers(lines), max_new_tokens=12)


@pytest.mark.slow
def test_a_real_mixture_of_experts():
    import transformers

    texts = ["The capital of France is", "Tom has 3 apples and buys 12 more. How many has he now? Answer:"]
    prompts = transformers.AutoTokenizer.from_pretrained(GRANITE)(texts).input_ids
    lines, _ = complete(GRANITE, prompts, {"max_tokens": 12, "logprobs": True, "prompt_logprobs": True})
    for prompt, line in zip(prompts, lines, strict=True):
        tokens = prompt + line["output_ids"]
        reference = reference_logprobs(GRANITE, tokens)[:-1]
        assert line["output_ids"] == reference[len(prompt) - 1 :].argmax(1).tolist()
        expected = reference[range(len(reference)), tokens[1:]]
        assert line["prompt_logprobs"][1:] + line["logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model_type", ["llama", *MAIN_TYPES])
def test_random_weights_need_only_the_config(model_type, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(save_model(tmp_path / "whole", model_type) / "config.json", tmp_path / "bare")
    sampling = {"max_tokens": 5, "ignore_eos": True, "logprobs": True}
    first, second = (complete(tmp_path / "bare", PROMPTS[:2], sampling, weights="random")[0] for _ in range(2))
    assert [line["finish_reason"] for line in first] == ["length", "length"]
    assert first[0]["logprobs"] == second[0]["logprobs"]


@pytest.mark.parametrize("model_type", ["llama", "cohere"])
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
    monkeypatch.setattr(architectures, "FAMILIES", {})
    with pytest.raises(InvalidJob, match=r"GptOssAttention .* needs s_aux"):
        complete(save_model(tmp_path, "gpt_oss"), PROMPTS[:1], {})
