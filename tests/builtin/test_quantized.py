"""Quantised checkpoints as their tools write them, through the torch counterparts of the kernels."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest

from support.builtin import complete, make_setup, random_prompts, reference_logprobs
from support.families import rewrite, save_model
from support.models import save_tiny_model
from support.shards import complete_sharded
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
    lines = complete_sharded(model, PROMPTS, {"max_tokens": 0, "prompt_logprobs": True}, **engine)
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


def test_a_checkpoints_fp8_cache_can_be_declined(tiny_model, tmp_path):
    model, widened = save_quantized(tiny_model, tmp_path, compressed(activations=None, kv_cache_scheme=FLOAT8), (-1, 1))
    assert error(model, widened, kv_dtype="model") < 1e-4 < error(model, widened)


def test_keys_with_large_biases_stay_out_of_fp8(tmp_path):
    """As in Qwen2, where they lie in the dims that RoPE turns least."""

    def add_biases(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][7::8] += 300

    plain = save_tiny_model(tmp_path / "plain", "qwen2", with_tokenizer=False)
    biased = rewrite(plain, tmp_path / "biased", add_biases)
    assert 1e-3 < error(biased, biased, kv_dtype="fp8") < error(plain, plain, kv_dtype="fp8")


def in_blocks(tensors, suffix=None):
    """Rounds the projections in blocks of 32 x 64, whose scales differ widely. With no suffix, widens them again."""
    import torch

    for name, weight in tensors.copy().items():
        if re.search(r"_proj(_with_mqa|_qkv|_z)?(\.weight)?$", name):
            shape = (*weight.shape[:-2], -(-weight.shape[-2] // 32), -(-weight.shape[-1] // 64))
            scales = 0.003 * 3 ** torch.rand(shape, generator=torch.Generator().manual_seed(0))
            each = scales.repeat_interleave(32, -2).repeat_interleave(64, -1)[
                ..., : weight.shape[-2], : weight.shape[-1]
            ]
            rounded = (weight / each).to(torch.float8_e4m3fn)
            tensors |= {name: rounded, name + suffix: scales} if suffix else {name: rounded.float() * each}


def stack_experts(tensors):
    import torch

    for layer in {name.partition(".experts.")[0] for name in tensors if ".experts.0." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{layer}.experts.{expert}.{kind}_proj.weight") for expert in range(8)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{layer}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.experts.down_proj": down}


@pytest.mark.parametrize(
    ("model_type", "is_stacked"),
    [("qwen3_moe", False), ("qwen3_moe", True), ("qwen3_5_moe_text", False), ("deepseek_v3", False)],
)
def test_fp8_with_a_scale_for_each_block(model_type, is_stacked, tmp_path):
    plain = save_model(tmp_path / "plain", model_type)
    source = rewrite(plain, tmp_path / "stacked", stack_experts) if is_stacked else plain
    widened = rewrite(source, tmp_path / "widened", in_blocks)
    only_weights = rewrite(source, tmp_path / "weights", lambda tensors: in_blocks(tensors, "_scale"))
    state_scheme(only_weights, compressed("block", FLOAT8 | {"block_structure": [32, 64]}, activations=None))
    assert error(only_weights, widened) < 1e-4

    model = rewrite(source, tmp_path / "fp8", lambda tensors: in_blocks(tensors, "_scale_inv"))
    state_scheme(model, {"quant_method": "fp8", "weight_block_size": [32, 64]})
    at_load = error(plain, plain, quantization="fp8")
    assert 0.01 < error(model, widened) < 1.2 * at_load
    assert error(model, widened, tensor_parallel=2) < 1.2 * at_load  # each rank has half of a block


@pytest.mark.parametrize("engine", [{}, {"tensor_parallel": 4, "expert_parallel": 2}], ids=str)
def test_mxfp4_experts_are_exact(tmp_path, engine):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def round_experts(tensors, widens):
        torch.manual_seed(0)
        for name in [name for name in sorted(tensors) if re.search(r"experts\.\w+_proj$", name)]:
            count, width, height = tensors.pop(name).shape
            blocks = torch.randint(256, (count, height, width // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
            widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {name: widened} if widens else {f"{name}_blocks": blocks, f"{name}_scales": scales}

    plain = save_model(tmp_path / "plain", "gpt_oss", intermediate_size=160)
    model, widened = (
        rewrite(plain, tmp_path / str(widens), partial(round_experts, widens=widens)) for widens in (False, True)
    )
    state_scheme(model, {"quant_method": "mxfp4"})
    assert error(model, widened, **engine) < 1e-4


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
        ({"quant_method": "fp8", "weight_block_size": [128, 16]}, "blocks of 128 x 16"),
        (compressed("group"), "each group"),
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
        (lambda stored: stored.update({f"{WEIGHT}_scale": stored[f"{WEIGHT}_scale"].byte()}), "_scale is in U8"),
        (lambda stored: stored.update({WEIGHT: stored[WEIGHT].float().char()}), f"{WEIGHT} is in I8"),
    ],
)
def test_tensors_that_belie_the_config_are_named(tiny_model, tmp_path, edit, cause):
    model, _ = save_quantized(tiny_model, tmp_path, compressed(), (-1, 1), edit=edit)
    with pytest.raises(InvalidJob, match=cause):
        complete(model, PROMPTS, {})
