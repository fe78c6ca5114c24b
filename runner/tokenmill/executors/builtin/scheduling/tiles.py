"""Cuts a step's attention into tiles, and finds the prefixes worth reading once for a whole group."""

from dataclasses import dataclass

import numpy as np

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints

# Costs, in units of one sequence reading one cached token.
_SHARED_TILE_COST = 2  # for each token of the prefix
_MERGE_COST = 16  # for each sequence of a group
_IDLE_DEVICE_COST = 16  # for each token of the longest prefix, which one program walks while others may wait
_LEAST_SHARED_PAGES = 3  # fewer, as in a chat template's opening, save less than it costs the host to group them


@dataclass(frozen=True)
class TileSizes:
    """The most tokens in a tile of each kind."""

    shared: int
    prefill: int
    decode: int = 1


def make_tiles(
    first_token: Indices, num_tokens: Indices | int, slot: Indices, start: Indices | Ints | int, end: Indices | Ints
) -> Ints:
    """A tile is a run of the step's tokens that attends to positions `start` to `end` of one slot's pages."""
    tiles = np.empty((len(first_token), 5), np.int32)
    for column, values in enumerate((first_token, num_tokens, slot, start, end)):
        tiles[:, column] = values
    return tiles


def cut_runs(lengths: Indices | Ints, tile_size: int) -> tuple[Indices, Indices, Indices]:
    """For each tile that the runs are cut into: its run, its offset in the run, and its length."""
    counts = -(-lengths.astype(np.intp) // tile_size)
    runs = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]) * tile_size
    return runs, offsets, np.minimum(lengths[runs] - offsets, tile_size)


def decoding_tiles(
    page_table: Ints, slots: Indices, positions: Ints, tile_size: int, num_tokens: Ints | int = 1
) -> tuple[Ints, Ints]:
    """Shared tiles for the groups' prefixes, and a decode tile for what is left of each sequence.

    A sequence has `num_tokens` tokens, from its position on.
    """
    if not len(slots):
        return np.zeros((0, 5), np.int32), np.zeros((0, 5), np.int32)
    bounds = np.append(0, np.broadcast_to(num_tokens, len(slots)).cumsum())
    common_pages = _common_pages(page_table, slots, positions // PAGE_TOKENS)
    firsts, sizes, lengths = _best_groups(common_pages, max(1, tile_size * len(slots) // int(bounds[-1])))
    groups, offsets, counts = cut_runs(np.where(lengths > 0, bounds[firsts + sizes] - bounds[firsts], 0), tile_size)
    shared = make_tiles(bounds[firsts[groups]] + offsets, counts, slots[firsts[groups]], 0, lengths[groups])
    return shared, make_tiles(bounds[:-1], np.diff(bounds), slots, np.repeat(lengths, sizes), positions + num_tokens)


def _common_pages(page_table: Ints, slots: Indices, num_full_pages: Ints) -> Ints:
    """How many leading pages each sequence shares with the next, or 0 for too few.

    A binary search, since sharing a page means having the same tokens up to its end.
    """
    limits = np.minimum(num_full_pages[:-1], num_full_pages[1:])
    common = np.zeros_like(limits)
    least = page_table[slots, min(_LEAST_SHARED_PAGES, page_table.shape[1]) - 1]
    pairs = np.flatnonzero((least[:-1] == least[1:]) & (limits >= _LEAST_SHARED_PAGES))
    left, right, limits, found = slots[pairs], slots[pairs + 1], limits[pairs], common[pairs]
    for bit in reversed(range(int(limits.max(initial=0)).bit_length())):
        trial = np.minimum(found + (1 << bit), limits)
        found = np.where(page_table[left, trial - 1] == page_table[right, trial - 1], trial, found)
    common[pairs] = found
    return common


def _best_groups(common_pages: Ints, tile_size: int) -> tuple[Indices, Indices, Ints]:
    """Each group's first sequence, size and prefix length, which is 0 where sharing would not pay.

    Prefixes nest, as a system prompt does in documents, so it tries cutting at several depths.
    """
    best_saving, best = 0, (np.zeros(1, np.intp), np.array([len(common_pages) + 1]), np.zeros(1, np.int32))
    depths = np.unique(common_pages[common_pages > 0])
    if not len(depths):
        return best
    for depth in np.unique(depths[np.geomspace(1, len(depths), 8).astype(int) - 1]):
        is_linked = common_pages >= depth
        firsts = np.flatnonzero(np.append(True, ~is_linked))
        sizes = np.diff(firsts, append=len(common_pages) + 1)
        links = np.append(np.where(is_linked, common_pages, depths[-1]), depths[-1])
        lengths = np.minimum.reduceat(links, firsts) * PAGE_TOKENS
        savings = (sizes - _SHARED_TILE_COST * -(-sizes // tile_size)) * lengths - _MERGE_COST * sizes
        lengths[savings <= 0] = 0
        if (saving := savings[savings > 0].sum() - _IDLE_DEVICE_COST * lengths.max()) > best_saving:
            best_saving, best = saving, (firsts, sizes, lengths)
    return best
