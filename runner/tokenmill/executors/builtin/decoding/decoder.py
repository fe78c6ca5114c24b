"""Follows each row from request to completion."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.executors.batches import Request, error_completion, splitmix64
from tokenmill.executors.builtin.decoding.beams import advance_beams, num_candidates
from tokenmill.executors.builtin.decoding.completions import completion_lines
from tokenmill.executors.builtin.decoding.draws import Drawn, Draws, Floats, PromptLines
from tokenmill.executors.builtin.decoding.stops import Stops
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.scheduler import Prefill, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Indices
from tokenmill.executors.builtin.scheduling.step import Readout
from tokenmill.executors.protocol import Setup

if TYPE_CHECKING:
    from tokenmill.executors.builtin.decoding.grammars import Grammars

_NO_PENALTIES = (1, 0, 0)
_NO_TOKEN = (
    "no token could be chosen: the logits are not finite (try engine.dtype: bfloat16 or float32), "
    "or min_tokens and the constraint rule out every token"
)


class Decoder:
    """`lines` collects the completions, for the executor to take."""

    def __init__(self, setup: Setup, scheduler: Scheduler, vocab_size: int) -> None:
        self.rows: dict[int, Row] = {}
        self.lines: list[dict[str, Any]] = []
        self.num_generated = 0
        self._setup, self._scheduler, self._slots = setup, scheduler, scheduler.slots
        self._stops = Stops(setup.model, vocab_size)
        self._stops.expect(setup.sampling)
        self._grammars: Grammars | None = None
        if setup.sampling.is_constrained:
            from tokenmill.executors.builtin.decoding import grammars

            self._grammars = grammars.Grammars(setup.model, vocab_size)

    def add(self, request: Request) -> None:
        row = Row(request)
        if not self._scheduler.can_hold(row):
            message = "its beams do not fit in the engine together: lower beam_width or max_tokens"
            self.lines.append(error_completion(request.row, "exceeds_kv_cache", message))
            return
        if self._grammars is not None and request.sampling.is_constrained:
            try:
                for sequence in row.sequences:
                    sequence.matcher = self._grammars.matcher(request.sampling)
            except ValueError as error:
                self.lines.append(error_completion(request.row, "invalid_option", f"the constraint: {error}"))
                return
        if request.sampling is not self._setup.sampling:
            self._stops.expect(request.sampling)
        self.rows[request.row] = row
        self._scheduler.add(row)

    def cancel(self, numbers: set[int]) -> None:
        self._scheduler.drop({self.rows.pop(number) for number in numbers & self.rows.keys()})
        self.lines = [line for line in self.lines if line["row"] not in numbers]

    def expire(self) -> None:
        now = time.monotonic()
        for row in list(self.rows.values()):
            limit = row.request.sampling.timeout_seconds
            if limit is not None and row.started_at is not None and now - row.started_at > limit:
                self._fail(row, "timeout", f"not finished after {limit:g} seconds")

    def plan_draws(self, readout: Readout) -> tuple[Draws, Indices]:
        """Call it once the step before has been recorded. Also returns the tickets, which `record_draws` needs."""
        is_live = self._slots.ticket[readout.slots] == readout.tickets
        slots, state = readout.slots[is_live], self._slots
        options, num_generated = state.options[slots], state.num_generated[slots]
        extras: dict[str, Any] = {}
        if (options["penalties"] != _NO_PENALTIES).any():
            extras["penalties"] = options["penalties"]
            extras["histories"] = np.stack(
                [slots, state.num_prompt[slots], state.num_scheduled[slots]], 1, dtype=np.int32
            )
        if len(too_short := np.flatnonzero(num_generated < options["min_tokens"])):
            extras["banned"] = self._banned(slots, too_short)
        if self._grammars is not None:
            matchers = [state.sequences[slot].matcher for slot in slots.tolist()]
            if any(matchers):
                extras["allowed"] = self._grammars.allowed(matchers)
        if options["is_beam"].any():
            searches = self._rows_of(slots[options["is_beam"]])
            extras["is_beam"] = options["is_beam"]
            extras["num_candidates"] = max(num_candidates(row.request.sampling, self._stops) for row in searches)
        keys = splitmix64(state.seed[slots] + num_generated.astype(np.uint64)).view(np.int64)
        return Draws(readout.lines[is_live], slots, options["filters"], keys, **extras), readout.tickets[is_live]

    def record_draws(self, slots: Indices, tickets: Indices, drawn: Drawn) -> None:
        state = self._slots
        is_failed = (state.ticket[slots] == tickets) & (drawn.tokens[:, 0] < 0)
        for row in self._rows_of(slots[is_failed]):
            self._fail(row, "no_token", _NO_TOKEN)
        is_live = state.ticket[slots] == tickets  # the others were preempted, cancelled or found finished
        for row in self._rows_of(slots[is_live & (state.num_generated[slots] == 0)]):
            row.first_token_at = row.first_token_at or time.monotonic()
        self.num_generated += int(np.count_nonzero(is_live & (state.max_tokens[slots] > 0)))

        is_beam = state.options["is_beam"][slots]
        self._record_samples(slots[is_live & ~is_beam], _select(drawn, np.flatnonzero(is_live & ~is_beam)))
        entry_of_slot = dict(zip(slots[is_live & is_beam].tolist(), np.flatnonzero(is_live & is_beam), strict=True))
        for row in self._rows_of(slots[is_live & is_beam]):
            self._record_beams(row, _select(drawn, np.array([entry_of_slot[beam.slot] for beam in row.sequences])))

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
            row = prefill.row
            if row.prompt_scores is None:
                row.prompt_scores = np.empty((len(prefill.tokens) - 1, scores.shape[1]), np.float32)
            place = row.prompt_scores[prefill.start : prefill.end]
            place[:], scores = scores[: len(place)], scores[len(place) :]

    def _record_samples(self, slots: Indices, drawn: Drawn) -> None:
        state, sampling = self._slots, self._setup.sampling
        only_scores = state.max_tokens[slots] == 0
        for slot in slots[only_scores].tolist():
            self._finish(slot, "length")
        slots, drawn = slots[~only_scores], _select(drawn, np.flatnonzero(~only_scores))
        tokens = drawn.tokens[:, 0]
        state.add_token(slots, tokens)

        if drawn.logprobs.shape[1]:
            for slot, scores in zip(slots.tolist(), np.hstack([drawn.logprobs[:, :1], drawn.top]), strict=True):
                state.sequences[slot].scores += scores.data
        if self._setup.streaming:
            for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
                sequence = state.sequences[slot]
                self.lines.append({"row": sequence.row.request.row, "sample": sequence.sample, "output_ids": [token]})
        is_live = np.ones(len(slots), np.bool_)
        if sampling.is_constrained:
            tickets = state.ticket[slots]
            self._advance_matchers(slots, tokens.tolist())
            is_live = state.ticket[slots] == tickets

        is_full = state.num_generated[slots] >= state.max_tokens[slots]
        may_stop = self._stops.may_stop[tokens]
        for entry in np.flatnonzero(is_live & (is_full | may_stop)).tolist():
            slot = int(slots[entry])
            if may_stop[entry] and self._stops.ends(state.sequences[slot].row.request.sampling, state.generated(slot)):
                self._finish(slot, "stop")
            elif is_full[entry]:
                self._finish(slot, "length")

    def _advance_matchers(self, slots: Indices, tokens: list[int]) -> None:
        sequences = [self._slots.sequences[slot] for slot in slots.tolist()]
        for sequence, token in zip(sequences, tokens, strict=True):
            if sequence.matcher and sequence.slot is not None and not sequence.matcher.consume_token(token):
                self._fail(sequence.row, "constraint_failed", sequence.matcher.get_error())

    def _record_beams(self, row: Row, drawn: Drawn) -> None:
        if advance_beams(row, drawn, self._slots, self._stops):
            return
        if len(row.finished) < row.request.sampling.num_samples:
            self._fail(row, "too_few_beams", f"only {len(row.finished)} different answers are possible")
            return
        for beam in row.sequences:
            self._scheduler.finish(beam.slot)
        self._complete(row)

    def _finish(self, slot: int, reason: str) -> None:
        sequence = self._scheduler.finish(slot)
        sequence.finish_reason = reason
        sequence.row.finished.append(sequence)
        if len(sequence.row.finished) == len(sequence.row.sequences):
            self._complete(sequence.row)

    def _complete(self, row: Row) -> None:
        self.lines += completion_lines(self.rows.pop(row.request.row))
        row.sequences, row.finished = [], []  # they point back at the row, and would wait for the cycle collector

    def _fail(self, row: Row, code: str, message: str) -> None:
        self._scheduler.drop({self.rows.pop(row.request.row)})
        self.lines.append(error_completion(row.request.row, code, message))

    def _banned(self, slots: Indices, entries: Indices) -> Indices:
        """The stop ids of these entries. Most rows share their options, so each set is looked up once."""
        samplings = [self._slots.sequences[slot].row.request.sampling for slot in slots[entries].tolist()]
        stop_ids = {id(sampling): sampling for sampling in samplings}
        lists = {key: self._stops.stop_ids(sampling) for key, sampling in stop_ids.items()}
        banned = np.full((len(slots), max(1, *map(len, lists.values()))), -1)
        padded = {key: ids + [-1] * (banned.shape[1] - len(ids)) for key, ids in lists.items()}
        banned[entries] = [padded[id(sampling)] for sampling in samplings]
        return banned

    def _rows_of(self, slots: Indices) -> list[Row]:
        return list(dict.fromkeys(self._slots.sequences[slot].row for slot in slots.tolist()))


def _select(drawn: Drawn, entries: Indices) -> Drawn:
    return Drawn(*(array[entries] for array in drawn))
