"""Checkpoints as people leave them: edited by hand, saved by other releases, or with more in them than is needed."""

import json
import shutil

import pytest

from support.builtin import complete, random_prompts, reference_logprobs
from support.families import edit_config, rewrite, save_model
from tokenmill.errors import InvalidJob

(PROMPT,) = random_prompts(1, prefix=40)
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}


def assert_scores_as(model, reference):
    (line,), _ = complete(model, [PROMPT], {"max_tokens": 0, "prompt_logprobs": True})
    expected = reference_logprobs(reference, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert line["prompt_logprobs"][1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "stated"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn", **YARN}}),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn", **YARN}}),
    ],
    ids=["added by a user", "stated once"],
)
def test_yarn_in_a_config_that_transformers_5_saved(model_type, stated, tmp_path):
    released = save_model(tmp_path / "released", model_type)
    config = json.loads((released / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("rope_")}
    saved, theta = shutil.copytree(released, tmp_path / "saved"), {"rope_theta": 500000.0}
    (released / "config.json").write_text(json.dumps(config | theta | {"rope_scaling": {"rope_type": "yarn", **YARN}}))
    (saved / "config.json").write_text(json.dumps(config | stated))
    edit_config(saved, rope_parameters=stated["rope_parameters"] | theta)
    assert_scores_as(saved, released)


def test_a_head_of_its_own_is_used_though_the_config_ties_it(tmp_path):
    untied = save_model(tmp_path / "untied", "llama", tie_word_embeddings=False)
    edit_config(shutil.copytree(untied, tmp_path / "tied"), tie_word_embeddings=True)
    assert_scores_as(tmp_path / "tied", untied)


def adding(*names):
    import torch

    return lambda tensors: tensors.update({name: torch.ones(64) for name in names})


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.0.self_attn.k_norm.weight"),
        ("llama", "lm_head.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w2.bias"),
    ],
)
def test_a_parameter_that_would_go_unused_is_refused(model_type, name, tmp_path):
    model = rewrite(save_model(tmp_path / "plain", model_type), tmp_path / "more", adding(name))
    with pytest.raises(InvalidJob, match=f"has {name}, which .* no place for"):
        complete(model, [PROMPT], {})


def test_tensors_that_do_not_bear_on_the_text_are_passed_over(tiny_model, tmp_path):
    extras = adding(
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_proj.k_scale",
        "model.layers.2.eh_proj.weight",
        "mtp.layers.0.input_layernorm.weight",
        "model.visual.norm.bias",
        "v_head.summary.weight",
    )
    assert_scores_as(rewrite(tiny_model, tmp_path / "more", extras), tiny_model)


def test_a_tensor_in_two_files_is_taken_from_the_one_that_the_index_names(tiny_model, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    model = rewrite(tiny_model, tmp_path / "model", lambda tensors: None)
    tensors = load_file(model / "model.safetensors")
    save_file({"model.norm.weight": torch.zeros(64), "other": torch.zeros(1)}, model / "old.safetensors")
    with pytest.raises(InvalidJob, match=r"model\.norm\.weight in both model\.safetensors and old\.safetensors"):
        complete(model, [PROMPT], {})
    homes = dict.fromkeys(tensors, "model.safetensors") | {"other": "old.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_scores_as(model, tiny_model)
