"""The running sequences, as arrays, so that a step's bookkeeping has no loop over them."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.pages import PAGE_TOKENS, Ints, PagePool
from tokenmill.executors.builtin.scheduling.rows import Sequence

Indices = NDArray[np.intp]

_OPTIONS = np.dtype(
    [
        ("filters", np.float32, 4),  # as the `draw` kernel takes them
        ("penalties", np.float32, 3),  # as the `penalize` kernel takes them
        ("min_tokens", np.int32),
        ("is_beam", np.bool_),
    ]
)


class Slots:
    """Each running sequence has a slot: its index in every array here, and its line in the device's page table.

    A slot's positions run: prompt <= prefill (the tokens known on admission) <= scheduled, once it decodes. The last
    scheduled position yields a token, which is in flight until it counts as generated.
    """

    def __init__(self, count: int, max_pages: int, pool: PagePool) -> None:
        self.pool = pool
        self.sequences: dict[int, Sequence] = {}
        self.ticket = np.zeros(count, np.int64)  # order of admission; 0 where free. It tells a slot's tenants apart.
        self.num_prompt = np.zeros(count, np.int32)
        self.num_prefill = np.zeros(count, np.int32)
        self.num_scheduled = np.zeros(count, np.int32)
        self.num_generated = np.zeros(count, np.int32)
        self.num_pages = np.zeros(count, np.int32)
        self.max_tokens = np.zeros(count, np.int32)
        self.seed = np.zeros(count, np.uint64)
        self.options = np.zeros(count, _OPTIONS)
        self.tokens = np.zeros((count, 64), np.int32)  # widens with the longest answer
        self.page_table = np.zeros((count, max_pages), np.int32)
        self._free = list(range(count - 1, -1, -1))
        self._next_ticket = 1
        self._changed_cells: list[Indices] = []
        self._page_copies: list[tuple[int, int]] = []

    @property
    def num_free(self) -> int:
        return len(self._free)

    def occupy(self, cohort: list[Sequence], cached_pages: Ints) -> Indices:
        """Seat sequences that hold the same tokens. They share the full pages, and each has a last one of its own."""
        row, tokens = cohort[0].row, cohort[0].tokens
        request, sampling = row.request, row.request.sampling
        slots = np.array([self._free.pop() for _ in cohort])
        for slot, sequence in zip(slots.tolist(), cohort, strict=True):
            self.sequences[slot], sequence.slot = sequence, slot
        self.ticket[slots] = self._next_ticket + np.arange(len(slots))
        self._next_ticket += len(slots)
        length = len(request.input_ids) + len(tokens)
        self.num_prompt[slots], self.num_prefill[slots] = len(request.input_ids), length
        self.num_scheduled[slots], self.num_generated[slots] = len(cached_pages) * PAGE_TOKENS, len(tokens)
        self.max_tokens[slots] = request.max_tokens
        self.seed[slots] = [sequence.seed for sequence in cohort]
        self.options[slots] = (
            (sampling.effective_temperature, sampling.top_k or 0, sampling.top_p or 1, sampling.min_p or 0),
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            sampling.min_tokens,
            row.is_beam_search,
        )
        self.tokens[slots, : len(tokens)] = tokens

        self.pool.hold(cached_pages, len(slots))  # first, so that allocating cannot evict them
        new_pages = np.array(self.pool.allocate(length // PAGE_TOKENS - len(cached_pages)), np.int32)
        self.pool.hold(new_pages, len(slots) - 1)
        self._map_leading_pages(slots, np.concatenate([cached_pages, new_pages]))
        self.num_pages[slots] = length // PAGE_TOKENS
        if length % PAGE_TOKENS:
            self.add_page(slots)
        return slots

    def vacate(self, slot: int) -> Sequence:
        """Free a slot at once. A step in flight may still use it, but the device runs steps in order."""
        sequence = self.sequences.pop(slot)
        sequence.slot, sequence.tokens = None, self.generated(slot).copy()
        self.pool.release(self.page_table[slot, : self.num_pages[slot]])
        self.ticket[slot] = 0
        self._free.append(slot)
        return sequence

    def add_page(self, slots: Indices) -> None:
        cells = slots * self.page_table.shape[1] + self.num_pages[slots]
        self.page_table.flat[cells] = self.pool.allocate(len(slots))
        self._changed_cells.append(cells)
        self.num_pages[slots] += 1

    def add_token(self, slots: Indices, tokens: Ints) -> None:
        if self.num_generated[slots].max(initial=0) == self.tokens.shape[1]:
            self.tokens = np.concatenate([self.tokens, np.zeros_like(self.tokens)], axis=1)
        self.tokens[slots, self.num_generated[slots]] = tokens
        self.num_generated[slots] += 1

    def generated(self, slot: int) -> Ints:
        return self.tokens[slot, : self.num_generated[slot]]

    def copy_last_page(self, source: int, targets: Indices) -> None:
        """Have the device give the targets the keys and values of the page that the source is still filling."""
        index, filled = divmod(int(self.num_scheduled[source]), PAGE_TOKENS)
        if filled:
            page = int(self.page_table[source, index])
            self._page_copies += [(page, target) for target in self.page_table[targets, index].tolist()]

    def fork(self, source: int, target: int) -> None:
        """Make one beam a copy of another of the same length."""
        num_full = self.num_scheduled[source] // PAGE_TOKENS
        self.pool.hold(self.page_table[source, :num_full])
        self.pool.release(self.page_table[target, :num_full])
        self._map_leading_pages(np.array([target]), self.page_table[source, :num_full])
        self.copy_last_page(source, np.array([target]))
        self.generated(target)[:] = self.generated(source)

    def has_token_in_flight(self, slots: Indices | slice) -> NDArray[np.bool_]:
        return np.asarray(self.num_scheduled[slots] >= self.num_prompt[slots] + self.num_generated[slots])

    def ready_to_decode(self) -> Indices:
        """In order of admission, which keeps together the sequences that share a prefix."""
        is_ready = (self.ticket > 0) & (self.num_scheduled >= self.num_prefill)
        is_ready &= self.num_scheduled - self.num_prompt + 1 < self.max_tokens
        is_ready &= ~(self.options["is_beam"] & self.has_token_in_flight(slice(None)))  # the host picks their tokens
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

    def _map_leading_pages(self, slots: Indices, pages: Ints) -> None:
        self.page_table[slots, : len(pages)] = pages
        self._changed_cells.append((slots[:, None] * self.page_table.shape[1] + np.arange(len(pages))).ravel())
