"""Chooses each step's work: a token for every sequence that is decoding, then as much prefill as fits."""

import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from tokenmill.executors.builtin.scheduling.pages import PAGE_TOKENS, Ints
from tokenmill.executors.builtin.scheduling.rows import Row, Sequence
from tokenmill.executors.builtin.scheduling.slots import Indices, Slots

PRODUCT_TILE_TOKENS = 128  # a GPU's matrix product costs as much for a part of this many tokens as for all


@dataclass(frozen=True)
class Policy:
    max_batch_tokens: int
    prefix_reuse: bool = True
    chunked_prefill: bool = True
    optimistic: bool = True
    """Reserve pages for answers of the length seen so far, and not of `max_tokens`."""


@dataclass(frozen=True)
class Prefill:
    """Positions `start` to `end` of the tokens that a cohort holds in common. Its first slot computes them."""

    row: Row
    slots: Indices
    tokens: Ints
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.tokens)


class Scheduler:
    """Rows start in order. When pages run out the youngest sequence is preempted, so the oldest always finishes."""

    def __init__(self, slots: Slots, policy: Policy) -> None:
        self.slots, self.policy = slots, policy
        self.num_waiting = 0
        self.counters: Counter[str] = Counter()
        self._pool = slots.pool
        self._waiting: deque[list[Sequence]] = deque()  # cohorts: sequences of one row that hold the same tokens
        self._prefilling: list[Sequence] = []  # the youngest cohort, while its prefill spans steps
        self._budget_used = 1.0  # the share of `max_tokens` that answers have lately taken
        self._num_finished = 0

    def add(self, row: Row) -> None:
        self._waiting.append(list(row.sequences))
        self.num_waiting += len(row.sequences)

    def can_hold(self, row: Row) -> bool:
        """Whether the row could finish with the engine to itself. Samples take turns, but beams run together."""
        width = len(row.sequences) if row.is_beam_search else 1
        num_prompt = len(row.request.input_ids)
        own_pages = int(_pages_for(num_prompt, row.request.max_tokens)) - num_prompt // PAGE_TOKENS
        return width <= len(self.slots.ticket) and num_prompt // PAGE_TOKENS + width * own_pages <= self._pool.capacity

    def schedule(self) -> tuple[Indices, list[Prefill]]:
        """The slots that decode and the prefills. All of it now counts as scheduled."""
        decoding = self._schedule_decoding()
        room = self.policy.max_batch_tokens - len(decoding)
        spare_pages = self._pool.num_free - self._reserved_pages() if self._waiting else 0
        prefills = []
        while room > 0:
            if not self._prefilling:
                if not self._waiting or (claimed := self._admit(spare_pages, room)) is None:
                    break
                spare_pages -= claimed
            prefills.append(self._schedule_prefill(room))
            room -= prefills[-1].end - prefills[-1].start
        return decoding, prefills

    def finish(self, slot: int) -> Sequence:
        sequence = self.slots.vacate(slot)
        self._num_finished += 1
        used = len(sequence.tokens) / max(sequence.row.request.max_tokens, 1)
        self._budget_used += (used - self._budget_used) / min(self._num_finished + 4, 1024)
        return sequence

    def drop(self, rows: set[Row]) -> None:
        """Forget rows, whether they run or wait."""
        for row in rows:
            self._vacate(row.sequences)
        self._waiting = deque(cohort for cohort in self._waiting if cohort[0].row not in rows)
        self.num_waiting = sum(map(len, self._waiting))

    def _schedule_decoding(self) -> Indices:
        slots = self.slots
        while True:
            decoding = slots.ready_to_decode()
            growing = decoding[slots.num_scheduled[decoding] == slots.num_pages[decoding] * PAGE_TOKENS]
            if len(growing) <= self._pool.num_free:
                break
            self._preempt(slots.sequences[int(slots.ticket.argmax())])
        slots.add_page(growing)
        slots.num_scheduled[decoding] += 1
        return decoding

    def _preempt(self, victim: Sequence) -> None:
        """Its token in flight is lost, and drawn again later from the same noise. A beam search starts over."""
        row = victim.row
        cohort = row.sequences if row.is_beam_search else self._prefilling or [victim]
        self._vacate(cohort)
        if row.is_beam_search:
            row.restart()
            cohort = list(row.sequences)
        self._waiting.appendleft(cohort)
        self.num_waiting += len(cohort)
        self.counters["preemptions"] += len(cohort)

    def _vacate(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.slot is not None:
                self.slots.vacate(sequence.slot)
        if self._prefilling and self._prefilling[0].slot is None:
            self._prefilling = []

    def _expected_pages(self, num_prompt: Ints | int, num_generated: Ints | int, max_tokens: Ints | int) -> Ints:
        typical = np.multiply(max_tokens, self._budget_used if self.policy.optimistic else 1.0).round()
        expected = np.minimum(np.maximum(typical, num_generated + PAGE_TOKENS), max_tokens)
        return np.asarray(_pages_for(num_prompt, expected), np.int32)

    def _reserved_pages(self) -> int:
        slots, running = self.slots, np.flatnonzero(self.slots.ticket)
        expected = self._expected_pages(
            slots.num_prompt[running], slots.num_generated[running], slots.max_tokens[running]
        )
        return int(np.maximum(expected - slots.num_pages[running], 0).sum())

    def _admit(self, spare_pages: int, room: int) -> int | None:
        """Seat as much of the next cohort as fits, and return the pages that this takes or reserves."""
        cohort = self._waiting[0]
        row, num_generated = cohort[0].row, len(cohort[0].tokens)
        num_prompt = len(row.request.input_ids)
        length = num_prompt + num_generated
        reusable = row.first_logits if row.needs_prompt_scores else length - 1  # the cache holds no logits
        cached = self._pool.find(row.page_digests[: reusable // PAGE_TOKENS] if self.policy.prefix_reuse else [])
        if not self.policy.chunked_prefill and not num_generated and length - len(cached) * PAGE_TOKENS > room:
            return None

        common_pages = length // PAGE_TOKENS - int(np.count_nonzero(self._pool.holders[cached]))
        own_pages = int(self._expected_pages(num_prompt, num_generated, row.request.max_tokens)) - length // PAGE_TOKENS
        count = min(len(cohort), self.slots.num_free, (spare_pages - common_pages) // max(own_pages, 1))
        fewest = len(cohort) if row.is_beam_search else 1
        if (count < fewest and self.slots.sequences) or self._would_waste_a_tile(spare_pages):
            return None
        count = max(count, fewest)

        self._prefilling, cohort[:] = cohort[:count], cohort[count:]
        if not cohort:
            self._waiting.popleft()
        self.num_waiting -= count
        self.slots.occupy(self._prefilling, cached)
        if row.started_at is None:
            row.started_at, row.num_reused_tokens = time.monotonic(), len(cached) * PAGE_TOKENS
        return common_pages + count * own_pages

    def _would_waste_a_tile(self, spare_pages: int) -> bool:
        """Whether one more sequence would start a tile of the products that the spare pages cannot half fill."""
        num_tiles, rest = divmod(len(self.slots.sequences), PRODUCT_TILE_TOKENS)
        return num_tiles > 1 and not rest and spare_pages < (self._pool.capacity - spare_pages) / num_tiles / 2

    def _schedule_prefill(self, room: int) -> Prefill:
        first = self._prefilling[0]
        slots = np.array([sequence.slot for sequence in self._prefilling])
        tokens = np.concatenate([first.row.request.input_ids, first.tokens])
        start = int(self.slots.num_scheduled[slots[0]])
        prefill = Prefill(first.row, slots, tokens, start, min(len(tokens), start + room))
        self.slots.num_scheduled[slots] = prefill.end
        self.counters["prefill_tokens"] += prefill.end - start
        if self.policy.prefix_reuse:
            digests = first.row.page_digests[start // PAGE_TOKENS : prefill.end // PAGE_TOKENS]
            self._pool.publish(self.slots.page_table[slots[0], start // PAGE_TOKENS :][: len(digests)], digests)
        if prefill.is_last:
            self.slots.copy_last_page(slots[0], slots[1:])
            self._prefilling = []
        return prefill


def _pages_for(num_prompt: Ints | int, num_output: Ints | int) -> Ints:
    """An answer's last token is never fed back, so it takes no room."""
    return np.asarray((num_prompt + np.maximum(num_output - 1, 0) + PAGE_TOKENS - 1) // PAGE_TOKENS)
