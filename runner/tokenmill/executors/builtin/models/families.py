"""Each family of models as a description, told by how it differs from Llama.

A config here is transformers' reading of config.json, so its defaults are filled in.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenmill.executors.builtin.description import (
    Activation,
    AttentionSpec,
    DeltaNetSpec,
    Description,
    ExpertsSpec,
    LatentAttentionSpec,
    MixerSpec,
    MlpSpec,
    NormNames,
    Rope,
    Routing,
)

Config = dict[str, Any]

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation("gelu_tanh")),
    "gelu": Activation("gelu"),
}
_SANDWICH = NormNames(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
_ONLY_AFTER = _SANDWICH._replace(before_mixer=None, before_feed_forward=None)
_RENAMES = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"(?<=\d)\.experts\.": ".mlp.experts.",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
    r"\.mlp\.shared_expert\.": ".mlp.shared_experts.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    r"(?<=\d)\.w1\.": ".gate_proj.",
    r"(?<=\d)\.w3\.": ".up_proj.",
    r"(?<=\d)\.w2\.": ".down_proj.",
}


def common_name(name: str) -> str:
    """The name that the layers know a checkpoint's tensor by."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def activation_name(config: Config) -> str:
    return str(config.get("hidden_activation") or config.get("hidden_act", "silu"))


def _decoder(
    config: Config,
    mixer: Callable[[int], MixerSpec] | None = None,
    feed_forward: Callable[[int], MlpSpec | ExpertsSpec] | None = None,
    **changes: Any,
) -> Description:
    layers = [
        (mixer(index) if mixer else _attention(config, index), feed_forward(index) if feed_forward else _mlp(config))
        for index in range(config["num_hidden_layers"])
    ]
    sizes = config["vocab_size"], config["hidden_size"]
    return Description(*sizes, layers, config["rms_norm_eps"], bool(config.get("tie_word_embeddings")), **changes)


def _kind(config: Config, index: int) -> str:
    usual = "sliding_attention" if config.get("sliding_window") else "full_attention"
    return str(config["layer_types"][index]) if config.get("layer_types") else usual


def _rope(config: Config, kind: str, head_dim: int, by_neighbours: bool = False) -> Rope:
    stated = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if kind in stated:
        stated = stated[kind]
    elif kind == "sliding_attention" and config["model_type"] in ("gemma3_text", "olmo3"):  # which is never scaled
        stated = {"rope_theta": config.get("rope_local_base_freq") or config["rope_theta"]}
    beside = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    parameters = {key: config[key] for key in beside if config.get(key)} | {
        k: v for k, v in stated.items() if v is not None
    }
    parameters["rope_type"] = rope_kind(stated)
    if parameters["rope_type"] != "proportional":  # which spreads its angles over the whole head
        head_dim = int(head_dim * parameters.pop("partial_rotary_factor", 1))
    return Rope(head_dim, by_neighbours, parameters)


def rope_kind(parameters: Config) -> str:
    """Phi-3's first configs call longrope su, or even yarn."""
    return (
        "longrope"
        if "long_factor" in parameters
        else parameters.get("rope_type") or parameters.get("type") or "default"
    )


def _attention(config: Config, index: int, by_neighbours: bool = False, **changes: Any) -> AttentionSpec:
    heads, kind, bias = config["num_attention_heads"], _kind(config, index), bool(config.get("attention_bias"))
    dim = config.get("head_dim") or config["hidden_size"] // heads
    window = config["sliding_window"] or 0 if kind == "sliding_attention" else 0
    rope, kv_heads = _rope(config, kind, dim, by_neighbours), config.get("num_key_value_heads") or heads
    return replace(
        AttentionSpec(heads, kv_heads, dim, dim**-0.5, rope, window, qkv_bias=bias, out_bias=bias), **changes
    )


def _mlp(config: Config, width: int | None = None) -> MlpSpec:
    return MlpSpec(
        width or config["intermediate_size"], ACTIVATIONS[activation_name(config)], bool(config.get("mlp_bias"))
    )


def _experts(config: Config, routing: Routing | None = None, **changes: Any) -> ExpertsSpec:
    count = config.get("n_routed_experts") or config.get("num_local_experts") or config["num_experts"]
    routing = routing or Routing(config["num_experts_per_tok"], config.get("norm_topk_prob", True))
    expert = replace(_mlp(config, config.get("moe_intermediate_size")), bias=False)
    return replace(ExpertsSpec(count, expert, routing), **changes)


