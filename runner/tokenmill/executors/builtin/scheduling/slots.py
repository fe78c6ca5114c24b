"""The running sequences, as arrays, so that a step's bookkeeping has no loop over them."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, CacheLayout
from tokenmill.executors.builtin.scheduling.pages import SCRATCH_PAGE, Indices, Ints, PagePool
from tokenmill.executors.builtin.scheduling.prefixes import Prefix
from tokenmill.executors.builtin.scheduling.rows import Sequence
from tokenmill.executors.builtin.scheduling.tiles import cut_runs

_OPTIONS = np.dtype(
    [
        ("filters", np.float32, 4),  # as the `draw` kernel takes them
        ("penalties", np.float32, 3),  # as the `penalize` kernel takes them
        ("min_tokens", np.int32),
        ("is_beam", np.bool_),
        ("takes_drafts", np.bool_),
    ]
)


class Slots:
    """Each running sequence has a slot: its index in every array here, and its line in the device's page table.

    A slot's positions run: prompt <= prefill (the tokens known on admission) <= scheduled, once it decodes. The last
    scheduled position yields a token, which is in flight until it counts as generated. Drafts take the places after
    it in the cache, and count as scheduled only once they are accepted, so there is nothing to undo for a wrong one.
    """

    def __init__(self, count: int, layout: CacheLayout, pool: PagePool) -> None:
        self.layout, self.pool = layout, pool
        self.sequences: dict[int, Sequence] = {}
        self.ticket = np.zeros(count, np.int64)  # order of admission; 0 where free. It tells a slot's tenants apart.
        self.num_prompt = np.zeros(count, np.int32)
        self.num_prefill = np.zeros(count, np.int32)
        self.num_scheduled = np.zeros(count, np.int32)
        self.num_generated = np.zeros(count, np.int32)
        self.num_pages = np.zeros(count, np.int32)  # in the main table
        self.num_borrowed = np.zeros(count, np.int32)  # of those, the leading ones that another sequence computed
        self.window_start = np.zeros(count, np.int32)  # the window tables have no page before this one
        self.max_tokens = np.zeros(count, np.int32)
        self.seed = np.zeros(count, np.uint64)
        self.options = np.zeros(count, _OPTIONS)
        self.tokens = np.zeros((count, 64), np.int32)  # widens with the longest answer
        self.num_drafts = np.zeros(count, np.int32)  # in flight
        self.drafts = np.zeros((count, layout.max_drafts), np.int32)
        self.draft_gaps = np.zeros_like(self.drafts)  # how many places before a draft its parent is
        self.page_table = np.zeros((count, layout.columns), np.int32)
        self._free = list(range(count - 1, -1, -1))
        self._next_ticket = 1
        self._changed_cells: list[Indices] = []
        self._page_copies: list[tuple[int, int]] = []
        self._moves: list[Ints] = []
        self._window_columns = np.array([table.first_column for table in layout.window_tables], np.intp)
        self._window_mask = layout.window_tables[0].mask if layout.window_tables else 0
        self._state_columns = np.arange(layout.columns)[layout.state_columns]

    @property
    def num_free(self) -> int:
        return len(self._free)

    def occupy(self, cohort: list[Sequence], prefix: Prefix) -> Indices:
        """Give slots to sequences that hold the same tokens. The first computes them, and `fan_out` serves the others.

        They share the full pages, and each has a last one of its own.
        """
        row, tokens = cohort[0].row, cohort[0].tokens
        request, sampling = row.request, row.request.sampling
        slots = np.array([self._free.pop() for _ in cohort])
        for slot, sequence in zip(slots.tolist(), cohort, strict=True):
            self.sequences[slot], sequence.slot = sequence, slot
        self.ticket[slots] = self._next_ticket + np.arange(len(slots))
        self._next_ticket += len(slots)
        length = len(request.input_ids) + len(tokens)
        self.num_prompt[slots], self.num_prefill[slots] = len(request.input_ids), length
        self.num_scheduled[slots], self.num_generated[slots] = len(prefix.main) * PAGE_TOKENS, len(tokens)
        self.max_tokens[slots] = request.max_tokens
        self.seed[slots] = [sequence.seed for sequence in cohort]
        self.options[slots] = (
            (sampling.effective_temperature, sampling.top_k or 0, sampling.top_p or 1, sampling.min_p or 0),
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            sampling.min_tokens,
            row.is_beam_search,
            cohort[0].takes_drafts and not row.is_beam_search,
        )
        self.tokens[slots, : len(tokens)] = tokens

        num_cached, num_full, num_pages = len(prefix.main), length // PAGE_TOKENS, -(-length // PAGE_TOKENS)
        self.pool.hold(prefix.main, len(slots))  # first, so that allocating cannot evict them
        self.pool.hold(prefix.window)
        new_pages = self.pool.allocate(num_full - num_cached)
        self.pool.hold(new_pages, len(slots) - 1)
        self._map(slots[:, None], np.arange(num_full), np.concatenate([prefix.main, new_pages]))
        self.num_pages[slots], self.num_borrowed[slots] = num_pages, num_full
        self.num_borrowed[slots[0]] = num_cached
        self._map_new(slots[:, None], np.concatenate([np.arange(num_full, num_pages), self._state_columns]))
        if self.layout.window_tables:
            self.window_start[slots] = start = self.layout.window_start(num_cached * PAGE_TOKENS)
            self._map(slots[0], self._ring(np.arange(start, num_cached)).ravel(), prefix.window)
        return slots

    def vacate(self, slot: int) -> Sequence:
        """Free a slot at once. A step in flight may still use it, but the device runs steps in order."""
        sequence = self.sequences.pop(slot)
        sequence.slot, sequence.tokens = None, self.generated(slot).copy()
        if self.layout.columns > self.layout.main_columns:
            self._unmap(slot, slice(self.layout.main_columns, None))
        self.pool.release(self.page_table[slot, : self.num_pages[slot]])
        self.ticket[slot] = self.num_drafts[slot] = 0
        self._free.append(slot)
        return sequence

    def can_add_page(self, slots: Indices) -> bool:
        return len(slots) * (1 + len(self.layout.window_tables)) <= self.pool.num_free

    def add_page(self, slots: Indices) -> None:
        """In every table."""
        self._map_new(slots[:, None], np.hstack([self.num_pages[slots, None], self._ring(self.num_pages[slots])]))
        self.num_pages[slots] += 1

    def add_window_pages(self, slot: int, start: int, end: int) -> None:
        """For positions that a prefill is about to compute."""
        self._map_new(slot, self._ring(np.arange(-(-start // PAGE_TOKENS), -(-end // PAGE_TOKENS))))

    def window_pages(self, slot: int, start: int, end: int) -> Ints:
        """[page, table], for those from page `start` to `end` that are still held."""
        return np.asarray(self.page_table[slot, self._ring(np.arange(max(start, int(self.window_start[slot])), end))])

    def slide_windows(self) -> None:
        """Let go of the pages that no position yet to be scheduled will see."""
        slots = np.flatnonzero(self.ticket)
        starts = self.layout.window_start(self.num_scheduled[slots])
        runs, offsets, _ = cut_runs(starts - self.window_start[slots], 1)
        self._unmap(slots[runs, None], self._ring(self.window_start[slots[runs]] + offsets))
        self.window_start[slots] = starts

    def state_pages(self, slot: int) -> Ints:
        return self.page_table[slot, self.layout.state_columns]

    def add_token(self, slots: Indices, tokens: Ints) -> None:
        if self.num_generated[slots].max(initial=0) == self.tokens.shape[1]:
            self.tokens = np.concatenate([self.tokens, np.zeros_like(self.tokens)], axis=1)
        self.tokens[slots, self.num_generated[slots]] = tokens
        self.num_generated[slots] += 1

    def accept_drafts(self, slots: Indices, offsets: Indices) -> None:
        """One more for each slot. It was cached `offsets` places after its position, and the device is to move it."""
        if offsets.any():
            moving, offsets = slots[offsets > 0], offsets[offsets > 0]
            self._moves.append(np.stack([self._locate(moving, self.num_scheduled[moving] + at) for at in (offsets, 0)]))
        self.num_scheduled[slots] += 1

    def generated(self, slot: int) -> Ints:
        return self.tokens[slot, : self.num_generated[slot]]

    def fan_out(self, source: int, targets: Indices) -> None:
        """Once a cohort's tokens are scheduled, have the device give its other sequences what they cannot share."""
        num_full, filled = divmod(int(self.num_scheduled[source]), PAGE_TOKENS)
        if self.layout.window_tables:
            self._share(source, targets, self._ring(np.arange(self.window_start[source], num_full)).ravel())
            self._map_new(targets[:, None], self._ring(np.arange(num_full, num_full + bool(filled))).ravel())
        self._copy_own_pages(source, targets)

    def fork(self, source: int, target: int) -> None:
        """Make one beam a copy of another of the same length."""
        num_full = self.num_scheduled[source] // PAGE_TOKENS
        shared = np.append(np.arange(num_full), self._ring(np.arange(self.window_start[source], num_full)))
        replaced = self.page_table[target, shared]
        self._share(source, np.array([target]), shared)
        self.pool.release(replaced)
        self._copy_own_pages(source, np.array([target]))
        self.generated(target)[:] = self.generated(source)

    def copy_pages(self, sources: Ints, targets: Ints) -> None:
        """After the step that is being scheduled."""
        self._page_copies += zip(sources.tolist(), targets.tolist(), strict=True)

    def has_token_in_flight(self, slots: Indices | slice) -> NDArray[np.bool_]:
        return np.asarray(self.num_scheduled[slots] >= self.num_prompt[slots] + self.num_generated[slots])

    def ready_to_decode(self, is_drafting: bool = False) -> Indices:
        """In order of admission, which keeps together the sequences that share a prefix."""
        is_ready = (self.ticket > 0) & (self.num_scheduled >= self.num_prefill) & (self.num_drafts == 0)
        is_ready &= self.num_scheduled - self.num_prompt + 1 < self.max_tokens
        # The host picks a beam's token, and must know the one that drafts follow.
        is_ready &= ~((self.options["is_beam"] | is_drafting) & self.has_token_in_flight(slice(None)))
        slots = np.flatnonzero(is_ready)
        return slots[np.argsort(self.ticket[slots])]

    def take_table_changes(self) -> tuple[Indices, Ints]:
        """The cells of the flattened page table that the device has yet to learn, and their pages."""
        cells = np.concatenate([np.zeros(0, np.intp), *self._changed_cells])
        self._changed_cells.clear()
        return cells, self.page_table.reshape(-1)[cells]

    def take_page_copies(self) -> list[tuple[int, int]]:
        copies, self._page_copies = self._page_copies, []
        return copies

    def take_moves(self) -> Ints | None:
        """[(source, target), move, table] locations. No move reads what an earlier one writes."""
        moves, self._moves = self._moves, []
        return np.concatenate(moves, 1) if moves else None

    def _locate(self, slots: Indices, places: Indices) -> Ints:
        """[slot, table]: page * PAGE_TOKENS + offset, in the main table and then in those of windows."""
        numbers, offsets = np.divmod(places, PAGE_TOKENS)
        pages = self.page_table[slots[:, None], np.hstack([numbers[:, None], self._ring(numbers)])]
        return np.asarray(pages * PAGE_TOKENS + offsets[:, None], np.int32)

    def _ring(self, page_numbers: Indices | Ints) -> Indices:
        """[page, table]: their columns in the window tables."""
        return np.asarray(self._window_columns + (page_numbers[:, None] & self._window_mask))

    def _map(self, slots: Indices | int, columns: Indices, pages: Ints) -> None:
        self.page_table[slots, columns] = pages
        self._changed_cells.append((slots * self.page_table.shape[1] + columns).ravel())

    def _map_new(self, slots: Indices | int, columns: Indices) -> None:
        cells = np.broadcast(slots, columns)
        self._map(slots, columns, self.pool.allocate(cells.size).reshape(cells.shape))

    def _unmap(self, slots: Indices | int, columns: Indices | slice) -> None:
        """The device need not learn of it, as it reads those cells no more."""
        pages = self.page_table[slots, columns]
        self.pool.release(pages[pages != SCRATCH_PAGE])
        self.page_table[slots, columns] = SCRATCH_PAGE

    def _share(self, source: int, targets: Indices, columns: Indices) -> None:
        self.pool.hold(self.page_table[source, columns], len(targets))
        self._map(targets[:, None], columns, self.page_table[source, columns])

    def _copy_own_pages(self, source: int, targets: Indices) -> None:
        """The state, and in every table the page that the source is still filling."""
        num_full, filled = divmod(int(self.num_scheduled[source]), PAGE_TOKENS)
        last = np.arange(num_full, num_full + bool(filled))
        columns = np.concatenate([last, self._ring(last).ravel(), self._state_columns])
        pages = self.page_table[targets[:, None], columns]
        self.copy_pages(np.tile(self.page_table[source, columns], len(targets)), pages.ravel())
