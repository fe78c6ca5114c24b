"""Which models run, by which code and over how long a context, as told by their config.json."""

from pathlib import Path
from typing import Any

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.description import Description
from tokenmill.executors.builtin.models.families import (
    ACTIVATIONS,
    FAMILIES,
    MULTIMODAL,
    Config,
    activation_name,
    rope_kind,
)
from tokenmill.executors.builtin.scheduling.layout import CONV_TAPS

ALIASES = {"kimi_k2": "deepseek_v3"}
"""Types that transformers does not know, and that are another family in all but name."""
DECODER_TYPES = tuple(sorted({*FAMILIES, *MULTIMODAL, *ALIASES}))
# A list and not a rule, since a model can mix tokens in ways that no config shows. A test holds each to transformers.
OTHER_TYPES = ("apertus", "arcee", "cohere", "cohere2", "gpt2", "gpt_bigcode", "gpt_neox", "olmo", "phi", "starcoder2")

_RECURRENT = "recurrent layers"
_OBSTACLE_OF_KEY = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "conv_kernel": _RECURRENT,
    "mamba_d_state": _RECURRENT,
    "hidden_size_per_layer_input": "embeddings for each layer",
    "num_kv_shared_layers": "layers that share their keys and values",
}
_OBSTACLE_OF_TYPE = {"bloom": "ALiBi", "mpt": "ALiBi", "rwkv": _RECURRENT}
# Transformers ignores these keys, though the models' own code or vLLM does not.
_ASSUMED: dict[str, dict[str, tuple[str, ...]]] = {
    "deepseek_v2": {"scoring_func": ("softmax",), "topk_method": ("greedy", "group_limited_greedy")},
    "deepseek_v3": {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    **{name: {"output_gate_type": ("silu", "swish")} for name in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")},
}
_LAYER_KINDS = {"full_attention", "sliding_attention", "linear_attention"}
_ROPE_KINDS = ("default", "linear", "yarn", "llama3", "dynamic", "longrope", "proportional")
# Gemma's checkpoints may state only what differs from these.
_UNSTATED = {
    "gemma3_text": {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "gemma4_text": {"hidden_size_per_layer_input": 256},
}


def text_config(config: Config) -> Config:
    """The language model's part, in a model that also takes images."""
    model_type: str = config.get("model_type", "")
    model_type = ALIASES.get(model_type, model_type) + "_text" * (model_type in MULTIMODAL)
    return {**_UNSTATED.get(model_type, {}), **(config.get("text_config") or config), "model_type": model_type}


def has_description(config: Config) -> bool:
    """Whether our decoder runs it. Transformers' code runs the others."""
    config = text_config(config)
    return config["model_type"] in FAMILIES and activation_name(config) in ACTIVATIONS


def read_config(folder: Path) -> Any:
    """As transformers reads it, with its defaults."""
    import transformers

    stated = read_json(folder / "config.json")
    try:
        if family := ALIASES.get(stated["model_type"]):
            return transformers.AutoConfig.for_model(**stated | {"model_type": family})
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each release has its own kinds for a config that it rejects
        version = transformers.__version__
        raise InvalidJob(f"transformers {version} cannot use {folder / 'config.json'}: {error}") from None


def describe(folder: Path) -> Description:
    whole = read_config(folder)
    config = whole.get_text_config().to_dict()
    config["tie_word_embeddings"] = getattr(whole, "tie_word_embeddings", config.get("tie_word_embeddings"))
    return FAMILIES[config["model_type"]](config | _stated_rope(text_config(read_json(folder / "config.json"))))


def _stated_rope(config: Config) -> Config:
    """What transformers loses of a config that its release 5 saved.

    It drops the theta if a user adds `rope_scaling`, as model cards say to, and a YaRN that OLMo 3 states only once.
    """
    saved, added = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if "rope_theta" not in saved:
        return {}
    return {
        "rope_theta": saved["rope_theta"],
        "rope_parameters": saved | added | {"rope_type": rope_kind(added or saved)},
    }


def check_architecture(config: Config) -> None:
    model_type, classes = config.get("model_type"), config.get("architectures") or []
    if not model_type:
        raise InvalidJob("engine.model: its config.json states no model_type")
    if obstacle := _obstacle(model_type, text_config(config)):
        fault = f"has {obstacle}, which the builtin backend cannot run"
    elif model_type not in DECODER_TYPES + OTHER_TYPES:
        fault = f"is not a type that the builtin backend runs: {', '.join(sorted(DECODER_TYPES + OTHER_TYPES))}"
    elif classes and not classes[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        raise InvalidJob(f"engine.model is a {classes[0]}, which has no head for tokens: name a causal language model")
    else:
        return
    raise InvalidJob(f"engine.model: {model_type} {fault}. Name another model")


def settle_context(config: Config, stated: int, wanted: int | None) -> int:
    """The context to run with, given the one that the config states and the one that the job wants."""
    longest, reason = stated, "its config.json allows no more"
    for rope in _ropes(config):
        original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        if rope_kind(rope) in ("linear", "yarn"):
            longest = max(longest, int((original or stated) * (rope.get("factor") or 1)))
        elif rope_kind(rope) in ("dynamic", "longrope"):
            longest = (rope_kind(rope) == "longrope" and original) or stated
            reason = f"beyond them its {rope_kind(rope)} RoPE changes with the length, so cached keys would be wrong"
    if wanted is not None and wanted > longest:
        raise InvalidJob(f"engine.max_sequence_tokens: lower it to the model's {longest} tokens or fewer; {reason}")
    return wanted or min(stated, longest)


def _obstacle(model_type: str, config: Config) -> str | None:
    looks_ahead = (
        config.get("use_bidirectional_attention") not in (None, False, "vision") or config.get("is_causal") is False
    )
    dims = {config.get(f"linear_{part}_head_dim", 128) for part in ("key", "value")}
    is_odd = dims not in ({16}, {32}, {64}, {128}) or config.get("linear_conv_kernel_dim", 0) > CONV_TAPS
    assumed = _ASSUMED.get(config["model_type"], {})
    found = [
        _OBSTACLE_OF_TYPE.get(model_type),
        *(obstacle for key, obstacle in _OBSTACLE_OF_KEY.items() if config.get(key)),
        *(f"{kind} layers" for kind in sorted(set(config.get("layer_types") or ()) - _LAYER_KINDS)),
        *(f"RoPE of the kind {rope_kind(rope)}" for rope in _ropes(config) if rope_kind(rope) not in _ROPE_KINDS),
        *(f"{key}: {config[key]}" for key, usual in assumed.items() if config.get(key) not in (None, *usual)),
        "attention that looks ahead" if looks_ahead else None,
        "linear attention of unusual sizes" if is_odd else None,
    ]
    return next(filter(None, found), None)


def _ropes(config: Config) -> list[Config]:
    """One for all layers, or one for each kind of layer."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [part for part in stated.values() if isinstance(part, dict)] or [stated]
