"""One request to TensorRT-LLM, in the terms that both its APIs take."""

import enum
import json
from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.executors.batches import Request

NO_END_ID = -1


class Sampler(enum.Enum):
    """TensorRT-LLM's ways from logits to a token."""

    CPP = enum.auto()
    """That of engines, and a choice in the LLM API before 1.3."""
    EARLY_TORCH = enum.auto()
    """The LLM API's default before 1.3. It ignores seeds, penalties and bad words, so it is only for greedy jobs."""
    TORCH = enum.auto()


@dataclass(frozen=True)
class Call:
    """A single sample of a row, or all its beams.

    TensorRT-LLM's own `min_tokens` holds back just one id, and in the PyTorch sampler for a step too long. So the first
    `min_tokens` of an answer are a call in which the ending ids are banned, and a second call takes it from there.
    """

    id: int
    request: Request
    seed: int
    ending_ids: tuple[int, ...]
    """The single tokens that end the answer."""
    opening: tuple[int, ...] = ()
    """What the first of two calls generated."""

    @property
    def prompt(self) -> list[int]:
        return [*self.request.input_ids.tolist(), *self.opening]

    @property
    def banned_ids(self) -> list[int]:
        return list(self.ending_ids) if len(self.opening) < self.request.sampling.min_tokens else []

    @property
    def max_tokens(self) -> int:
        remaining = self.request.max_tokens - len(self.opening)
        return min(remaining, self.request.sampling.min_tokens) if self.banned_ids else remaining

    @property
    def end_id(self) -> int:
        """There is room for one, and it is dropped from the output with its log-probability. Stop ids stay."""
        sampling = self.request.sampling
        must_stay = sampling.logprobs and sampling.beam_width == 1  # 1.2 also fails on an answer with no token left
        return self.ending_ids[0] if self.ending_ids and not must_stay else NO_END_ID

    @property
    def stop_ids(self) -> list[int]:
        return [token for token in self.ending_ids if token != self.end_id]

    @property
    def guide(self) -> tuple[Literal["json", "regex", "grammar"], str] | None:
        sampling = self.request.sampling
        if sampling.json_schema is not None:
            return "json", sampling.json_schema
        if sampling.regex is not None:
            return "regex", sampling.regex
        if sampling.choices is not None:
            literals = (json.dumps(text, ensure_ascii=False) for text in sampling.choices)
            return "grammar", "root ::= " + " | ".join(literals)
        return None

    def sampler_arguments(self, sampler: Sampler) -> dict[str, Any]:
        """What `SamplingConfig` and `SamplingParams` both take. The beam count is left to the caller."""
        sampling = self.request.sampling
        temperature = sampling.effective_temperature
        arguments: dict[str, Any] = {"min_tokens": 0}  # unset, it is 1
        if sampling.beam_width > 1:
            return arguments | {"length_penalty": sampling.length_penalty, "early_stopping": 0}
        if temperature == 0:
            arguments["top_k"] = 1  # the C++ sampler takes temperature 0 for 1
        else:  # and it is greedy at any temperature unless top_k or top_p is set
            arguments |= {"temperature": temperature, "top_k": sampling.top_k, "top_p": sampling.top_p or 1.0}
            arguments["seed"] = self.seed ^ len(self.opening)  # or a second call would draw the first one's numbers
            if sampling.min_p:
                arguments["min_p"] = sampling.min_p
        if sampling.repetition_penalty != 1:
            arguments["repetition_penalty"] = sampling.repetition_penalty
        if sampling.presence_penalty or sampling.frequency_penalty:
            # The C++ sampler subtracts them from tempered logits.
            scale = 1 / temperature if sampler is Sampler.CPP and temperature else 1
            arguments["presence_penalty"] = sampling.presence_penalty * scale
            arguments["frequency_penalty"] = sampling.frequency_penalty * scale
            arguments["prompt_ignore_length"] = len(self.request.input_ids)
        return arguments
