"""What can be told, and refused, from a checkpoint's config alone."""

import dataclasses
import importlib.util

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.architectures import (
    LLAMA_FAMILY,
    Config,
    check_architecture,
    is_llama,
    settle_context,
    text_config,
)
from tokenmill.executors.builtin.models.precision import precision_of, quantization_scheme
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Blueprint, Limits, Setup
from tokenmill.executors.unsupported import refuse

MAX_BATCH_SIZE = 4096


def inspect(setup: Setup) -> Blueprint:
    _require("torch", "the builtin backend")
    config, size = setup.model.config, setup.engine.tensor_parallel
    check_architecture(config)
    precision_of(setup)
    if "AutoModelForCausalLM" in config.get("auto_map", {}):
        refuse(setup, {"engine.trust_remote_code": "it never runs a checkpoint's model code. Remove the setting"})
    if not is_llama(config):
        _refuse_what_needs_the_fused_decoder(setup)
    elif size > 1:
        _check_heads(config, size)
    limits = _limits(setup)
    _check_sampling(setup, limits)
    return Blueprint(limits, size, "leader" if size > 1 else "single")


def _require(package: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InvalidJob(f'{user} needs {package}: pip install "tokenmill[builtin]"')


def _refuse_what_needs_the_fused_decoder(setup: Setup) -> None:
    reason = f"that is for {', '.join(LLAMA_FAMILY)}, and this {setup.model.config['model_type']} runs on other code"
    if quantization_scheme(setup):
        raise InvalidJob(f"engine.model is in FP8; {reason}. Name the unquantised model, or try engine.backend: trtllm")
    settings = ("tensor_parallel", "quantization", "kv_dtype", *["cuda_graphs"] * bool(setup.engine.cuda_graphs))
    refuse(setup, {f"engine.{setting}": f"{reason}. Remove the setting" for setting in settings})


def _check_heads(config: Config, size: int) -> None:
    """Each rank takes whole heads, and either whole KV heads or a copy of one."""
    heads = config.get("num_attention_heads", 32)
    kv_heads = config.get("num_key_value_heads") or heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if size not in sizes:
        raise InvalidJob(
            f"engine.tensor_parallel: {size} ranks cannot share {heads} heads and {kv_heads} KV heads evenly. "
            f"Choose one of {', '.join(map(str, sizes))}"
        )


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