def _llama(config: Config, **attention: Any) -> Description:
    # A window that the config states is used only by the families that have one.
    return _decoder(config, lambda index: _attention(config, index, window=0, **attention))


def _mistral(config: Config) -> Description:
    return _decoder(config | {"attention_bias": False, "mlp_bias": False})


def _mixtral(config: Config) -> Description:
    return _decoder(config | {"attention_bias": False}, feed_forward=lambda _: _experts(config))


def _smollm3(config: Config) -> Description:
    def mixer(index: int) -> MixerSpec:
        attention = _attention(config, index)
        return attention if config["no_rope_layers"][index] else replace(attention, rope=None)  # 1 means that it has

    return _decoder(config, mixer)


def _qwen2(config: Config) -> Description:
    return _decoder(config, lambda index: _attention(config, index, qkv_bias=True, out_bias=False))


def _qwen3(config: Config) -> Description:
    return _decoder(config, lambda index: _attention(config, index, qk_norm="each head"), _qwen_feed_forward(config))


def _qwen_feed_forward(config: Config) -> Callable[[int], MlpSpec | ExpertsSpec]:
    def feed_forward(index: int) -> MlpSpec | ExpertsSpec:
        is_dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get("decoder_sparse_step", 1)
        if is_dense or not (config.get("num_experts") or config.get("num_local_experts")):
            return _mlp(config)
        shared_width = config.get("shared_expert_intermediate_size")
        return (
            _experts(config, shared=_mlp(config, shared_width), sharing="gated") if shared_width else _experts(config)
        )

    return feed_forward


def _qwen3_5(config: Config) -> Description:
    def mixer(index: int) -> MixerSpec:
        if _kind(config, index) == "full_attention":
            return _attention(config, index, qk_norm="each head", gated=True)
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "conv_kernel_dim")
        return DeltaNetSpec(*(config[f"linear_{size}"] for size in sizes))

    return _decoder(config, mixer, _qwen_feed_forward(config), norm_offset=1.0)


def _gemma(config: Config) -> Description:
    return replace(_llama(config), norm_offset=1.0, embedding_factor=config["hidden_size"] ** 0.5)


def _gemma2(config: Config, **attention: Any) -> Description:
    scale, softcap = config["query_pre_attn_scalar"] ** -0.5, config["attn_logit_softcapping"] or 0.0
    return _decoder(
        config,
        lambda index: _attention(config, index, **{"scale": scale, "softcap": softcap} | attention),
        norms=_SANDWICH,
        norm_offset=1.0,
        embedding_factor=config["hidden_size"] ** 0.5,
        logit_softcap=config["final_logit_softcapping"] or 0.0,
    )


def _gemma4(config: Config) -> Description:
    def mixer(index: int) -> MixerSpec:
        is_full = _kind(config, index) == "full_attention"
        shares, own = is_full and config["attention_k_eq_v"], {}
        if "per_layer_config" in config:
            own = {int(key): value for key, value in config["per_layer_config"].items()}.get(index, {})
        elif is_full:
            kv_heads = (shares and config["num_global_key_value_heads"]) or config["num_key_value_heads"]
            own = {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads}
        return _attention(config | own, index, scale=1.0, qk_norm="each head", value_norm=True, values_from_keys=shares)

    def experts(index: int) -> ExpertsSpec:
        return _experts(config, Routing(config["top_k_experts"]), shared=_mlp(config), sharing="normed apart")

    return _decoder(
        config,
        mixer,
        experts if config["enable_moe_block"] else None,
        norms=_SANDWICH,
        embedding_factor=config["hidden_size"] ** 0.5,
        has_layer_scalars=True,
        logit_softcap=config["final_logit_softcapping"] or 0.0,
    )


def _gpt_oss(config: Config) -> Description:
    activation = Activation("clamped", config.get("swiglu_alpha", 1.702), float(config.get("swiglu_limit", 7)))
    experts = _experts(config, expert=MlpSpec(config["intermediate_size"], activation, bias=True))
    return _decoder(config, lambda index: _attention(config, index, sinks=True), lambda _: experts)


