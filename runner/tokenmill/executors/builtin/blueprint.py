"""What can be told, and refused, from a checkpoint's config alone."""

import dataclasses
import importlib.util

from tokenmill.checkpoint.adapter import check_adapter
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.architectures import (
    check_architecture,
    has_description,
    settle_context,
    text_config,
)
from tokenmill.executors.builtin.models.drafting import check_speculation
from tokenmill.executors.builtin.models.families import Config
from tokenmill.executors.builtin.models.precision import dtype_name, precision_of, quantization_scheme
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Blueprint, Limits, Setup
from tokenmill.executors.unsupported import refuse

MAX_BATCH_SIZE = 4096


def inspect(setup: Setup) -> Blueprint:
    _require("torch", "the builtin backend")
    config, size = setup.model.config, setup.engine.tensor_parallel
    check_architecture(config)
    precision_of(setup)
    if setup.model.adapter_folder:
        refuse(setup, {"engine.weights": "an adapter is merged into the checkpoint's weights. Remove one of the two"})
        check_adapter(setup.model.adapter_folder, text_config(config))
    if "AutoModelForCausalLM" in config.get("auto_map", {}):
        refuse(setup, {"engine.trust_remote_code": "it never runs a checkpoint's model code. Remove the setting"})
    if not has_description(config):
        _refuse_what_needs_our_decoder(setup)
    elif size not in (sizes := tensor_parallel_sizes(config)):
        raise InvalidJob(
            f"engine.tensor_parallel: {size} ranks cannot share the model's {_heads(config)} evenly. "
            f"Choose one of {', '.join(map(str, sizes))}"
        )
    _check_expert_parallel(setup)
    limits = _limits(setup)
    _check_sampling(setup, limits)
    check_speculation(setup, limits.vocab_size)
    return Blueprint(limits, size, "leader" if size > 1 else "single", dtype=dtype_name(setup))


def _require(package: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InvalidJob(f'{user} needs {package}: pip install "tokenmill[builtin]"')


def tensor_parallel_sizes(config: Config) -> list[int]:
    """Each rank takes whole heads, and either whole KV heads or a copy of one."""
    heads, kv_heads, linear_heads = _head_counts(config)
    sizes = [size for size in range(1, heads + 1) if heads % size == 0 and linear_heads % size == 0]
    return [size for size in sizes if all(count % size == 0 or size % count == 0 for count in kv_heads)]


def _head_counts(config: Config) -> tuple[int, set[int], int]:
    config = text_config(config)
    heads = config.get("num_attention_heads", 32)
    stated = {part.get("num_key_value_heads") for part in (config, *(config.get("per_layer_config") or {}).values())}
    kv_heads = {int(count) for count in (*stated, config.get("num_global_key_value_heads")) if count} or {heads}
    return heads, kv_heads, config.get("linear_num_key_heads", 0)


def _heads(config: Config) -> str:
    heads, kv_heads, linear_heads = _head_counts(config)
    linear = f", {linear_heads} heads of linear attention" if linear_heads else ""
    return f"{heads} heads{linear} and {' or '.join(map(str, sorted(kv_heads)))} KV heads"


def _check_expert_parallel(setup: Setup) -> None:
    config, size = text_config(setup.model.config), setup.engine.expert_parallel
    count = config.get("n_routed_experts") or config.get("num_local_experts") or config.get("num_experts") or 1
    if setup.engine.tensor_parallel % size or count % size:
        raise InvalidJob(
            f"engine.expert_parallel: {size} must divide both tensor_parallel ({setup.engine.tensor_parallel}) "
            f"and the model's experts ({count if count > 1 else 'it has none'})"
        )


def _refuse_what_needs_our_decoder(setup: Setup) -> None:
    engine, reason = setup.engine, f"this {setup.model.config['model_type']} runs on transformers' code, which has none"
    if quantization_scheme(setup):
        raise InvalidJob(f"engine.model is quantised, and {reason}. Name the unquantised model")
    settings = (
        "tensor_parallel",
        "quantization",
        *["kv_dtype"] * (engine.kv_dtype == "fp8"),
        *["cuda_graphs"] * bool(engine.cuda_graphs),
    )
    refuse(setup, {f"engine.{setting}": f"{reason}. Remove the setting" for setting in settings})


def _limits(setup: Setup) -> Limits:
    config, engine = text_config(setup.model.config), setup.engine
    as_stated = {
        "model": setup.model.model_copy(update={"config": config}),
        "engine": engine.model_copy(update={"max_sequence_tokens": None}),
    }
    limits = checkpoint_limits(setup.model_copy(update=as_stated), MAX_BATCH_SIZE)
    context = settle_context(config, limits.max_sequence_tokens, engine.max_sequence_tokens)
    longest = context if setup.sampling.prompt_logprobs else context - 1  # scoring needs no room for an answer
    return dataclasses.replace(limits, max_prompt_tokens=longest, max_sequence_tokens=context)


def _check_sampling(setup: Setup, limits: Limits) -> None:
    sampling = setup.sampling
    if sampling.top_logprobs > limits.vocab_size:
        raise InvalidJob(f"sampling.top_logprobs: lower it, as the model has only {limits.vocab_size} tokens")
    if sampling.beam_width > min(limits.max_batch_size, setup.engine.max_batch_tokens or limits.max_batch_size):
        raise InvalidJob("sampling.beam_width: a row's beams run together; raise engine.max_batch_size and _tokens")
    if sampling.is_constrained:
        _check_constraint(setup)


def _check_constraint(setup: Setup) -> None:
    _require("llguidance", "constrained output")
    from tokenmill.executors.grammars import check_constraint

    check_constraint(setup)
