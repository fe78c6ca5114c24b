"""A request in progress, and its sequences."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.batches import Request
from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.executors.builtin.scheduling.prefixes import page_digests

NO_TOKENS = np.zeros(0, np.int32)


@dataclass(eq=False)
class Sequence:
    """One sample or beam."""

    row: "Row"
    sample: int = 0
    seed: int = 0
    slot: int | None = None
    tokens: Ints = field(default_factory=lambda: NO_TOKENS)
    """What it has generated. While it has a slot, `Slots.tokens` has the newer copy."""
    scores: bytearray = field(default_factory=bytearray)
    """For each token, as float32: its log-probability, then the top ids, then theirs."""
    rank_score: float = 0.0
    """What beam search orders it by."""
    matcher: Any = None
    """Its place in the row's grammar, from its first draw on."""
    takes_drafts: bool = True
    finish_reason: str | None = None


@dataclass(eq=False)
class Row:
    request: Request
    is_cramped: bool = False
    """Its `max_tokens` was lowered to what the KV cache holds, so an answer that reaches it is not whole."""
    grammar: str | None = None
    sequences: list[Sequence] = field(default_factory=list)
    finished: list[Sequence] = field(default_factory=list)
    prompt_scores: NDArray[np.float32] | None = None
    """A line for each prompt token after `first_logits`, laid out as `Sequence.scores`."""
    num_reused_tokens: int = 0
    started_at: float | None = None
    first_token_at: float | None = None

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.finished = []
        if self.is_beam_search:
            # All beams begin alike, so only one may have its first candidates count.
            others = [Sequence(self, rank_score=-np.inf) for _ in range(self.request.sampling.beam_width - 1)]
            self.sequences = [Sequence(self), *others]
        else:
            self.sequences = [Sequence(self, sample, seed) for sample, seed in enumerate(self.request.seeds())]

    @property
    def is_beam_search(self) -> bool:
        return self.request.sampling.beam_width > 1 and self.request.max_tokens > 0

    @property
    def needs_prompt_scores(self) -> bool:
        request = self.request
        is_wanted = request.sampling.prompt_logprobs and request.score_from < len(request.input_ids)
        return is_wanted and self.first_token_at is None

    @property
    def first_logits(self) -> int:
        """The first position whose logits the prompt's scores need: they predict the token after it."""
        return max(self.request.score_from - 1, 0)

    @cached_property
    def page_digests(self) -> list[bytes]:
        return page_digests(self.request.input_ids)
