"""Builds this rank's shard of a Llama from its config and weights.

FP8 needs no calibration. An RMS norm's output has a known length, which bounds it and, by Cauchy-Schwarz, the keys
and values made from it; attention only averages values. FP8 is a floating format, so a scale set by such a bound costs
no precision. The MLP's inputs are scaled token by token instead: the gate's output has no useful bound, and the norm's
has one value that dwarfs the rest, which such a scale makes exact.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenmill.executors.builtin.kernels import kernels_for
from tokenmill.executors.builtin.kernels.operands import FP8, FP8_MAX, HeadNorms, Scoring
from tokenmill.executors.builtin.models.linear import Linear, make_linear
from tokenmill.executors.builtin.models.llama import Attention, Llama, Mlp
from tokenmill.executors.builtin.models.model import Shape
from tokenmill.executors.builtin.models.precision import Precision
from tokenmill.executors.builtin.models.shard import Shard
from tokenmill.executors.builtin.models.weights import ALL, Weight, Weights

Projection = tuple[Weight, Tensor | None]  # with its bias


class LlamaLoader:
    def __init__(self, config: Any, weights: Weights, shard: Shard, dtype: torch.dtype, precision: Precision) -> None:
        self._config, self._weights, self._shard = config, weights, shard
        self._dtype, self._precision = dtype, precision
        self._width = config.hidden_size
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._heads = shard.part(config.num_attention_heads)
        # Where ranks outnumber KV heads, several hold the same one.
        group = config.num_attention_heads // config.num_key_value_heads
        self._kv_heads = slice(self._heads.start // group, -(-self._heads.stop // group))

    def load(self, context: int) -> Llama:
        config, shard, dtype = self._config, self._shard, self._dtype
        rotations = _rotations(config, self._head_dim, context).to(shard.device)
        layers = [(self._attention(index, rotations), self._mlp(index)) for index in range(config.num_hidden_layers)]
        table, table_shape = "model.embed_tokens.weight", (config.vocab_size, self._width)
        embeddings = self._weights.read(table, table_shape, (ALL, shard.part(self._width))).to_float().to(dtype)
        head = self._weights.read(
            table if config.tie_word_embeddings else "lm_head.weight", table_shape, (shard.part(config.vocab_size),)
        )
        num_kv_heads = self._kv_heads.stop - self._kv_heads.start
        group_size = (self._heads.stop - self._heads.start) // num_kv_heads
        kv_dtype = FP8 if self._precision.fp8_kv else dtype
        return Llama(
            Shape(config.vocab_size, len(layers), num_kv_heads, group_size, self._head_dim, dtype, kv_dtype),
            shard,
            kernels_for(shard.device),
            embeddings.contiguous(),
            layers,
            self._vector("model.norm.weight", self._width),
            make_linear(head, None, dtype),
            config.rms_norm_eps,
        )

    def _attention(self, index: int, rotations: Tensor) -> Attention:
        config, dim, name = self._config, self._head_dim, f"model.layers.{index}.self_attn"
        norm = self._vector(f"model.layers.{index}.input_layernorm.weight", self._width)
        has_bias = getattr(config, "attention_bias", False)
        has_qkv_bias = has_bias or config.model_type == "qwen2"
        own, own_kv = (slice(heads.start * dim, heads.stop * dim) for heads in (self._heads, self._kv_heads))
        query = self._rows(f"{name}.q_proj", config.num_attention_heads * dim, own, has_qkv_bias)
        key = self._rows(f"{name}.k_proj", config.num_key_value_heads * dim, own_kv, has_qkv_bias)
        value = self._rows(f"{name}.v_proj", config.num_key_value_heads * dim, own_kv, has_qkv_bias)
        out = self._columns(f"{name}.o_proj", config.num_attention_heads * dim, own, has_bias)

        head_norms, key_bound, value_bound = None, _output_bound(key, norm), _output_bound(value, norm)
        if config.model_type == "qwen3":
            query_norm, key_norm = (
                self._vector(f"{name}.q_norm.weight", dim),
                self._vector(f"{name}.k_norm.weight", dim),
            )
            head_norms, key_bound = HeadNorms(query_norm, key_norm, config.rms_norm_eps), _norm_bound(key_norm)
        key_bound *= math.sqrt(2) * float(rotations[0, 0])  # a rotation mixes two values, and YaRN lengthens them
        rotates = config.model_type != "smollm3" or config.no_rope_layers[index]
        return Attention(
            norm,
            self._linear([query, key, value], _norm_bound(norm)),
            head_norms,
            rotations if rotates else None,
            Scoring(dim**-0.5, _window(config, index)),
            self._linear([out], value_bound if self._rounds_output(index) else None),
            (key_bound / FP8_MAX, value_bound / FP8_MAX) if self._precision.fp8_kv else (1.0, 1.0),
        )

    def _mlp(self, index: int) -> Mlp:
        name, width = f"model.layers.{index}.mlp", self._config.intermediate_size
        norm = self._vector(f"model.layers.{index}.post_attention_layernorm.weight", self._width)
        own, has_bias = self._shard.part(width), getattr(self._config, "mlp_bias", False)
        gate_up = [self._rows(f"{name}.{kind}_proj", width, own, has_bias) for kind in ("gate", "up")]
        down = self._columns(f"{name}.down_proj", width, own, has_bias)
        # Each token's scale is applied after the product, where it would scale a bias too.
        bound = 1.0 if self._rounds_output(index) and not has_bias else None
        return Mlp(norm, self._linear(gate_up, bound), self._linear([down], bound))

    def _rounds_output(self, index: int) -> bool:
        """What follows the last attention costs the most accuracy in FP8, and most of a prompt's tokens skip it."""
        return self._precision.fp8_checkpoint or index < self._config.num_hidden_layers - 1

    def _vector(self, name: str, length: int, part: slice = ALL) -> Tensor:
        return self._weights.read(name, (length,), (part,)).values.to(self._dtype)

    def _rows(self, name: str, num_outputs: int, own: slice, has_bias: bool) -> Projection:
        bias = self._vector(f"{name}.bias", num_outputs, own) if has_bias else None
        return self._weights.read(f"{name}.weight", (num_outputs, self._width), (own,)), bias

    def _columns(self, name: str, num_inputs: int, own: slice, has_bias: bool) -> Projection:
        """The ranks' products are summed, so only one adds the bias."""
        bias = self._vector(f"{name}.bias", self._width) if has_bias and self._shard.rank == 0 else None
        return self._weights.read(f"{name}.weight", (self._width, num_inputs), (ALL, own)), bias

    def _linear(self, projections: list[Projection], input_bound: float | None) -> Linear:
        """Projections of one input as one product. A checkpoint's FP8 weights are taken as they are."""
        weights = [weight for weight, _ in projections]
        biases = [bias for _, bias in projections if bias is not None]
        scales = [weight.scales for weight in weights if weight.scales is not None]
        if len(scales) == len(weights):
            fused = Weight(torch.cat([weight.values for weight in weights]), torch.cat(scales))
        else:
            fused = Weight(torch.cat([weight.to_float() for weight in weights]))
        in_fp8 = self._precision.quantizes or (self._precision.fp8_checkpoint and fused.scales is not None)
        return make_linear(fused, torch.cat(biases) if biases else None, self._dtype, input_bound if in_fp8 else None)


def _norm_bound(norm: Tensor) -> float:
    return max(math.sqrt(len(norm)) * float(norm.abs().max()), 1e-6)


def _output_bound(projection: Projection, norm: Tensor) -> float:
    weight, bias = projection
    bounds = (weight.to_float() * norm).norm(dim=1) * math.sqrt(len(norm))
    return max(float((bounds if bias is None else bounds + bias.abs()).max()), 1e-6)


def _window(config: Any, index: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = kinds[index] == "sliding_attention" if kinds else config.model_type == "mistral"
    return (config.sliding_window or 0) if slides else 0


def _rotations(config: Any, dim: int, context: int) -> Tensor:
    """[position, cosines then sines]"""
    parameters = config.rope_scaling or {}
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        theta = parameters.get("rope_theta") or config.rope_theta
        frequencies, amplitude = 1 / theta ** (torch.arange(0, dim, 2).float() / dim), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
    angles = torch.outer(torch.arange(context).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1) * amplitude
