"""A LoRA that is merged at load answers as PEFT's own model does."""

import json
from pathlib import Path

import pytest

from support.builtin import complete, make_setup, random_prompts, reference_logprobs
from support.families import save_model
from support.hub import hub  # noqa: F401
from support.jobs import read_rows, tokenmill, write_job
from support.shards import complete_sharded
from tokenmill.errors import InvalidJob
from tokenmill.executors import builtin

PROMPTS = random_prompts(2, prefix=20)
SCORES = {"max_tokens": 0, "prompt_logprobs": True}


def save_adapter(model, folder, **settings):
    """The adapter's folder, and that of the model with it merged by PEFT."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, tuned.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    tuned.save_pretrained(folder / "adapter")
    tuned.merge_and_unload().save_pretrained(folder / "merged")
    return str(folder / "adapter"), folder / "merged"


@pytest.mark.parametrize(
    ("model_type", "settings", "engine"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 20}}, {}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}, {"tensor_parallel": 2}),
        ("phi3", {}, {"tensor_parallel": 2}),
        ("qwen3_5_text", {}, {}),
        ("gpt2", {"fan_in_fan_out": True}, {}),
    ],
)
def test_it_equals_the_model_that_peft_merged(model_type, settings, engine, tmp_path):
    model = save_model(tmp_path / "base", model_type)
    adapter, merged = save_adapter(model, tmp_path, **settings)
    lines = complete_sharded(model, PROMPTS, SCORES, adapter=adapter, **engine)
    for line, prompt in zip(lines, PROMPTS, strict=True):
        tuned, base = (reference_logprobs(each, prompt)[range(len(prompt) - 1), prompt[1:]] for each in (merged, model))
        assert line["prompt_logprobs"][1:] == pytest.approx(tuned, abs=2e-4) != base


def test_it_is_merged_before_the_weights_are_rounded(tiny_model, tmp_path):
    adapter, merged = save_adapter(tiny_model, tmp_path)
    (line,), _ = complete(tiny_model, PROMPTS[:1], SCORES, adapter=adapter, quantization="fp8")
    (expected,), _ = complete(merged, PROMPTS[:1], SCORES, quantization="fp8")
    assert line["prompt_logprobs"][1:] == pytest.approx(expected["prompt_logprobs"][1:], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "stated", "cause"),
    [
        ({"use_dora": True}, {}, "it sets use_dora"),
        ({}, {"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "began with pissa"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens.lora_embedding_A is not"),
    ],
)
def test_one_that_cannot_be_merged_is_refused_by_name(tiny_model, tmp_path, settings, stated, cause):
    adapter, _ = save_adapter(tiny_model, tmp_path, **settings)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    with pytest.raises(InvalidJob, match=f"engine.adapter cannot be merged.*{cause}"):
        builtin.inspect(make_setup(tiny_model, adapter=adapter))


def test_one_that_is_named_as_the_model_is_recognised(tiny_model, tmp_path):
    with pytest.raises(InvalidJob, match=r"name it as engine\.adapter"):
        complete(save_adapter(tiny_model, tmp_path)[0], PROMPTS, SCORES)


@pytest.mark.parametrize(
    ("other", "stage", "cause"),
    [
        ({"num_hidden_layers": 3}, builtin.inspect, r"changes model\.layers\.2\..*has only 2 layers"),
        ({"hidden_size": 32}, builtin.inspect, r"down_proj\.weight of \[32, 128\].*has a width of 64"),
        ({"intermediate_size": 96}, builtin.load, r"down_proj\.weight of \[64, 96\].*no such weight"),
    ],
)
def test_one_for_another_model_is_refused_and_where_the_config_shows_it_before_loading(
    tiny_model, tmp_path, other, stage, cause
):
    adapter, _ = save_adapter(save_model(tmp_path / "other", "llama", **other), tmp_path)
    with pytest.raises(InvalidJob, match=cause):
        stage(make_setup(tiny_model, adapter=adapter))


@pytest.mark.slow
def test_a_job_with_one_from_the_hub_then_from_a_folder_then_with_another(tiny_model, tmp_path, hub):
    adapter, merged = save_adapter(tiny_model, tmp_path)
    hub.push("someone/lora", {path.name: path.read_bytes() for path in Path(adapter).iterdir()})

    def job(adapter):
        return write_job(tmp_path, PROMPTS, engine={"model": tiny_model, "adapter": adapter}, sampling=SCORES)

    tokenmill("check", job("someone/lora"))
    tokenmill("run", job("someone/lora"), timeout=300)
    for line, prompt in zip(read_rows(tmp_path / "out"), PROMPTS, strict=True):
        tuned = reference_logprobs(merged, prompt)[range(len(prompt) - 1), prompt[1:]]
        assert line["prompt_logprobs"][1:] == pytest.approx(tuned, abs=2e-4)
    tokenmill("run", job("adapter"))  # the same files
    save_adapter(tiny_model, tmp_path, r=2)
    assert "adapter file adapter_" in tokenmill("run", job("adapter"), status=2)
