"""One request to an engine."""

import json
from dataclasses import dataclass
from typing import Literal

from tokenmill.executors.batches import Request


@dataclass(frozen=True)
class Call:
    """A single sample of a row, or all its beams.

    Where an engine's own `min_tokens` is not ours, the first `min_tokens` of an answer are a call in which the ending
    ids are banned, and a second call takes it from there.
    """

    id: int
    request: Request
    seed: int
    ending_ids: tuple[int, ...]
    """The single tokens that end the answer."""
    opening: tuple[int, ...] = ()
    """What the first of two calls generated."""
    banned_ids: tuple[int, ...] = ()
    """The ending ids, in the first of two calls."""

    @property
    def prompt(self) -> list[int]:
        return [*self.request.input_ids.tolist(), *self.opening]

    @property
    def max_tokens(self) -> int:
        remaining = self.request.max_tokens - len(self.opening)
        return min(remaining, self.request.sampling.min_tokens) if self.banned_ids else remaining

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
