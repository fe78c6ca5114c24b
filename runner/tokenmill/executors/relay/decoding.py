"""Our decoding options in TensorRT-LLM's terms, and those that it has no terms for."""

import json
from typing import Any, Literal

from tokenmill.executors.protocol import Setup
from tokenmill.executors.relay.runtime import Call
from tokenmill.job.sampling import Sampling

MAX_TOP_K = 1024  # a larger one is cut to this without a word
NO_END_ID = -1
USE_BUILTIN = "engine.backend: builtin has it"

_RANDOMISING = ("temperature", "top_k", "top_p", "min_p")
# The options that change the logits before a token is drawn, besides the temperature.
_RESHAPING = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "json_schema",
    "regex",
    "choices",
)


def decoder_arguments(call: Call, eos_ids: tuple[int, ...], *, is_cpp_decoder: bool) -> dict[str, Any]:
    """What `SamplingConfig` and `SamplingParams` both take. The beam count is left to the caller."""
    sampling = call.request.sampling
    temperature = sampling.effective_temperature
    # Unset, min_tokens is 1. With no end id to hold back, the PyTorch sampler would hold back the last token id.
    arguments: dict[str, Any] = {"min_tokens": sampling.min_tokens if ending_ids(sampling, eos_ids) else 0}
    if sampling.beam_width > 1:
        return arguments | {"length_penalty": sampling.length_penalty, "early_stopping": 0}
    if temperature == 0:
        arguments |= {"top_k": 1}  # the C++ decoder takes temperature 0 for 1
    else:  # and it is greedy at any temperature unless top_k or top_p is set
        arguments |= {"temperature": temperature, "top_k": sampling.top_k, "top_p": sampling.top_p or 1.0}
        arguments |= {"seed": call.seed, **({"min_p": sampling.min_p} if sampling.min_p else {})}
    if sampling.repetition_penalty != 1:
        arguments["repetition_penalty"] = sampling.repetition_penalty
    if sampling.presence_penalty or sampling.frequency_penalty:
        scale = 1 / temperature if is_cpp_decoder and temperature else 1  # it subtracts them from tempered logits
        arguments["presence_penalty"] = sampling.presence_penalty * scale
        arguments["frequency_penalty"] = sampling.frequency_penalty * scale
        arguments["prompt_ignore_length"] = len(call.request.input_ids)
    return arguments


def ending_ids(sampling: Sampling, eos_ids: tuple[int, ...]) -> list[int]:
    """The single tokens that end an answer."""
    return list(dict.fromkeys((*(() if sampling.ignore_eos else eos_ids), *sampling.stop_ids)))


def end_and_stop_ids(sampling: Sampling, eos_ids: tuple[int, ...]) -> tuple[int, list[int]]:
    """There is room for one end id, which is dropped from the output with its log-probability. Stop ids stay."""
    ids = ending_ids(sampling, eos_ids)
    if not ids or (sampling.keep_stop and sampling.logprobs):
        return NO_END_ID, ids
    return ids[0], ids[1:]


def guide(sampling: Sampling) -> tuple[Literal["json", "regex", "grammar"], str] | None:
    if sampling.json_schema is not None:
        return "json", sampling.json_schema
    if sampling.regex is not None:
        return "regex", sampling.regex
    if sampling.choices is not None:
        return "grammar", "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in sampling.choices)
    return None


def needs_stream(setup: Setup) -> bool:
    """Whether tokens must be seen as they come: by the user, or by the relay for its stops and its clock."""
    return setup.streaming or any(map(setup.sampling.uses, ("stop", "stop_sequences", "timeout_seconds")))


def unhonoured_options(setup: Setup, *, is_cpp_decoder: bool, is_speculative: bool) -> dict[str, str]:
    """The options that would mean something else in this job, and why, for `refusals.refuse`."""
    sampling = setup.sampling
    reasons: dict[str, str] = {}
    options: tuple[str, ...]
    if (sampling.top_k or 0) > MAX_TOP_K:
        reasons["top_k"] = f"the most is {MAX_TOP_K}"
    if sampling.uses("top_p"):
        reasons["min_p"] = "it would apply before top_p and not after: use one of the two"
    if sampling.is_constrained:
        reasons["ignore_eos"] = "a constrained answer ends with EOS"
    if "beam_width" in sampling.columns:
        reasons["beam_width"] = "all rows need the same width"
    if sampling.uses("min_tokens"):
        reasons |= _min_tokens_faults(setup)
    if is_cpp_decoder:
        reasons |= dict.fromkeys(("top_logprobs", "prompt_logprobs"), USE_BUILTIN)
    reasons |= _logprob_faults(sampling, is_cpp_decoder)
    if sampling.uses("beam_width"):
        options = (*_RESHAPING, "stop", "stop_sequences", "top_logprobs", "prompt_logprobs")
        options += ("keep_stop",) if sampling.logprobs else ()
        reasons |= dict.fromkeys(options, f"not with beams; {USE_BUILTIN}")
    if is_speculative:
        options = (*_RESHAPING, "beam_width", "logprobs", "top_logprobs", "prompt_logprobs")
        options += _RANDOMISING if _may_sample(sampling) else ()
        reasons |= dict.fromkeys(options, "speculative decoding is for plain greedy jobs")
    return {f"sampling.{option}": reason for option, reason in reasons.items()}


def _min_tokens_faults(setup: Setup) -> dict[str, str]:
    sampling = setup.sampling
    heeding_eos = sampling.model_copy(update={"ignore_eos": False}) if "ignore_eos" in sampling.columns else sampling
    if len(ending_ids(heeding_eos, setup.model.eos_ids)) > 1 or "stop_ids" in sampling.columns:
        return {"min_tokens": "it holds back only one id: name one in engine.eos_ids, and no stop_ids"}
    if sampling.is_constrained or (sampling.uses("keep_stop") and sampling.logprobs):
        return {"min_tokens": f"not with a constraint, or with keep_stop and logprobs; {USE_BUILTIN}"}
    return {}


def _logprob_faults(sampling: Sampling, is_cpp_decoder: bool) -> dict[str, str]:
    """The C++ decoder reports the distribution that it draws from, and the PyTorch sampler the model's own."""
    is_tempered = sampling.effective_temperature not in (0, 1) or "temperature" in sampling.columns
    if not is_cpp_decoder:
        return {"tempered_logprobs": USE_BUILTIN} if is_tempered else {}
    if not sampling.logprobs:
        return {}
    reasons = dict.fromkeys((*_RESHAPING, "min_p"), f"it would show in the log-probabilities; {USE_BUILTIN}")
    if is_tempered and not sampling.tempered_logprobs:
        reasons["logprobs"] = "at this temperature they come tempered: say so with tempered_logprobs: true"
    return reasons


def _may_sample(sampling: Sampling) -> bool:
    return sampling.effective_temperature > 0 or not sampling.columns.keys().isdisjoint(_RANDOMISING)
