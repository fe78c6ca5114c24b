"""The sampling options that TensorRT-LLM would give another meaning."""

from tokenmill.executors.protocol import Setup
from tokenmill.executors.tensorrt_llm.common.call import Sampler
from tokenmill.job.sampling import Sampling

MAX_TOP_K = 1024  # a larger one is cut to this without a word
MAX_TOP_LOGPROBS = 100
USE_BUILTIN = "engine.backend: builtin has it"

_RANDOMISING = ("temperature", "top_k", "top_p", "min_p")
_CONSTRAINTS = ("json_schema", "regex", "choices")
# These change the logits in place, before any sampler reads its log-probabilities from them.
_RESHAPING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", *_CONSTRAINTS)


def needs_stream(setup: Setup) -> bool:
    """Whether tokens must be seen as they come: by the user, or by `CallExecutor` for its stops and its clock."""
    return setup.streaming or any(map(setup.sampling.uses, ("stop", "stop_sequences", "timeout_seconds")))


def unhonoured_options(sampling: Sampling, sampler: Sampler, *, is_speculative: bool, evicts: bool) -> dict[str, str]:
    """Each option that this job must not use, and why, for `refusals.refuse`."""
    reasons = _logprob_faults(sampling, sampler) | values_out_of_range(sampling)
    if _filters(sampling, "top_p", neutral=1) and _filters(sampling, "min_p", neutral=0):
        reasons["min_p"] = "it would apply before top_p and not after: use one of the two"
    if sampling.is_constrained:
        reasons["ignore_eos"] = "a constrained answer ends with EOS"
        reasons["min_tokens"] = f"not with a constraint; {USE_BUILTIN}"
    if evicts:
        reason = "a paused answer would begin its constraint again: use the scheduler policy guaranteed_no_evict"
        reasons |= dict.fromkeys(_CONSTRAINTS, reason)
    if "beam_width" in sampling.columns:
        reasons["beam_width"] = "all rows need the same width"
    if sampling.uses("beam_width"):
        options = [*_RESHAPING, "stop", "stop_sequences", "top_logprobs", "prompt_logprobs"]
        options += ["keep_stop"] if sampling.logprobs else []
        reasons |= dict.fromkeys(options, f"not with beams; {USE_BUILTIN}")
    if is_speculative:
        options = [*_RESHAPING, "beam_width", "logprobs", "top_logprobs", "prompt_logprobs"]
        options += _RANDOMISING if _may_sample(sampling) else []
        reasons |= dict.fromkeys(options, "speculative decoding is for plain greedy jobs")
    return {f"sampling.{option}": reason for option, reason in reasons.items()}


def values_out_of_range(sampling: Sampling) -> dict[str, str]:
    """For a job, and again for each row, whose columns may set them."""
    reasons = {}
    if (sampling.top_k or 0) > MAX_TOP_K:
        reasons["top_k"] = f"it is {sampling.top_k}, and the most is {MAX_TOP_K}"
    if sampling.beam_width > 1 and sampling.length_penalty < 0:
        reasons["length_penalty"] = f"it is {sampling.length_penalty}, and the least is 0"
    return reasons


def _logprob_faults(sampling: Sampling, sampler: Sampler) -> dict[str, str]:
    reasons: dict[str, str] = {}
    would_show = f"it would show in the log-probabilities; {USE_BUILTIN}"
    is_tempered = sampling.effective_temperature not in (0, 1) or "temperature" in sampling.columns
    if sampling.logprobs or sampling.top_logprobs:
        reasons |= dict.fromkeys(_RESHAPING, would_show)
    if sampling.top_logprobs > MAX_TOP_LOGPROBS:
        reasons["top_logprobs"] = f"the most is {MAX_TOP_LOGPROBS}"
    if sampler is not Sampler.TORCH:
        reasons["prompt_logprobs"] = f"it needs the trtllm backend on TensorRT-LLM 1.3; {USE_BUILTIN}"
    if sampler is Sampler.EARLY_TORCH and _may_sample(sampling):
        reasons["top_logprobs"] = f"before TensorRT-LLM 1.3 it is only for greedy jobs; {USE_BUILTIN}"
    if sampler is Sampler.CPP:  # it reports the chosen token alone, from the distribution that it draws from
        reasons["top_logprobs"] = USE_BUILTIN
        if sampling.logprobs and _filters(sampling, "min_p", neutral=0):
            reasons["min_p"] = would_show
        if is_tempered and not sampling.tempered_logprobs:
            reasons["logprobs"] = "at this temperature they come tempered: say so with tempered_logprobs: true"
    elif is_tempered:
        reasons["tempered_logprobs"] = USE_BUILTIN
    return reasons


def _filters(sampling: Sampling, option: str, neutral: float) -> bool:
    return option in sampling.columns or getattr(sampling, option) not in (None, neutral)


def _may_sample(sampling: Sampling) -> bool:
    return sampling.effective_temperature > 0 or not sampling.columns.keys().isdisjoint(_RANDOMISING)