def _granite(config: Config) -> Description:
    return _decoder(
        config,
        lambda index: _attention(config, index, window=0, scale=config["attention_multiplier"]),
        (lambda _: _experts(config)) if config["model_type"] == "granitemoe" else None,
        embedding_factor=config["embedding_multiplier"],
        update_factor=config["residual_multiplier"],
        logit_factor=1 / config["logits_scaling"],
    )


def _olmo2(config: Config) -> Description:
    return _decoder(config, lambda index: _attention(config, index, qk_norm="all heads"), norms=_ONLY_AFTER)


def _exaone4(config: Config) -> Description:
    def mixer(index: int) -> MixerSpec:
        attention = _attention(config, index, qk_norm="each head")
        return attention if attention.window or not config["sliding_window"] else replace(attention, rope=None)

    return _decoder(config, mixer, norms=_ONLY_AFTER)


def _glm(config: Config) -> Description:
    return _llama(config, by_neighbours=True, out_bias=False)


def _glm4(config: Config) -> Description:
    return replace(
        _glm(config), norms=NormNames(after_mixer="post_self_attn_layernorm", after_feed_forward="post_mlp_layernorm")
    )


def _glm4_moe(config: Config) -> Description:
    changes: Config = {"window": 0, "out_bias": False, "qk_norm": "each head" if config["use_qk_norm"] else None}
    return _decoder(config, lambda index: _attention(config, index, **changes), _deepseek_feed_forward(config))


def _deepseek_feed_forward(config: Config) -> Callable[[int], MlpSpec | ExpertsSpec]:
    def feed_forward(index: int) -> MlpSpec | ExpertsSpec:
        kinds, is_v2 = config.get("mlp_layer_types"), config["model_type"] == "deepseek_v2"
        if kinds[index] == "dense" if kinds else index < config["first_k_dense_replace"]:
            return _mlp(config)
        groups = (1, 1) if is_v2 and config["topk_method"] == "greedy" else (config["n_group"], config["topk_group"])
        normalizes, factor = config["norm_topk_prob"] and not is_v2, config["routed_scaling_factor"]
        shared_width = config["moe_intermediate_size"] * (config["n_shared_experts"] or 0)
        routing = Routing(config["num_experts_per_tok"], normalizes, not is_v2, factor, *groups)
        return _experts(config, routing, shared=_mlp(config, shared_width) if shared_width else None)

    return feed_forward


def _deepseek(config: Config) -> Description:
    rope = _rope(config, "full_attention", config["qk_rope_head_dim"], config.get("rope_interleave", True))
    scale = (config["qk_nope_head_dim"] + rope.dim) ** -0.5
    if rope.parameters["rope_type"] != "default" and rope.parameters.get("factor", 1) > 1:
        scale *= (0.1 * rope.parameters.get("mscale_all_dim", 0) * math.log(rope.parameters["factor"]) + 1) ** 2
    sizes = (
        config[size]
        for size in ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    attention = LatentAttentionSpec(*sizes, scale=scale, rope=rope, bias=config["attention_bias"])  # type: ignore[misc]
    return _decoder(config, lambda _: attention, _deepseek_feed_forward(config))


FAMILIES: dict[str, Callable[[Config], Description]] = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), _deepseek),
    "ernie4_5": lambda config: _llama(
        config | dict.fromkeys(("attention_bias", "mlp_bias"), config["use_bias"]), by_neighbours=True
    ),
    "exaone4": _exaone4,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": lambda config: _gemma2(config, qk_norm="each head", softcap=0.0),
    "gemma4_text": _gemma4,
    **dict.fromkeys(("glm", "helium"), _glm),
    "glm4": _glm4,
    "glm4_moe": _glm4_moe,
    "gpt_oss": _gpt_oss,
    **dict.fromkeys(("granite", "granitemoe"), _granite),
    "llama": _llama,
    **dict.fromkeys(("ministral", "mistral", "phi3"), _mistral),
    "mixtral": _mixtral,
    **dict.fromkeys(("olmo2", "olmo3"), _olmo2),
    "qwen2": _qwen2,
    **dict.fromkeys(("qwen3", "qwen3_moe"), _qwen3),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _qwen3_5),
    "seed_oss": lambda config: _llama(config, out_bias=config["attention_out_bias"]),
    "smollm3": _smollm3,
}
MULTIMODAL = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
"""Their text models run, and are of the same type with `_text` at its end."""
