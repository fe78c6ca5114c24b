"""Decides, step by step, whether sequences get drafts."""

import time
from typing import Protocol

import numpy as np

from tokenmill.executors.builtin.scheduling.drafts import Drafting, Drafts
from tokenmill.executors.builtin.scheduling.pages import Indices
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Readout, Step
from tokenmill.executors.builtin.speculation.payoff import LEAST_CHANCES, Payoff

_REVIEW_SEQUENCES = 64
_FEWEST_REVIEW_STEPS, _MOST_REVIEW_STEPS = 8, 32  # between reviews, which grow rarer while drafts do not pay


class Drafter(Protocol):
    def propose(self, slots: Indices, least_chance: float) -> Drafts:
        """What may follow the tokens that are recorded for these slots."""


class Speculator:
    """With no `payoff` it always drafts. With one, it asks every few steps what some sequences' drafts would gain."""

    def __init__(
        self, slots: Slots, drafter: Drafter, payoff: Payoff | None, free_tokens: int, takes_all: bool = False
    ) -> None:
        self._slots, self._drafter, self._payoff, self._free_tokens = slots, drafter, payoff, free_tokens
        self._least_chance: float | None = None  # of the drafts that are verified; None while there are none
        if payoff is None:
            self._least_chance = 0.0 if takes_all else float(LEAST_CHANCES[0])
        self._review_steps = self._steps_to_review = _FEWEST_REVIEW_STEPS
        self._last_step_at, self._tokens_per_sequence = time.monotonic(), 1.0

    @property
    def wants_drafts(self) -> bool:
        """Whether the drafter will be asked once the next step is recorded."""
        return self._least_chance is not None or self._steps_to_review <= 1

    def drafting(self) -> Drafting | None:
        """For the next step."""
        if (least_chance := self._least_chance) is None:
            return None
        return Drafting(lambda slots: self._drafter.propose(slots, least_chance), self._by_halves())

    def record_step(self, step: Step, readout: Readout, was_drafting: bool, num_waiting: int) -> None:
        """Call it once the step's tokens are recorded."""
        self._tokens_per_sequence = len(step.input_ids) / max(len(step.decode_tiles), 1)
        if self._payoff is None:
            return
        state, now = self._slots, time.monotonic()
        self._payoff.record_step(step, was_drafting, now - self._last_step_at)
        self._steps_to_review, self._last_step_at = self._steps_to_review - 1, now
        if self._steps_to_review > 0:
            return
        is_live = (state.ticket[readout.slots] == readout.tickets) & ~state.options["is_beam"][readout.slots]
        if len(sample := np.unique(readout.slots[is_live])[:_REVIEW_SEQUENCES]):  # much the same ones each time
            self._payoff.record_chances(self._drafter.propose(sample, float(LEAST_CHANCES[0])).chances)
            # No row waits in a job that is fed as fast as it runs either, but there some have only just started.
            is_ending = not num_waiting and int(state.num_generated[state.ticket > 0].min()) >= _FEWEST_REVIEW_STEPS
            self._least_chance = self._payoff.least_chance(
                len(state.sequences), self._by_halves(), was_drafting, is_ending
            )
            self._steps_to_review = _FEWEST_REVIEW_STEPS if self._least_chance else self._review_steps
            self._review_steps = min(2 * self._steps_to_review, _MOST_REVIEW_STEPS)

    def _by_halves(self) -> bool:
        """Each half must have so many tokens that reading the weights twice costs less than waiting for the host."""
        return 0 < 2 * self._free_tokens <= len(self._slots.sequences) * max(1, self._tokens_per_sequence / 2)
