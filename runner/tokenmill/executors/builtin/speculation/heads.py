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
from tokenmill.executors.builtin.speculation.tree import HeadTree

_CONFIDENCES = 8  # a guess's kind is its number, and which of these shares of probability its head gave it


class HeadDrafter:
    """A head draws with the noise that the model will have at that place, so they agree often even when sampling."""

    def __init__(self, slots: Slots, tree: HeadTree) -> None:
        self._slots, self._tree, self._first_kinds = slots, tree, np.arange(len(tree.heads)) * _CONFIDENCES
        self._acceptance = Acceptance(len(tree.heads) * _CONFIDENCES)
        # By slot: the latest guesses, and the place in the answer of the first.
        self._tickets, self._places = np.zeros_like(slots.ticket), np.zeros_like(slots.num_generated)
        self._tokens = np.zeros((len(slots.ticket), len(tree.heads)), np.int32)
        self._kinds = np.zeros(self._tokens.shape, np.intp)

    def plan(self, step: Step, prefills: list[Prefill], drawing: Readout) -> DraftInputs:
        state, slots, nodes = self._slots, drawing.slots, drawing.nodes
        next_ids, end = np.roll(step.input_ids, -1).clip(0), len(step.input_ids)
        for prefill in reversed(prefills):
            if not prefill.is_last:
                next_ids[end - 1] = prefill.tokens[prefill.end]
            end -= prefill.end - prefill.start
        places = (state.num_generated[slots] + nodes.depths + 1)[:, None] + np.arange(self._tree.depth)
        keys, filters = noise_keys(state.seed[slots, None], places), state.options["filters"][slots]
        depth, roots = int(nodes.depths.max(initial=0)), np.flatnonzero(nodes.nths == 0)
        return DraftInputs(depth, roots, next_ids, drawing.lines, nodes.parents, nodes.drafts, filters, keys)

    def record(self, drawing: Readout, tokens: Ints, confidences: Floats) -> None:
        """Call it once the draws are recorded."""
        state, roots = self._slots, drawing.nodes.nths == 0
        is_live = (state.ticket[drawing.slots] == drawing.tickets)[roots] & (tokens >= 0).all(1)
        slots = drawing.slots[roots][is_live]
        self._check_guesses(slots[self._tickets[slots] == state.ticket[slots]])
        self._tickets[slots], self._places[slots] = state.ticket[slots], state.num_generated[slots]
        shares = (np.nan_to_num(confidences[is_live]) * _CONFIDENCES).astype(np.intp).clip(0, _CONFIDENCES - 1)
        self._tokens[slots], self._kinds[slots] = tokens[is_live], self._first_kinds + shares

    def propose(self, slots: Indices, least_chance: float) -> Drafts:
        state = self._slots
        tokens, chances, parents = self._tree.drafts(self._tokens[slots], self._acceptance.chances[self._kinds[slots]])
        is_fresh = (self._tickets[slots] == state.ticket[slots]) & (self._places[slots] == state.num_generated[slots])
        return Drafts(tokens, np.where(is_fresh[:, None] & (chances >= least_chance), chances, 0), parents)

    def _check_guesses(self, slots: Indices) -> None:
        """Against the tokens that have come since, drafted or not, up to the first head with no right guess."""
        state, heads = self._slots, self._tree.heads
        places = self._places[slots, None] + heads
        is_known = places < state.num_generated[slots, None]
        is_right = state.tokens[slots[:, None], places * is_known] == self._tokens[slots]
        counts = is_known & ((is_right.cumsum(1) - is_right)[:, self._tree.starts[heads]] == heads)
        self._acceptance.record(self._kinds[slots][counts], is_right[counts])
