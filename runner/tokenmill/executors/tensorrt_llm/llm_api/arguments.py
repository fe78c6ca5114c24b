"""A job's settings as arguments of `tensorrt_llm.LLM`."""

from dataclasses import replace
from typing import Any

from tokenmill.errors import InvalidJob
from tokenmill.executors.limits import checkpoint_limits, is_fp8, stored_dtype
from tokenmill.executors.protocol import Limits, Setup
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.executors.tensorrt_llm.samplers import (
    NEEDS_TORCH_SAMPLER,
    Sampler,
    may_sample,
    unhonoured_options,
)
from tokenmill.executors.unsupported import refuse, refuse_reserved_options, require_tokenizers_eos

DEFAULT_BATCH_SIZE = 2048
DEFAULT_BATCH_TOKENS = 8192
STREAM_INTERVAL = 16  # steps between replies, where the user is not watching
HYBRID_KEYS = {"hybrid_override_pattern", "linear_key_head_dim"}  # in the configs of Nemotron-H and of Qwen3-Next's kin

# Arguments that the placement, the limits or the meaning of an option rest on, and our setting for each.
RESERVED_OPTIONS = {
    "moe_expert_parallel_size": "engine.expert_parallel",
    "max_batch_size": "engine.max_batch_size",
    "max_num_tokens": "engine.max_batch_tokens",
    "max_seq_len": "engine.max_sequence_tokens",
    "enable_chunked_prefill": "engine.chunked_prefill",
    "max_beam_width": "sampling.beam_width",
    **dict.fromkeys(("backend", "context_parallel_size", "orchestrator_type", "sampler_type", "generation_config")),
}


def choose_sampler(setup: Setup) -> Sampler:
    """The C++ sampler only where a job needs it, as it takes gigabytes from the KV cache.

    A machine without TensorRT-LLM, such as a login node, checks a job against the newest release.
    """
    installation, sampling = find_installation(), setup.sampling
    if installation is None or not installation.has_cpp_sampler:
        return Sampler.TORCH
    needs_cpp = may_sample(sampling) or sampling.uses("min_tokens")
    return Sampler.CPP if needs_cpp and not _speculation(setup) else Sampler.EARLY_TORCH


def check_job(setup: Setup) -> None:
    engine = setup.engine
    refuse_reserved_options(setup, RESERVED_OPTIONS)
    reasons = _sampling_faults(setup)
    if engine.device == "cpu":
        reasons["engine.device"] = "TensorRT-LLM runs only on GPUs"
    if engine.kv_dtype == "model":
        reasons["engine.kv_dtype"] = "it takes the checkpoint's type for the cache, or fp8"
    if engine.dtype != (stored := stored_dtype(setup.model) or "type"):
        reasons["engine.dtype"] = f"it keeps the checkpoint's {stored}"
    if not is_fp8(setup.model):
        reasons["engine.quantization"] = "it cannot quantise at load: name an FP8 checkpoint"
    if engine.tensor_parallel % engine.expert_parallel:
        reasons["engine.expert_parallel"] = f"it must divide tensor_parallel, which is {engine.tensor_parallel}"
    if engine.prefix_reuse and setup.sampling.prompt_logprobs:
        reasons["engine.prefix_reuse"] = "a reused prefix would have no prompt_logprobs"
    refuse(setup, reasons)
    require_tokenizers_eos(setup)


def _sampling_faults(setup: Setup) -> dict[str, str]:
    sampler, speculation, installation = choose_sampler(setup), _speculation(setup), find_installation()
    evicts = "MAX_UTILIZATION" in str(llm_arguments(setup, sampler)["scheduler_config"])  # options may set it too
    reasons = unhonoured_options(setup.sampling, sampler, is_speculative=bool(speculation), evicts=evicts)
    if sampler is not Sampler.TORCH:  # the C++ one raises when two rows' beams in a batch report log-probabilities
        reasons["sampling.beam_width"] = f"without an engine folder, {NEEDS_TORCH_SAMPLER}"
    elif may_sample(setup.sampling) and (speculation or (installation and not installation.has_row_seeds)):
        reasons["sampling.seed"] = "here a row's random numbers depend on its batch: remove the seed"
    if speculation.get("advanced_sampling_mode", "full") != "full":
        reason = "the advanced_sampling_mode of speculative_config may skip it: remove that"
        reasons |= {"sampling.top_k": reason, "sampling.top_p": reason}
    return reasons


