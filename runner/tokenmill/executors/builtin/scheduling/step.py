"""Turns the scheduler's choice into the arrays of one forward pass."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    branches: tuple[Ints, ...] = ()
    """Where some drafts are no chain: each token's place in the cache, and its `Nodes.skipped` as two int32."""

    @property
    def by_token(self) -> list[Ints]:
        return [self.input_ids, self.positions, *self.branches, self.slots]

    @property
    def tiles(self) -> list[Ints]:
        return [self.shared_tiles, self.decode_tiles, self.prefill_tiles, self.runs, self.chunks]


class Nodes(NamedTuple):
    """Tokens that a draw follows. Each sequence's are a tree: its last token, which is the root, then its drafts."""

    nths: Indices
    """How far after the root it is, in the step and in the cache."""
    depths: Indices
    """How far after the root it would be in the text."""
    gaps: Indices
    """How far after its parent it is; 0 for a root."""
    skipped: NDArray[np.int64]
    """Bit `k` is set if the token `k` places before it is a draft but not its ancestor. In a chain none is."""
    drafts: Indices
    """Its id, or NO_DRAFT for a root."""

    @property
    def parents(self) -> Indices:
        return np.arange(len(self.gaps)) - self.gaps

    def successors(self, drawn: Ints) -> Indices:
        """For each, the child that is the token drawn after it, or 0."""
        successors, parents = np.zeros_like(self.gaps), self.parents
        right = np.flatnonzero(drawn[parents] == self.drafts)
        successors[parents[right]] = right
        return successors


@dataclass(frozen=True)
class Readout:
    """What a step's lines are for."""

    lines: Indices
    slots: Indices
    """For each of `lines`, the slot that draws a token from it. A cohort draws from one line."""
    tickets: Indices
    nodes: Nodes
    """The token that gave the line. What is drawn counts only if that and its ancestors were right."""
    scored: list[tuple[Prefill, int]]
    """The parts of prefills whose prompt log-probabilities are wanted, each with its first line."""

    def of_live(self, state: Slots) -> "Readout":
        """Without the sequences that have left their slots."""
        if (is_live := state.ticket[self.slots] == self.tickets).all():
            return self
        nodes = Nodes._make(array[is_live] for array in self.nodes)
        return Readout(self.lines[is_live], self.slots[is_live], self.tickets[is_live], nodes, self.scored)


def build_step(slots: Slots, decoding: Indices, prefills: list[Prefill], sizes: TileSizes) -> tuple[Step, Readout]:
    root_positions = slots.num_scheduled[decoding] - 1
    is_known = root_positions < slots.num_prompt[decoding] + slots.num_generated[decoding]
    root_ids = np.where(is_known, slots.tokens[decoding, slots.num_generated[decoding] - 1], -1 - decoding)
    num_tokens = 1 + slots.num_drafts[decoding]
    shared_tiles, decode_tiles = decoding_tiles(slots.page_table, decoding, root_positions, sizes.shared, num_tokens)
    owners, nths, _ = cut_runs(num_tokens, 1)
    decode_slots, decoded = decoding[owners], slice(len(owners))
    kept, readout = _plan_readout(slots, decode_slots, nths, prefills)
    nodes = readout.nodes
    decode_ids = np.where(nths, nodes.drafts[decoded], root_ids[owners])
    decode_positions = root_positions[owners] + nodes.depths[decoded]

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
    positions = np.concatenate([decode_positions, starts[token_runs] + token_offsets], dtype=np.int32)
    branches: tuple[Ints, ...] = ()
    if nodes.skipped.any():
        places, skipped = positions.copy(), np.zeros((len(positions), 1), np.int64)
        places[decoded], skipped[decoded, 0] = root_positions[owners] + nths, nodes.skipped[decoded]
        branches = places, skipped.view(np.int32)
    step = Step(
        np.concatenate([decode_ids, *(p.tokens[p.start : p.end] for p in prefills)], dtype=np.int32),
        positions,
        np.concatenate([decode_slots, prefill_slots[token_runs]], dtype=np.int32),
        shared_tiles,
        decode_tiles,
        tiles[np.argsort(-tiles[:, 4], kind="stable")],  # longest first, so that none is left running alone
        runs,
        chunks,
        kept,
        *slots.take_table_changes(),
        has_drafts=len(decode_ids) > len(decoding),
        branches=branches,
    )
    return step, readout


def _plan_readout(slots: Slots, decoding: Indices, nths: Indices, prefills: list[Prefill]) -> tuple[Ints, Readout]:
    """`decoding` and `nths` have an entry for each token that is no prefill's."""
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
    nodes = _nodes(slots, drawing_slots, np.concatenate([nths, np.zeros(len(drawing_slots) - len(nths), np.intp)]))
    readout = Readout(np.concatenate(lines), drawing_slots, slots.ticket[drawing_slots], nodes, scored)
    return np.array(kept or [0], np.int32), readout  # matrix products refuse an empty input


def _nodes(state: Slots, slots: Indices, nths: Indices) -> Nodes:
    drafts, gaps, drafted = np.full(len(nths), NO_DRAFT), np.zeros_like(nths), np.flatnonzero(nths)
    cells = slots[drafted], nths[drafted] - 1
    drafts[drafted], gaps[drafted] = state.drafts[cells], state.draft_gaps[cells]
    if gaps.max(initial=0) <= 1:
        return Nodes(nths, nths, gaps, np.zeros_like(nths), drafts)
    entries, depths, back = np.arange(len(nths)), np.zeros_like(nths), np.zeros_like(nths)
    skipped = (1 << nths) - 1  # every draft up to itself
    while (next_gaps := gaps[entries - back]).any():  # each climbs to its root, and clears the bits on its way
        skipped &= ~(1 << back)
        depths += next_gaps > 0
        back += next_gaps
    return Nodes(nths, depths, gaps, skipped, drafts)
