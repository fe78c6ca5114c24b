"""TensorRT-LLM's samplers: how to ask each for what we mean, and which options it would give another meaning."""

import enum
from typing import Any

from tokenmill.executors.calls.call import Call
from tokenmill.job.sampling import Sampling

NO_END_ID = -1
MAX_CPP_TOP_K = 1024  # a larger one is cut to this without a word
MAX_TOP_LOGPROBS = 100
NEEDS_TORCH_SAMPLER = "run the checkpoint on another backend, or on trtllm with TensorRT-LLM 1.3.0rc26 or later"

_RANDOMISING = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_CONSTRAINTS = ("json_schema", "regex", "choices")
# These change the logits in place, before any sampler reads its log-probabilities from them.
_RESHAPING = (*_PENALTIES, "min_tokens", *_CONSTRAINTS)


class Sampler(enum.Enum):
    CPP = enum.auto()
    """That of engines, and a choice in the LLM API until late in 1.3."""
    EARLY_TORCH = enum.auto()
    """The PyTorch sampler of a release that also has the C++ one. It may ignore seeds, penalties and banned ids."""
    TORCH = enum.auto()
    """The PyTorch sampler of a release that has no other."""


def end_id(call: Call) -> int:
    """There is room for one, and it is dropped from the output with its log-probability. Stop ids stay."""
    sampling = call.request.sampling
    must_stay = sampling.logprobs and sampling.beam_width == 1  # 1.2 also fails on an answer with no token left
    return call.ending_ids[0] if call.ending_ids and not must_stay else NO_END_ID


def stop_ids(call: Call) -> list[int]:
    return [token for token in call.ending_ids if token != end_id(call)]


def sampler_arguments(call: Call) -> dict[str, Any]:
    """What `SamplingConfig` and `SamplingParams` both take. The beam count is left to the caller."""
    sampling = call.request.sampling
    temperature = sampling.effective_temperature
    arguments: dict[str, Any] = {"min_tokens": 0}  # unset, it is 1
    if sampling.beam_width > 1:
        return arguments | {"length_penalty": sampling.length_penalty, "early_stopping": 0}
    if temperature == 0:
        arguments["top_k"] = 1  # the C++ sampler takes temperature 0 for 1
    else:  # and it is greedy at any temperature unless top_k or top_p is set
        arguments |= {"temperature": temperature, "top_k": sampling.top_k, "top_p": sampling.top_p or 1.0}
        arguments["seed"] = call.seed ^ len(call.opening)  # or a second call would draw the first one's numbers
        if sampling.min_p:
            arguments["min_p"] = sampling.min_p
    if penalties := {name: getattr(sampling, name) for name in _PENALTIES if sampling.uses(name)}:
        arguments |= penalties | {"prompt_ignore_length": len(call.request.input_ids)}  # repetition still counts it
    return arguments


def may_sample(sampling: Sampling) -> bool:
    return sampling.effective_temperature > 0 or not sampling.columns.keys().isdisjoint(_RANDOMISING)


def is_tempered(sampling: Sampling) -> bool:
    """Whether a row's tempered log-probabilities may differ from its raw ones."""
    return sampling.effective_temperature not in (0, 1) or "temperature" in sampling.columns


def unhonoured_options(sampling: Sampling, sampler: Sampler, *, is_speculative: bool, evicts: bool) -> dict[str, str]:
    """Each option that this job must not use, and why, for `unsupported.refuse`."""
    reasons = _logprob_faults(sampling, sampler) | values_out_of_range(sampling, sampler)
    if _filters(sampling, "top_p", neutral=1) and _filters(sampling, "min_p", neutral=0):
        reasons["min_p"] = "it would apply before top_p and not after: use one of the two"
    if sampling.is_constrained:
        reasons["ignore_eos"] = "a constrained answer ends with EOS"
        reasons["min_tokens"] = "not with a constraint"
    if evicts:
        reason = "a paused answer would begin its {} again: use the scheduler policy guaranteed_no_evict"
        reasons |= dict.fromkeys(_CONSTRAINTS, reason.format("constraint"))
        if may_sample(sampling):
            reasons["seed"] = reason.format("random numbers")
    if sampler is not Sampler.TORCH:  # its kernel counts a row's tokens at the row's place in the batch, which shifts
        reasons |= dict.fromkeys(_PENALTIES, f"the C++ sampler would count other rows' tokens: {NEEDS_TORCH_SAMPLER}")
    if "beam_width" in sampling.columns:
        reasons["beam_width"] = "all rows need the same width"
    if sampling.uses("beam_width"):  # upstream penalises a beam's logits, and builtin its log-probabilities
        options = [*_RESHAPING, "stop", "stop_sequences", "top_logprobs", "prompt_logprobs"]
        options += ["keep_stop"] if sampling.logprobs else []
        reasons |= dict.fromkeys(options, "not with beams: remove it, or run a Hugging Face checkpoint on builtin")
    if is_speculative:
        options = [*_PENALTIES, "min_tokens", "beam_width", "logprobs", "top_logprobs", "prompt_logprobs"]
        if sampler is Sampler.TORCH:
            reasons |= dict.fromkeys([*options, "min_p"], "not with speculative decoding")
        else:
            options += [*_CONSTRAINTS, *(_RANDOMISING if may_sample(sampling) else ())]
            reasons |= dict.fromkeys(options, "here speculative decoding is for plain greedy jobs")
    return {f"sampling.{option}": reason for option, reason in reasons.items()}


def values_out_of_range(sampling: Sampling, sampler: Sampler) -> dict[str, str]:
    """For a job, and again for each row, whose columns may set them."""
    reasons = {}
    if sampler is Sampler.CPP and (sampling.top_k or 0) > MAX_CPP_TOP_K:
        reasons["top_k"] = f"it is {sampling.top_k}, and the most is {MAX_CPP_TOP_K}"
    if sampling.beam_width > 1 and sampling.length_penalty < 0:
        reasons["length_penalty"] = f"it is {sampling.length_penalty}, and the least is 0"
    return reasons


def _logprob_faults(sampling: Sampling, sampler: Sampler) -> dict[str, str]:
    reasons: dict[str, str] = {}
    would_show = "it would show in the log-probabilities"
    if sampling.logprobs or sampling.top_logprobs:
        reasons |= dict.fromkeys(_RESHAPING, would_show)
    if sampling.top_logprobs > MAX_TOP_LOGPROBS:
        reasons["top_logprobs"] = f"the most is {MAX_TOP_LOGPROBS}"
    if sampler is not Sampler.TORCH:
        reasons["prompt_logprobs"] = NEEDS_TORCH_SAMPLER
    if sampler is Sampler.CPP:  # it reports the chosen token alone, from the distribution that it draws from
        reasons["top_logprobs"] = NEEDS_TORCH_SAMPLER
        if sampling.logprobs and _filters(sampling, "min_p", neutral=0):
            reasons["min_p"] = would_show
        if is_tempered(sampling) and not sampling.tempered_logprobs:
            reasons["logprobs"] = "at this temperature they come tempered: say so with tempered_logprobs: true"
    elif sampling.tempered_logprobs and is_tempered(sampling):  # it tempers only the answer's, and filters them too
        reasons["prompt_logprobs"] = "they cannot be tempered"
        if sampling.logprobs or sampling.top_logprobs:
            neutrals = {"top_k": None, "top_p": 1, "min_p": 0}
            reasons |= {name: would_show for name, value in neutrals.items() if _filters(sampling, name, value)}
    return reasons


def _filters(sampling: Sampling, option: str, neutral: float | None) -> bool:
    return option in sampling.columns or getattr(sampling, option) not in (None, neutral)
