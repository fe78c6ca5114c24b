"""Gathers, from the sequences' options and progress, what the device needs to draw their next tokens."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.batches import splitmix64
from tokenmill.executors.builtin.decoding.beams import num_candidates
from tokenmill.executors.builtin.decoding.draws import SampleInputs
from tokenmill.executors.builtin.decoding.stops import Stops
from tokenmill.executors.builtin.scheduling.pages import Indices
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Readout

if TYPE_CHECKING:
    from tokenmill.executors.grammars import Grammars

_NO_PENALTIES = (1, 0, 0)


def noise_keys(seeds: NDArray[np.uint64], places: Indices) -> NDArray[np.int64]:
    """For the tokens at these places in their answers."""
    return splitmix64(seeds + places.astype(np.uint64)).view(np.int64)


class DrawPlanner:
    def __init__(self, state: Slots, stops: Stops, grammars: "Grammars | None") -> None:
        self._state, self._stops, self._grammars = state, stops, grammars
        # By slot, so that a sequence's options are looked up once and not at every step.
        self._tickets = np.zeros_like(state.ticket)
        self._stop_ids = np.full((len(state.ticket), 1), -1)
        self._num_candidates = np.ones_like(state.ticket)

    def plan(self, readout: Readout) -> SampleInputs:
        """A draft's line is planned as if the draft and its ancestors were right."""
        state, slots, nodes, extras = self._state, readout.slots, readout.nodes, dict[str, Any]()
        options = state.options.take(slots)  # indexing copies records many times as slowly
        num_generated = state.num_generated[slots] + nodes.depths
        is_too_short, is_beam = num_generated < options["min_tokens"], options["is_beam"]
        self._prepare(slots if self._grammars else slots[is_too_short | is_beam])
        if (options["penalties"] != _NO_PENALTIES).any():
            lengths = state.num_scheduled[slots] + nodes.nths
            histories = np.stack([slots, state.num_prompt[slots], lengths], 1, dtype=np.int32)
            extras |= {"penalties": options["penalties"], "histories": histories}
            extras["skipped"] = nodes.skipped if nodes.skipped.any() else None
        if is_too_short.any():
            extras["banned"] = np.where(is_too_short[:, None], self._stop_ids[slots], -1)
        if is_beam.any():
            extras |= {"is_beam": is_beam, "num_candidates": int(self._num_candidates[slots[is_beam]].max())}
        if self._grammars is not None and any(matchers := [state.sequences[slot].matcher for slot in slots.tolist()]):
            for entry in np.flatnonzero(nodes.nths).tolist():
                before = matchers[entry - nodes.gaps[entry]]
                matchers[entry] = before and self._grammars.after(before, int(nodes.drafts[entry]))
            extras["allowed"] = self._grammars.allowed(matchers)
        keys = noise_keys(state.seed[slots], num_generated)
        return SampleInputs(readout.lines, slots, options["filters"], keys, **extras)

    def _prepare(self, slots: Indices) -> None:
        """For those with a new sequence, look up its options and start its matcher."""
        for slot in slots[self._tickets[slots] != self._state.ticket[slots]].tolist():
            sequence = self._state.sequences[slot]
            sampling, grammar = sequence.row.request.sampling, sequence.row.grammar
            if self._grammars and grammar and sequence.matcher is None:  # only now, while the device has a step to run
                sequence.matcher = self._grammars.start(grammar)
            ids = self._stops.stop_ids(sampling)
            if (missing := len(ids) - self._stop_ids.shape[1]) > 0:
                self._stop_ids = np.pad(self._stop_ids, ((0, 0), (0, missing)), constant_values=-1)
            self._stop_ids[slot] = ids + [-1] * -missing
            self._num_candidates[slot] = num_candidates(sampling, self._stops)
        self._tickets[slots] = self._state.ticket[slots]
