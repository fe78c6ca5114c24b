"""A job's settings in vLLM's terms, and the refusal of those that it would give another meaning."""

from typing import Any

from tokenmill.errors import InvalidJob
from tokenmill.executors.limits import checkpoint_dtype, is_fp8
from tokenmill.executors.protocol import Setup
from tokenmill.executors.unsupported import refuse, refuse_reserved_options, require_tokenizers_eos
from tokenmill.job.sampling import Sampling

MAX_STOP_IDS = 100  # vLLM takes 128, the EOS ids among them
_DRIVER_GIB, _MAX_MEMORY_SHARE = 1, 0.9

# Arguments that the placement, the limits or the meaning of an option rest on, and our setting for each.
RESERVED_OPTIONS = {
    "enable_expert_parallel": "engine.expert_parallel",
    "data_parallel_size": "replicas",
    "max_num_seqs": "engine.max_batch_size",
    "max_num_batched_tokens": "engine.max_batch_tokens",
    "max_model_len": "engine.max_sequence_tokens",
    "enable_prefix_caching": "engine.prefix_reuse",
    "logprobs_mode": "sampling.tempered_logprobs",
    "seed": "sampling.seed",
    **dict.fromkeys(("generation_config", "override_generation_config"), "the options under sampling"),
    **dict.fromkeys(("distributed_executor_backend", "nnodes", "prefill_context_parallel_size")),
    **dict.fromkeys(("structured_outputs_config", "disable_log_stats", "enable_chunked_prefill")),
}
_RESHAPING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "top_k", "top_p", "min_p")


def check_job(setup: Setup) -> None:
    if setup.num_nodes > 1:
        raise InvalidJob("a vllm engine must fit in one node: lower engine.tensor_parallel or pipeline_parallel")
    refuse_reserved_options(setup, RESERVED_OPTIONS)
    refuse(setup, engine_faults(setup) | {f"sampling.{name}": why for name, why in _sampling_faults(setup).items()})
    if setup.sampling.is_constrained:
        from tokenmill.executors.grammars import check_constraint

        check_constraint(setup)
        require_tokenizers_eos(setup)


def engine_faults(setup: Setup) -> dict[str, str]:
    engine, reasons = setup.engine, {}
    if engine.expert_parallel != engine.tensor_parallel:
        reasons["engine.expert_parallel"] = f"it must be 1 or tensor_parallel, which is {engine.tensor_parallel}"
    if engine.chunked_prefill is False:
        reasons["engine.chunked_prefill"] = "vLLM warns of wrong answers without it"
    if engine.scheduler_policy == "guaranteed_no_evict":
        reasons["engine.scheduler_policy"] = "vLLM always preempts when its cache fills"
    if engine.mode == "leader":
        reasons["engine.mode"] = "vLLM starts its own workers"
    if setup.model.config.get("quantization_config") and not is_fp8(setup.model):
        reasons["engine.quantization"] = "the checkpoint is quantised in another way"
    memory = "set engine.gpu_memory_gb, or engine.options.kv_cache_memory_bytes"
    return reasons | dict.fromkeys(("engine.kv_fraction", "engine.kv_tokens"), memory)


def _sampling_faults(setup: Setup) -> dict[str, str]:
    sampling = setup.sampling
    reasons = values_out_of_range(sampling) | {"beam_width": "its engine has no beam search"}
    if sampling.is_constrained:
        reasons["min_tokens"] = "not with a constraint"
        masked = "they would be those of the tokens that the constraint allows"
        reasons |= dict.fromkeys(("logprobs", "top_logprobs"), masked)
    if sampling.tempered_logprobs:
        reasons |= dict.fromkeys(_RESHAPING, "it would show in the tempered log-probabilities")
        reasons["prompt_logprobs"] = "they would not be tempered"
    if setup.engine.options.get("speculative_config"):
        reasons["min_p"] = "not with speculative decoding"
    return reasons


def values_out_of_range(sampling: Sampling) -> dict[str, str]:
    """For a job, and again for each row, whose columns may set them."""
    reasons = {}
    if sampling.temperature and not 0.01 <= sampling.temperature <= 2:  # a lower one is raised to 0.01
        reasons["temperature"] = f"it is {sampling.temperature}, and must be 0 or from 0.01 to 2"
    for option in ("presence_penalty", "frequency_penalty"):
        if abs(value := getattr(sampling, option)) > 2:
            reasons[option] = f"it is {value}, and must be from -2 to 2"
    if sampling.min_p and sampling.top_p not in (None, 1):
        reasons["min_p"] = "it would apply before top_p and not after: use one of the two"
    if len(sampling.stop_ids) > MAX_STOP_IDS:
        reasons["stop_ids"] = f"there are {len(sampling.stop_ids)}, and the most is {MAX_STOP_IDS}"
    return reasons


def llm_arguments(setup: Setup) -> dict[str, Any]:
    """For `vllm.LLM`, with `engine.options` on top. What the job leaves unset keeps vLLM's default."""
    engine, sampling, model = setup.engine, setup.sampling, setup.model
    dtype = checkpoint_dtype(setup)
    arguments: dict[str, Any] = {
        "model": str(model.folder),
        "config_format": "hf",  # the files that we read too, where Mistral's own lie beside them
        "load_format": "dummy" if engine.weights == "random" else "safetensors",  # never a pickle
        "trust_remote_code": engine.trust_remote_code,
        "skip_tokenizer_init": not sampling.is_constrained,
        "language_model_only": True,
        "dtype": dtype,
        "quantization": "fp8_per_tensor" if engine.quantization == "fp8" and not is_fp8(model) else None,
        "kv_cache_dtype": {"fp8": "fp8", "model": None if dtype == "float32" else dtype}.get(engine.kv_dtype),
        "tensor_parallel_size": engine.tensor_parallel,
        "pipeline_parallel_size": engine.pipeline_parallel,
        "enable_expert_parallel": engine.expert_parallel > 1,
        "max_num_seqs": engine.max_batch_size,
        "max_num_batched_tokens": engine.max_batch_tokens,
        "max_model_len": engine.max_sequence_tokens or -1,  # the model's, or as much as the KV cache holds
        "gpu_memory_utilization": engine.gpu_memory_gb and _memory_share(engine.gpu_memory_gb),
        "enable_prefix_caching": engine.prefix_reuse,
        "enforce_eager": engine.cuda_graphs is False,
        "max_logprobs": -1,
        "logprobs_mode": "processed_logprobs" if sampling.tempered_logprobs else "raw_logprobs",
        "disable_log_stats": False,
    }
    if sampling.is_constrained:
        arguments |= {"tokenizer": str(model.tokenizer_folder), "tokenizer_mode": "hf"}
        # A model with a reasoning parser would otherwise write freely until its reasoning ends.
        arguments["structured_outputs_config"] = {"backend": "guidance", "enable_in_reasoning": True}
    return {name: value for name, value in arguments.items() if value is not None} | engine.options


def _memory_share(gibibytes: float) -> float:
    """vLLM's share leaves out what the driver takes for the process. A cap must not raise it either."""
    from vllm.platforms import current_platform

    total: int = current_platform.get_device_total_memory()
    return min((gibibytes - _DRIVER_GIB) * 2**30 / total, _MAX_MEMORY_SHARE)


def sampler_arguments(sampling: Sampling) -> dict[str, Any]:
    """The part of `vllm.SamplingParams` that leads from logits to a token."""
    return {
        "temperature": sampling.effective_temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p or 1.0,
        "min_p": sampling.min_p or 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
