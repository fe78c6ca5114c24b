"""FP8 checkpoints as their tools write them, through the torch counterparts of the FP8 kernels."""

import json
import shutil

import numpy as np
import pytest

from support.builtin import complete, make_setup, random_prompts, reference_logprobs
from tokenmill.errors import InvalidJob
from tokenmill.executors import builtin
from tokenmill.executors.builtin.models.precision import Precision, precision_of

FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
PROMPTS = random_prompts(4, prefix=30)
PRODUCTS, PRODUCTS_AND_KV = Precision(fp8_checkpoint=True), Precision(fp8_checkpoint=True, fp8_kv=True)


def compressed(strategy="channel", weights=FLOAT8, activations=FLOAT8, **others):
    group = {"targets": ["Linear"], "weights": {**weights, "strategy": strategy}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"], **others}


def modelopt(algorithm, kv=None):
    """As in hf_quant_config.json."""
    return {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": kv, "exclude_modules": ["lm_head"]}}


def state_scheme(folder, scheme):
    if "quantization" in scheme:
        (folder / "hf_quant_config.json").write_text(json.dumps(scheme))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))


def save_quantized(model, folder, scheme, scale_shape, ignored=("lm_head",), edit=None):
    """The FP8 checkpoint, and a float32 one with the same rounded weights. `scale_shape` has -1 for the channels."""
    import torch
    from safetensors.torch import load_file, save_file

    widened = {name: tensor for path in model.glob("*.safetensors") for name, tensor in load_file(path).items()}
    stored = dict(widened)
    for name, weight in stored.copy().items():
        if name.endswith(("_proj.weight", "lm_head.weight")) and not any(part in name for part in ignored):
            peaks = weight.abs().amax(1, keepdim=True) if -1 in scale_shape else weight.abs().max()
            scales = (peaks / 448).bfloat16()
            stored[name] = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_scale"] = scales.reshape(scale_shape)
            stored[name.replace(".weight", ".input_scale")] = torch.ones(1)
            widened[name] = stored[name].float() * scales.float()
    if edit:
        edit(stored)
    for name, tensors in {"fp8": stored, "widened": widened}.items():
        shutil.copytree(model, folder / name, ignore=shutil.ignore_patterns("model*"))
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    state_scheme(folder / "fp8", scheme)
    return folder / "fp8", folder / "widened"


def error(model, reference, **engine):
    """The root mean square of the differences in the prompts' log-probabilities."""
    lines, _ = complete(model, PROMPTS, {"max_tokens": 0, "prompt_logprobs": True}, **engine)
    differences = [
        line["prompt_logprobs"][1:] - reference_logprobs(reference, prompt)[range(len(prompt) - 1), prompt[1:]]
        for line, prompt in zip(lines, PROMPTS, strict=True)
    ]
    return np.sqrt(np.mean(np.concatenate(differences) ** 2))


@pytest.mark.parametrize(
    ("scheme", "scale_shape", "ignored", "precision"),
    [
        (compressed("channel"), (-1, 1), ["lm_head"], PRODUCTS),
        (compressed("tensor", kv_cache_scheme=FLOAT8), (1,), ["lm_head"], PRODUCTS_AND_KV),
        (compressed("channel"), (-1, 1), ["0.mlp.down_proj", "1.self_attn.k_proj"], PRODUCTS),
        (modelopt("FP8", kv="FP8"), (), ["lm_head"], PRODUCTS_AND_KV),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (-1,), ["lm_head"], PRODUCTS),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": "FP8"}, (), ["lm_head"], PRODUCTS_AND_KV),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (), ["lm_head"], PRODUCTS),
    ],
    ids=["channel", "tensor-kv", "ignored", "modelopt-kv", "modelopt-channel", "modelopt-in-config", "plain-fp8"],
)
def test_only_activations_are_rounded_further(tiny_model, tmp_path, scheme, scale_shape, ignored, precision):
    model, widened = save_quantized(tiny_model, tmp_path, scheme, scale_shape, ignored)
    assert precision_of(make_setup(model)) == precision
    at_load = error(tiny_model, tiny_model, quantization="fp8", kv_dtype="fp8" if precision.fp8_kv else "auto")
    assert 0.01 < error(model, widened) < at_load < 0.5


@pytest.mark.parametrize(("strategy", "scale_shape"), [("channel", (-1, 1)), ("tensor", (1,))])
def test_a_checkpoint_that_rounds_only_its_weights_is_exact(tiny_model, tmp_path, strategy, scale_shape):
    scheme = compressed(strategy, activations=None)
    assert error(*save_quantized(tiny_model, tmp_path, scheme, scale_shape, ignored=())) < 1e-4


def test_fp8_is_off_unless_asked_for(tiny_model):
    assert error(tiny_model, tiny_model) < 1e-4 < error(tiny_model, tiny_model, kv_dtype="fp8") < 0.3


def test_each_rank_takes_its_rows_scales(tiny_model, tmp_path):
    import torch

    from tokenmill.executors.builtin.models.weights import ALL, CheckpointWeights

    folders = save_quantized(tiny_model, tmp_path, compressed(), (-1, 1))
    for part in [(slice(32, 48),), (ALL, slice(16, 32))]:
        readers = (CheckpointWeights(folder, torch.device("cpu")) for folder in folders)
        fp8, widened = (reader.read("model.layers.0.self_attn.q_proj.weight", (64, 64), part) for reader in readers)
        assert torch.equal(fp8.to_float(), widened.values)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "each block"),
        (compressed("block"), "each block"),
        (compressed("group", {"num_bits": 4, "type": "int"}, None), "int4 weights"),
        (compressed(activations={"num_bits": 8, "type": "int"}), "int8 input activations"),
        (compressed(transform_config={"config_groups": {"R4": {}}}), "transforms"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (modelopt("NVFP4"), "ModelOpt's NVFP4"),
    ],
)
def test_other_formats_are_refused_by_name(tiny_model, tmp_path, scheme, name):
    state_scheme(shutil.copytree(tiny_model, tmp_path / "model"), scheme)
    with pytest.raises(InvalidJob, match=f"quantised with .*{name}.*engine.quantization: fp8"):
        builtin.inspect(make_setup(tmp_path / "model"))


WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda stored: stored.pop(f"{WEIGHT}_scale"), f"no weight {WEIGHT}_scale"),
        (lambda stored: stored.update({f"{WEIGHT}_scale": stored[f"{WEIGHT}_scale"][:4].clone()}), "neither one value"),
        (lambda stored: stored.update({WEIGHT: stored[WEIGHT].float().char()}), f"{WEIGHT} is in I8"),
    ],
)
def test_tensors_that_belie_the_config_are_named(tiny_model, tmp_path, edit, cause):
    model, _ = save_quantized(tiny_model, tmp_path, compressed(), (-1, 1), edit=edit)
    with pytest.raises(InvalidJob, match=cause):
        complete(model, PROMPTS, {})
