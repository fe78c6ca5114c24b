"""Follows each row from request to completion."""

import dataclasses
import math
import time
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import ErrorCode
from tokenmill.executors.batches import Request, error_completion
from tokenmill.executors.builtin.decoding.beams import advance_beams
from tokenmill.executors.builtin.decoding.completions import completion_lines
from tokenmill.executors.builtin.decoding.draws import Drawn, Floats, PromptLines, SampleInputs
from tokenmill.executors.builtin.decoding.planner import DrawPlanner
from tokenmill.executors.builtin.decoding.stops import Stops
from tokenmill.executors.builtin.scheduling.admission import can_hold
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.scheduler import Prefill, Scheduler
from tokenmill.executors.builtin.scheduling.step import Readout
from tokenmill.executors.protocol import Setup

if TYPE_CHECKING:
    from tokenmill.executors.grammars import Allocate, Grammars

_NO_TOKEN = (
    "no token could be chosen: the logits are not finite (try engine.dtype: bfloat16 or float32), "
    "or min_tokens and the constraint rule out every token"
)


class RequestTracker:
    """`lines` collects the completions, for the executor to take."""

    def __init__(self, setup: Setup, scheduler: Scheduler, vocab_size: int, allocate_masks: "Allocate") -> None:
        self.rows: dict[int, Row] = {}
        self.lines: list[dict[str, Any]] = []
        self.num_generated = 0
        self._setup, self._scheduler, self._slots = setup, scheduler, scheduler.slots
        self._kv_tokens = self._slots.layout.longest_sequence(self._slots.pool.capacity)
        self._stops = Stops(setup.model, vocab_size)
        self._stops.expect(setup.sampling)
        self._grammars: Grammars | None = None
        if setup.sampling.is_constrained:
            from tokenmill.executors import grammars

            self._grammars = grammars.Grammars(setup.model, vocab_size, allocate_masks)
        self._planner = DrawPlanner(self._slots, self._stops, self._grammars)
        self._next_expiry = math.inf  # no row can time out sooner

    def add(self, request: Request) -> None:
        room = max(1, self._kv_tokens - len(request.input_ids))
        is_cramped = request.max_tokens > room and request.sampling.beam_width == 1
        row = Row(dataclasses.replace(request, max_tokens=room) if is_cramped else request, is_cramped)
        if not can_hold(self._slots, row):
            self.lines.append(self._does_not_fit(row))
            return
        if self._grammars is not None:
            from tokenmill.executors.grammars import grammar_of

            try:
                row.grammar = grammar_of(request.sampling)
            except ValueError as error:
                self.lines.append(error_completion(request.row, ErrorCode.BAD_OPTION, str(error)))
                return
        if request.sampling is not self._setup.sampling:
            self._stops.expect(request.sampling)
        if request.sampling.timeout_seconds is not None:
            self._next_expiry = min(self._next_expiry, time.monotonic() + request.sampling.timeout_seconds)
        self.rows[request.row] = row
        self._scheduler.add(row)

    def cancel(self, numbers: set[int]) -> None:
        self._scheduler.drop({self.rows.pop(number) for number in numbers & self.rows.keys()})
        self.lines = [line for line in self.lines if line["row"] not in numbers]

    def expire(self) -> None:
        if (now := time.monotonic()) < self._next_expiry:
            return
        limits = {row: limit for row in self.rows.values() if (limit := row.request.sampling.timeout_seconds)}
        expiries = {row: (row.started_at or now) + limit for row, limit in limits.items()}
        late = [row for row, expiry in expiries.items() if expiry < now]
        self._fail({row: f"not finished after {limits[row]:g} seconds" for row in late}, ErrorCode.TIMEOUT)
        self._next_expiry = min((expiry for expiry in expiries.values() if expiry >= now), default=math.inf)

    def plan_draws(self, readout: Readout) -> tuple[SampleInputs, Readout]:
        """Also returns the part of the readout that still draws.

        Call it once the step before has been recorded: its tokens count, and the device has read its masks.
        """
        readout = readout.of_live(self._slots)
        return self._planner.plan(readout), readout

    def record_draws(self, readout: Readout, drawn: Drawn) -> None:
        """One token after another, as plain steps would have, down the path of each sequence's right drafts."""
        state, slots, tickets, nodes = self._slots, readout.slots, readout.tickets, readout.nodes
        entries = np.flatnonzero(nodes.nths == 0)
        if len(entries) == len(slots):
            self._record_roots(slots, tickets, drawn)
            return
        self._record_roots(slots[entries], tickets[entries], _select(drawn, entries))
        successors = nodes.successors(drawn.tokens[:, 0])
        while True:
            entries = successors[entries]
            entries = entries[(entries > 0) & (state.ticket[slots[entries]] == tickets[entries])]
            if not len(entries):
                break
            state.accept_drafts(slots[entries], nodes.nths[entries] - nodes.depths[entries])
            self._scheduler.counters["accepted_draft_tokens"] += len(entries)
            entries = entries[self._take_draws(slots[entries], tickets[entries], drawn.tokens[entries, 0])]
            self._record_samples(slots[entries], drawn, entries)
        state.num_drafts[slots[state.ticket[slots] == tickets]] = 0

    def plan_prompt_lines(self, scored: list[tuple[Prefill, int]]) -> PromptLines:
        targets = [prefill.tokens[prefill.start + 1 : prefill.end + 1] for prefill, _ in scored]
        lengths = [len(tokens) for tokens in targets]
        lines = [first + np.arange(length) for (_, first), length in zip(scored, lengths, strict=True)]
        temperatures = np.array(
            [prefill.row.request.sampling.effective_temperature for prefill, _ in scored], np.float32
        )
        return PromptLines(np.concatenate(lines), np.concatenate(targets), np.repeat(temperatures, lengths))

    def record_prompt_scores(self, scored: list[tuple[Prefill, int]], scores: Floats) -> None:
        for prefill, _ in scored:
            row, first = prefill.row, prefill.row.first_logits
            if row.prompt_scores is None:
                row.prompt_scores = np.empty((len(prefill.tokens) - 1 - first, scores.shape[1]), np.float32)
            place = row.prompt_scores[prefill.start - first : prefill.end - first]
            place[:], scores = scores[: len(place)], scores[len(place) :]

    def _record_roots(self, slots: Indices, tickets: Indices, drawn: Drawn) -> None:
        """The draws that follow no draft. Only here are there first tokens, beams, and rows that are only scored."""
        state, is_live = self._slots, self._take_draws(slots, tickets, drawn.tokens[:, 0])
        for row in self._rows_of(slots[is_live & (state.num_generated[slots] == 0)]):
            row.first_token_at = row.first_token_at or time.monotonic()
        is_beam, only_scores = state.options["is_beam"][slots], state.max_tokens[slots] == 0
        for slot in slots[is_live & ~is_beam & only_scores].tolist():
            self._finish(slot, "length")
        samples, beams = np.flatnonzero(is_live & ~is_beam & ~only_scores), np.flatnonzero(is_live & is_beam)
        self._record_samples(slots[samples], drawn, samples)
        self.num_generated += len(beams)
        entry_of_slot = dict(zip(slots[beams].tolist(), beams, strict=True))
        for row in self._rows_of(slots[beams]):
            self._record_beams(row, _select(drawn, np.array([entry_of_slot[beam.slot] for beam in row.sequences])))

    def _take_draws(self, slots: Indices, tickets: Indices, tokens: Ints) -> NDArray[np.bool_]:
        """Which count. The others failed, or their sequences were preempted, cancelled or found finished."""
        if (is_failed := (self._slots.ticket[slots] == tickets) & (tokens < 0)).any():
            self._record_failed_draws(slots[is_failed])
        return np.asarray(self._slots.ticket[slots] == tickets)

    def _record_failed_draws(self, slots: Indices) -> None:
        """A wrong draft may be at fault: if its values are not finite, no mask hides them from the tokens before it."""
        has_drafts = self._slots.num_drafts[slots] > 0
        for slot in slots[has_drafts].tolist():
            self._scheduler.redo_without_drafts(slot)
        self._fail(dict.fromkeys(self._rows_of(slots[~has_drafts]), _NO_TOKEN), ErrorCode.NO_TOKEN)

    def _record_samples(self, slots: Indices, drawn: Drawn, entries: Indices) -> None:
        state, tokens = self._slots, drawn.tokens[entries, 0]
        state.add_token(slots, tokens)
        self.num_generated += len(slots)

        if drawn.logprobs.shape[1]:
            scores = np.ascontiguousarray(np.hstack([drawn.logprobs[entries, :1], drawn.top[entries]]))
            for slot, packed in zip(slots.tolist(), scores.view(f"V{4 * scores.shape[1]}")[:, 0].tolist(), strict=True):
                state.sequences[slot].scores += packed
        if self._setup.streaming:
            for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
                sequence = state.sequences[slot]
                self.lines.append({"row": sequence.row.request.row, "sample": sequence.sample, "output_ids": [token]})
        if self._grammars is not None:
            self._advance_matchers(self._grammars, slots, tokens.tolist())

        is_full, may_stop = state.num_generated[slots] >= state.max_tokens[slots], self._stops.may_stop[tokens]
        for entry in np.flatnonzero((state.ticket[slots] > 0) & (is_full | may_stop)).tolist():
            slot = int(slots[entry])
            sequence = state.sequences[slot]
            if may_stop[entry] and self._stops.ends(sequence.row.request.sampling, state.generated(slot)):
                self._finish(slot, "stop")
            elif is_full[entry]:  # an answer that its constraint lets go no further was not cut off
                self._finish(slot, "stop" if sequence.matcher and sequence.matcher.is_stopped() else "length")

    def _advance_matchers(self, grammars: "Grammars", slots: Indices, tokens: list[int]) -> None:
        sequences = [self._slots.sequences[slot] for slot in slots.tolist()]
        pairs = [(each.matcher, token) for each, token in zip(sequences, tokens, strict=True) if each.matcher]
        if not all(grammars.advance_each(pairs)):
            failed = [each for each in sequences if each.matcher and each.matcher.is_error()]
            faults = {each.row: each.matcher.get_error().partition("\n")[0] for each in failed}
            self._fail(faults, ErrorCode.CONSTRAINT_FAILED)

    def _record_beams(self, row: Row, drawn: Drawn) -> None:
        if advance_beams(row, drawn, self._slots, self._stops):
            return
        if len(row.finished) < row.request.sampling.num_samples:
            self._fail({row: f"only {len(row.finished)} different answers are possible"}, ErrorCode.TOO_FEW_BEAMS)
            return
        for beam in row.sequences:
            self._scheduler.finish(cast(int, beam.slot))
        self._complete(row)

    def _finish(self, slot: int, reason: str) -> None:
        sequence = self._scheduler.finish(slot)
        sequence.finish_reason = reason
        sequence.row.finished.append(sequence)
        if len(sequence.row.finished) == len(sequence.row.sequences):
            self._complete(sequence.row)

    def _complete(self, row: Row) -> None:
        del self.rows[row.request.row]
        is_cut_short = row.is_cramped and any(sequence.finish_reason == "length" for sequence in row.finished)
        self.lines += [self._does_not_fit(row)] if is_cut_short else completion_lines(row)
        row.sequences, row.finished = [], []  # they point back at the row, and would wait for the cycle collector

    def _does_not_fit(self, row: Row) -> dict[str, Any]:
        message = f"it does not fit in a KV cache of {self._kv_tokens:,} tokens"
        if row.is_beam_search:
            message += f" with all its beams at once, and at most {len(self._slots.ticket):,} of them"
        remedy = "lower max_tokens, or make room with engine.kv_tokens, kv_dtype or tensor_parallel"
        return error_completion(row.request.row, ErrorCode.KV_CACHE_TOO_SMALL, f"{message}: {remedy}")

    def _fail(self, messages: dict[Row, str], code: ErrorCode) -> None:
        if messages:  # dropping rows walks the whole queue
            self._scheduler.drop({self.rows.pop(row.request.row) for row in messages})
            self.lines += [error_completion(row.request.row, code, message) for row, message in messages.items()]

    def _rows_of(self, slots: Indices) -> list[Row]:
        return list(dict.fromkeys(self._slots.sequences[slot].row for slot in slots.tolist()))


def _select(drawn: Drawn, entries: Indices) -> Drawn:
    return Drawn._make(array[entries] for array in drawn)
