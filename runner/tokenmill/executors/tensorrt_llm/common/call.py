"""A call, in the terms that both of TensorRT-LLM's APIs take."""

import enum
from typing import Any

from tokenmill.executors.calls.call import Call

NO_END_ID = -1


class Sampler(enum.Enum):
    """TensorRT-LLM's ways from logits to a token."""

    CPP = enum.auto()
    """That of engines, and a choice in the LLM API before 1.3."""
    EARLY_TORCH = enum.auto()
    """The LLM API's default before 1.3. It ignores seeds, penalties and bad words, so it is only for greedy jobs."""
    TORCH = enum.auto()


def end_id(call: Call) -> int:
    """There is room for one, and it is dropped from the output with its log-probability. Stop ids stay."""
    sampling = call.request.sampling
    must_stay = sampling.logprobs and sampling.beam_width == 1  # 1.2 also fails on an answer with no token left
    return call.ending_ids[0] if call.ending_ids and not must_stay else NO_END_ID


def stop_ids(call: Call) -> list[int]:
    return [token for token in call.ending_ids if token != end_id(call)]


def sampler_arguments(call: Call, sampler: Sampler) -> dict[str, Any]:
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
    if sampling.repetition_penalty != 1:
        arguments["repetition_penalty"] = sampling.repetition_penalty
    if sampling.presence_penalty or sampling.frequency_penalty:
        # The C++ sampler subtracts them from tempered logits.
        scale = 1 / temperature if sampler is Sampler.CPP and temperature else 1
        arguments["presence_penalty"] = sampling.presence_penalty * scale
        arguments["frequency_penalty"] = sampling.frequency_penalty * scale
        arguments["prompt_ignore_length"] = len(call.request.input_ids)
    return arguments
