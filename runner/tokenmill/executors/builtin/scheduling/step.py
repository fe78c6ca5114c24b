"""Turns the scheduler's choice into the arrays of one forward pass."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.executors.builtin.scheduling.layout import CHUNK_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.scheduler import Prefill
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, cut_runs, decoding_tiles, make_tiles

NO_DRAFT = -2  # which no draw gives, even one that fails


@dataclass(frozen=True)
class Step:
    """One forward pass: each decoding token and its drafts, then the prefills. `tiles.make_tiles` describes tiles."""

    input_ids: Ints
    """A token still in flight is written as `-1 - slot`: the device has it."""
    positions: Ints
    slots: Ints
    shared_tiles: Ints
    decode_tiles: Ints
    prefill_tiles: Ints
    runs: Ints
    """For layers with a state: a tile for each whole prefill, whose `start` is its first position."""
    chunks: Ints
    """The same, cut into tiles of CHUNK_TOKENS."""
    kept: Ints
    """The tokens whose logits are wanted. Their final hidden states are the step's lines."""
    table_cells: Indices
    table_pages: Ints
    has_drafts: bool = False

    @property
    def tiles(self) -> list[Ints]:
        return [self.shared_tiles, self.decode_tiles, self.prefill_tiles, self.runs, self.chunks]


@dataclass(frozen=True)
class Readout:
    """What a step's lines are for."""

    lines: Indices
    slots: Indices
    """For each of `lines`, the slot that draws a token from it. A cohort draws from one line."""
    tickets: Indices
    depths: Indices
    """The drafts that a line follows. A slot's lines are in a row, and each counts only if those drafts were right."""
    drafts: Ints
    """The token that was guessed for the line, or NO_DRAFT."""
    scored: list[tuple[Prefill, int]]
    """The parts of prefills whose prompt log-probabilities are wanted, each with its first line."""

    def select(self, entries: Indices) -> "Readout":
        arrays = (self.lines, self.slots, self.tickets, self.depths, self.drafts)
        return Readout(*(array[entries] for array in arrays), scored=self.scored)  # type: ignore[misc, arg-type]


def build_step(slots: Slots, decoding: Indices, prefills: list[Prefill], sizes: TileSizes) -> tuple[Step, Readout]:
    decode_positions = slots.num_scheduled[decoding] - 1
    is_known = decode_positions < slots.num_prompt[decoding] + slots.num_generated[decoding]
    decode_ids = np.where(is_known, slots.tokens[decoding, slots.num_generated[decoding] - 1], -1 - decoding)
    num_tokens = 1 + slots.num_drafts[decoding]
    shared_tiles, decode_tiles = decoding_tiles(slots.page_table, decoding, decode_positions, sizes.shared, num_tokens)
    owners, depths, _ = cut_runs(num_tokens, 1)
    decode_slots, decode_positions = decoding[owners], decode_positions[owners] + depths
    decode_ids = np.where(depths > 0, slots.drafts[decode_slots, depths - 1], decode_ids[owners])

    prefill_slots, starts, ends = np.array([(p.slots[0], p.start, p.end) for p in prefills], np.intp).reshape(-1, 3).T
    lengths = ends - starts
    first_tokens = len(decode_ids) + np.cumsum(lengths) - lengths

    def cut(tile_size: int) -> Ints:
        runs, offsets, counts = cut_runs(lengths, tile_size)
        return make_tiles(first_tokens[runs] + offsets, counts, prefill_slots[runs], 0, starts[runs] + offsets + counts)

    tiles = cut(sizes.prefill)
    runs = chunks = tiles[:0]
    if slots.layout.state_pages:
        runs, chunks = make_tiles(first_tokens, lengths, prefill_slots, starts, ends), cut(CHUNK_TOKENS)
    token_runs, token_offsets, _ = cut_runs(lengths, 1)
    kept, readout = _plan_readout(slots, decode_slots, depths, decode_ids, prefills)
    step = Step(
        np.concatenate([decode_ids, *(p.tokens[p.start : p.end] for p in prefills)], dtype=np.int32),
        np.concatenate([decode_positions, starts[token_runs] + token_offsets], dtype=np.int32),
        np.concatenate([decode_slots, prefill_slots[token_runs]], dtype=np.int32),
        shared_tiles,
        decode_tiles,
        tiles[np.argsort(-tiles[:, 4], kind="stable")],  # longest first, so that none is left running alone
        runs,
        chunks,
        kept,
        *slots.take_table_changes(),
        has_drafts=len(decode_ids) > len(decoding),
    )
    return step, readout


def _plan_readout(
    slots: Slots, decoding: Indices, depths: Indices, ids: Ints, prefills: list[Prefill]
) -> tuple[Ints, Readout]:
    """`decoding`, `depths` and `ids` have an entry for each token that is no prefill's."""
    kept, lines, drawing = list(range(len(decoding))), [np.arange(len(decoding))], [decoding]
    scored, end_token = [], len(decoding)
    for prefill in prefills:
        end_token += prefill.end - prefill.start
        if prefill.row.needs_prompt_scores and prefill.row.first_logits < prefill.end:
            part = replace(prefill, start=max(prefill.start, prefill.row.first_logits))
            scored.append((part, len(kept)))
            kept += range(end_token - (part.end - part.start), end_token)
        elif prefill.is_last:
            kept.append(end_token - 1)
        if prefill.is_last:
            lines.append(np.full(len(prefill.slots), len(kept) - 1))
            drawing.append(prefill.slots)
    drawing_slots = np.concatenate(drawing)
    drafts, drafted = np.full(len(drawing_slots), NO_DRAFT, np.int32), np.flatnonzero(depths)
    drafts[drafted - 1] = ids[drafted]
    depths = np.append(depths, np.zeros(len(drawing_slots) - len(depths), np.intp))
    readout = Readout(np.concatenate(lines), drawing_slots, slots.ticket[drawing_slots], depths, drafts, scored)
    return np.array(kept or [0], np.int32), readout  # matrix products refuse an empty input