def _speculation(setup: Setup) -> dict[str, Any]:
    config = setup.engine.options.get("speculative_config") or {}
    if not isinstance(config, dict):
        raise InvalidJob("engine.options.speculative_config should be a mapping, such as {decoding_type: MTP, ...}")
    return config


def job_limits(setup: Setup) -> Limits:
    limits = checkpoint_limits(setup, DEFAULT_BATCH_SIZE)
    if setup.engine.chunked_prefill is not False:
        return limits
    batch_tokens = setup.engine.max_batch_tokens or DEFAULT_BATCH_TOKENS
    return replace(limits, max_prompt_tokens=min(limits.max_prompt_tokens, batch_tokens))


def llm_arguments(setup: Setup, sampler: Sampler) -> dict[str, Any]:
    """With `engine.options` on top. Sections are dicts here, so that an option changes only the keys that it names."""
    engine, sampling, limits = setup.engine, setup.sampling, job_limits(setup)
    cache = {
        "enable_block_reuse": _block_reuse(setup),
        "free_gpu_memory_fraction": engine.kv_fraction,
        "max_tokens": engine.kv_tokens,
        "dtype": engine.kv_dtype,
    }
    graphs = {"enable_padding": True, "max_batch_size": limits.max_batch_size}
    arguments: dict[str, Any] = {
        "model": str(setup.model.folder),
        "trust_remote_code": engine.trust_remote_code,
        "load_format": "dummy" if engine.weights == "random" else "auto",
        "skip_tokenizer_init": not sampling.is_constrained,
        "tensor_parallel_size": engine.tensor_parallel,
        "pipeline_parallel_size": engine.pipeline_parallel,
        "max_batch_size": limits.max_batch_size,
        "max_num_tokens": engine.max_batch_tokens or DEFAULT_BATCH_TOKENS,
        "max_seq_len": limits.max_sequence_tokens,
        "max_beam_width": sampling.beam_width,
        "enable_chunked_prefill": engine.chunked_prefill is not False,
        "kv_cache_config": {key: value for key, value in cache.items() if value is not None},
        "cuda_graph_config": None if engine.cuda_graphs is False else graphs,
        "scheduler_config": {"capacity_scheduler_policy": (engine.scheduler_policy or "guaranteed_no_evict").upper()},
        "stream_interval": 1 if setup.streaming else STREAM_INTERVAL,
        "enable_iter_perf_stats": True,
    }
    if sampler is Sampler.CPP:
        arguments["sampler_type"] = "TRTLLMSampler"
    if engine.expert_parallel > 1:
        arguments["moe_expert_parallel_size"] = engine.expert_parallel
    if setup.num_nodes > 1:
        arguments["gpus_per_node"] = engine.tensor_parallel * engine.pipeline_parallel // setup.num_nodes
    if sampling.is_constrained:
        arguments |= {"tokenizer": str(setup.model.tokenizer_folder), "guided_decoding_backend": "xgrammar"}
    if "batch_sizes" in (engine.options.get("cuda_graph_config") or {}):  # upstream takes the list or its maximum
        del graphs["max_batch_size"]
    for name, value in engine.options.items():
        is_section = isinstance(value, dict) and isinstance(arguments.get(name), dict)
        arguments[name] = arguments[name] | value if is_section else value
    return arguments


def _block_reuse(setup: Setup) -> bool | None:
    """None leaves it to the model's own default. Releases that have no such defaults fail to load a hybrid with it."""
    if setup.engine.prefix_reuse is not None:
        return setup.engine.prefix_reuse
    is_hybrid = not HYBRID_KEYS.isdisjoint(setup.model.config.get("text_config") or setup.model.config)
    return False if is_hybrid or setup.sampling.prompt_logprobs else None
