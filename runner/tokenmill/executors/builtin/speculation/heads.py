"""Drafts from Medusa's heads or an MTP head, which the device runs straight after each step's draws."""

import numpy as np

from tokenmill.executors.builtin.decoding.draws import DraftInputs, Floats
from tokenmill.executors.builtin.decoding.planner import noise_keys
from tokenmill.executors.builtin.scheduling.drafts import Drafts
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.scheduler import Prefill
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Readout, Step
from tokenmill.executors.builtin.speculation.acceptance import Acceptance

_CONFIDENCES = 8  # a guess's kind is its head, and which of these shares of probability the head gave it


class HeadDrafter:
    """A head draws with the noise that the model will have at that place, so they agree often even when sampling."""

    def __init__(self, slots: Slots, depth: int) -> None:
        self._slots, self._nths = slots, np.arange(depth)
        self._acceptance = Acceptance(depth * _CONFIDENCES)
        # By slot: the latest guesses, and the place in the answer of the first.
        self._tickets, self._places = np.zeros_like(slots.ticket), np.zeros_like(slots.num_generated)
        self._tokens = np.zeros((len(slots.ticket), depth), np.int32)
        self._kinds = np.zeros(self._tokens.shape, np.intp)

    def plan(self, step: Step, prefills: list[Prefill], drawing: Readout) -> DraftInputs:
        state, slots = self._slots, drawing.slots
        next_ids, end = np.roll(step.input_ids, -1).clip(0), len(step.input_ids)
        for prefill in reversed(prefills):
            if not prefill.is_last:
                next_ids[end - 1] = prefill.tokens[prefill.end]
            end -= prefill.end - prefill.start
        places = (state.num_generated[slots] + drawing.depths + 1)[:, None] + self._nths
        keys, filters = noise_keys(state.seed[slots, None], places), state.options["filters"][slots]
        return DraftInputs(drawing.lines, drawing.drafts, np.flatnonzero(drawing.depths == 0), filters, keys, next_ids)

    def record(self, drawing: Readout, tokens: Ints, confidences: Floats) -> None:
        """Call it once the draws are recorded."""
        state, firsts = self._slots, drawing.depths == 0
        is_live = (state.ticket[drawing.slots] == drawing.tickets)[firsts] & (tokens >= 0).all(1)
        slots = drawing.slots[firsts][is_live]
        self._check_guesses(slots[self._tickets[slots] == state.ticket[slots]])
        self._tickets[slots], self._places[slots] = state.ticket[slots], state.num_generated[slots]
        shares = (np.nan_to_num(confidences[is_live]) * _CONFIDENCES).astype(np.intp).clip(0, _CONFIDENCES - 1)
        self._tokens[slots], self._kinds[slots] = tokens[is_live], self._nths * _CONFIDENCES + shares

    def propose(self, slots: Indices, least_chance: float) -> Drafts:
        state, chances = self._slots, self._acceptance.chances[self._kinds[slots]].cumprod(1)
        is_fresh = (self._tickets[slots] == state.ticket[slots]) & (self._places[slots] == state.num_generated[slots])
        return Drafts(self._tokens[slots], np.where(is_fresh[:, None] & (chances >= least_chance), chances, 0))

    def _check_guesses(self, slots: Indices) -> None:
        """Against the tokens that have come since, drafted or not, up to the first wrong one."""
        state, places = self._slots, self._places[slots, None] + self._nths
        is_known = places < state.num_generated[slots, None]
        is_right = state.tokens[slots[:, None], places * is_known] == self._tokens[slots]
        counts = is_known & (is_right.cumsum(1) - is_right == self._nths)
        self._acceptance.record(self._kinds[slots][counts], is_right[counts])
