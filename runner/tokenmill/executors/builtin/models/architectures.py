"""Which models run, by which code and over how long a context, as told by their config.json."""

from typing import Any

from tokenmill.errors import InvalidJob

Config = dict[str, Any]

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
# A list and not a rule, since a model can mix tokens in ways that no config shows. A test holds each to transformers.
OTHER_TYPES = (
    "apertus", "arcee", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3", "gemma3_text", "glm",
    "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox", "granite", "helium", "ministral", "mixtral", "olmo", "olmo2",
    "olmo3", "phi", "phi3", "qwen3_moe", "seed_oss", "starcoder2",
)  # fmt: skip

_RECURRENT = "recurrent or linear-attention layers"
_OBSTACLE_OF_KEY = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "attention that looks ahead",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "kv_lora_rank": "latent attention",
    "conv_kernel": _RECURRENT,
    "mamba_d_state": _RECURRENT,
}
_OBSTACLE_OF_TYPE = {"gpt_oss": "attention sinks", "bloom": "ALiBi", "mpt": "ALiBi", "rwkv": _RECURRENT}
_ROPE_KINDS = ("default", "linear", "yarn", "llama3", "dynamic", "longrope")
# Gemma 3's larger checkpoints state only what differs from these.
_UNSTATED = {"gemma3": {"vocab_size": 262208, "max_position_embeddings": 131072}}


def is_llama(config: Config) -> bool:
    """Whether the fused decoder runs it. Transformers' code runs the others."""
    rotates_all = all(part.get("partial_rotary_factor") in (None, 1) for part in (config, *_ropes(config)))
    return config.get("model_type") in LLAMA_FAMILY and config.get("hidden_act", "silu") == "silu" and rotates_all


def text_config(config: Config) -> Config:
    """The language model's part, in a model that also takes images."""
    return {**_UNSTATED.get(config.get("model_type", ""), {}), **(config.get("text_config") or config)}


def check_architecture(config: Config) -> None:
    model_type, classes = config.get("model_type"), config.get("architectures") or []
    if not model_type:
        raise InvalidJob("engine.model: its config.json states no model_type")
    if obstacle := _obstacle(model_type, text_config(config)):
        fault = f"has {obstacle}, which the builtin backend cannot run"
    elif model_type not in LLAMA_FAMILY + OTHER_TYPES:
        fault = f"is not a type that the builtin backend runs: {', '.join(sorted(LLAMA_FAMILY + OTHER_TYPES))}"
    elif classes and not classes[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        raise InvalidJob(f"engine.model is a {classes[0]}, which has no head for tokens: name a causal language model")
    else:
        return
    raise InvalidJob(f"engine.model: {model_type} {fault}. Name another model, or try engine.backend: trtllm")


def settle_context(config: Config, stated: int, wanted: int | None) -> int:
    """The context to run with, given the one that the config states and the one that the job wants."""
    longest, reason = stated, "its config.json allows no more"
    for rope in _ropes(config):
        original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        if _kind(rope) in ("linear", "yarn"):
            longest = max(longest, int((original or stated) * (rope.get("factor") or 1)))
        elif _kind(rope) in ("dynamic", "longrope"):
            longest = (_kind(rope) == "longrope" and original) or stated
            reason = f"beyond them its {_kind(rope)} RoPE changes with the length, so cached keys would be wrong"
    if wanted is not None and wanted > longest:
        raise InvalidJob(f"engine.max_sequence_tokens: lower it to the model's {longest} tokens or fewer; {reason}")
    return wanted or min(stated, longest)


def _obstacle(model_type: str, config: Config) -> str | None:
    layers = sorted(set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"})
    found = [
        _OBSTACLE_OF_TYPE.get(model_type),
        *(obstacle for key, obstacle in _OBSTACLE_OF_KEY.items() if config.get(key)),
        *(f"{kind} layers" for kind in layers),
        *(f"RoPE of the kind {_kind(rope)}" for rope in _ropes(config) if _kind(rope) not in _ROPE_KINDS),
        "attention that looks ahead" if config.get("is_causal") is False else None,
    ]
    return next(filter(None, found), None)


def _ropes(config: Config) -> list[Config]:
    """One for all layers, or one for each kind of layer."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [part for part in stated.values() if isinstance(part, dict)] or [stated]


def _kind(rope: Config) -> str:
    """Phi-3's first configs call longrope su, or even yarn."""
    return "longrope" if "long_factor" in rope else str(rope.get("rope_type") or rope.get("type") or "default")
