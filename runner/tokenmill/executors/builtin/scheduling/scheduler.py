"""Chooses each step's work: a token for every sequence that is decoding, then as much prefill as fits."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.forecast import Doubles, Forecast, pages_for
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.prefixes import Prefix, PrefixCache, page_digests
from tokenmill.executors.builtin.scheduling.rows import Row, Sequence
from tokenmill.executors.builtin.scheduling.slots import Slots

PRODUCT_TILE_TOKENS = 128  # a GPU's matrix product costs as much for a part of this many tokens as for all
_LEAST_SNAPSHOT_SAVING = 64  # tokens


@dataclass(frozen=True)
class Policy:
    max_batch_tokens: int
    prefix_reuse: bool = True
    chunked_prefill: bool = True
    optimistic: bool = True
    """Count on the pages of sequences that are likely to end."""
    free_tokens: int = 0
    """A step of this many tokens takes little longer than a step of one."""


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


class Drafts(NamedTuple):
    """[sequence, draft]"""

    tokens: Ints
    chances: NDArray[np.float64]
    """That a draft is right, and all before it; 0 where there is none."""


class Drafting(NamedTuple):
    """A step that drafts takes only sequences with no token in flight."""

    propose: Callable[[Indices], Drafts]
    by_halves: bool = False
    """It takes half of them, so that the device has the other half to work on while the host records these."""


class Scheduler:
    """Rows start in order. When pages run out the youngest sequence is preempted, so the oldest always finishes."""

    def __init__(self, slots: Slots, policy: Policy) -> None:
        self.slots, self.policy = slots, policy
        self.num_waiting = 0
        self.counters: Counter[str] = Counter()
        self._pool, self._layout = slots.pool, slots.layout
        self._prefixes = PrefixCache(slots.pool, slots.layout)
        self._takes_snapshots = policy.prefix_reuse and slots.layout.state_pages > 0
        self._snapshot_positions: list[int] = []  # of the cohort that is prefilling
        self._restores: list[tuple[Ints, Ints]] = []  # snapshots, held until they are copied, and where they go
        self._waiting: deque[list[Sequence]] = deque()  # cohorts: sequences of one row that hold the same tokens
        self._prefilling: list[Sequence] = []  # the youngest cohort, while its prefill spans steps
        self._forecast = Forecast(slots, is_cautious=not policy.optimistic)

    def add(self, row: Row) -> None:
        self._waiting.append(list(row.sequences))
        self.num_waiting += len(row.sequences)
        if self._takes_snapshots:
            self._prefixes.expect(row.page_digests)

    def can_hold(self, row: Row) -> bool:
        """Whether the row could finish with the engine to itself. Samples take turns, but beams run together."""
        layout, num_prompt = self._layout, len(row.request.input_ids)
        num_pages = int(pages_for(num_prompt, row.request.max_tokens))
        if not row.is_beam_search:
            return layout.pages_alone(num_pages) <= self._pool.capacity
        width, num_common = len(row.sequences), num_prompt // PAGE_TOKENS
        needed = layout.pages_alone(num_common) + width * layout.own_pages(num_pages - num_common)
        return width <= len(self.slots.ticket) and needed <= self._pool.capacity

    def schedule(self, drafting: Drafting | None = None) -> tuple[Indices, list[Prefill]]:
        """The slots that decode and the prefills. All of it now counts as scheduled."""
        if self._layout.window_tables:
            self.slots.slide_windows()
        decoding, prefills = self._schedule_decoding(drafting), list[Prefill]()
        num_drafts = self._schedule_drafts(decoding, drafting.propose(decoding)) if drafting and len(decoding) else 0
        if not self._waiting and not self._prefilling:
            return decoding, prefills
        spare_pages = self._forecast.spare_pages(self._waiting[0][0].row.request.max_tokens if self._waiting else 0)
        step_tokens = self.policy.max_batch_tokens if drafting else self._pace()  # drafts take the free tokens
        room = step_tokens - len(decoding) - num_drafts
        while room > 0:
            if not self._prefilling:
                if not self._waiting or (claimed := self._admit(spare_pages, room)) is None:
                    break
                spare_pages -= claimed
            if prefill := self._schedule_prefill(room):
                prefills.append(prefill)
                room -= prefill.end - prefill.start
            if self._prefilling:
                break
        return decoding, prefills

    def take_restores(self) -> list[tuple[int, int]]:
        """The pages to copy before the step that was just scheduled."""
        restores, self._restores = self._restores, []
        for snapshot, _ in restores:
            self._pool.release(snapshot)
        return [pair for snapshot, state in restores for pair in zip(snapshot.tolist(), state.tolist(), strict=True)]

    def finish(self, slot: int) -> Sequence:
        self._publish_answer(slot)
        sequence = self.slots.vacate(slot)
        self._forecast.record(len(sequence.tokens), sequence.row.request.max_tokens)
        return sequence

    def drop(self, rows: set[Row]) -> None:
        """Forget rows, whether they run or wait."""
        for row in rows:
            self._vacate(row.sequences)
            if self._takes_snapshots and row.started_at is None:
                self._prefixes.stop_expecting(row.page_digests)
        self._waiting = deque(cohort for cohort in self._waiting if cohort[0].row not in rows)
        self.num_waiting = sum(map(len, self._waiting))

    def _schedule_decoding(self, drafting: Drafting | None) -> Indices:
        slots = self.slots
        while True:
            decoding = slots.ready_to_decode(drafting is not None)
            if drafting and drafting.by_halves:  # a row's beams stay together
                decoding = decoding[
                    (2 * np.arange(len(decoding)) < len(slots.sequences)) | slots.options["is_beam"][decoding]
                ]
            growing = decoding[slots.num_scheduled[decoding] == slots.num_pages[decoding] * PAGE_TOKENS]
            if self._can_grow(growing):
                break
            self._preempt(slots.sequences[int(slots.ticket.argmax())])
        slots.add_page(growing)
        slots.num_scheduled[decoding] += 1
        return decoding

    def _schedule_drafts(self, decoding: Indices, drafts: Drafts) -> int:
        """The likeliest that fit in the step, the answer and the free pages. Returns their number."""
        slots, room = self.slots, self.policy.max_batch_tokens - len(decoding)
        scheduled, (_, depth) = slots.num_scheduled[decoding], drafts.tokens.shape
        limits = slots.num_prompt[decoding] + slots.max_tokens[decoding] - scheduled - 1
        limits[slots.options["is_beam"][decoding]] = 0
        chances = np.where(np.arange(depth) < limits[:, None], drafts.chances, 0).ravel()
        chosen = np.flatnonzero(chances)
        if len(chosen) > room:
            chosen = chosen[np.argpartition(-chances[chosen], room)[:room]]
        counts = np.bincount(chosen // depth, minlength=len(decoding))
        spare = slots.num_pages[decoding] * PAGE_TOKENS - scheduled
        if self._can_grow(growing := decoding[counts > spare]):
            slots.add_page(growing)
        else:
            counts = np.minimum(counts, spare)
        slots.num_drafts[decoding], slots.drafts[decoding, :depth] = counts, drafts.tokens
        self.counters["draft_tokens"] += (num_drafts := int(counts.sum()))
        return num_drafts

    def _can_grow(self, slots: Indices) -> bool:
        return len(slots) * (1 + len(self._layout.window_tables)) <= self._pool.num_free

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

    def _pace(self) -> int:
        """The tokens that this step should have.

        Where a full batch leaves a step's tokens free, prompts go in no faster than keeps it full: a prompt's worth for
        each answer's worth. Every step then carries some, and sequences start at different times.
        """
        slots, policy, running = self.slots, self.policy, np.flatnonzero(self.slots.ticket)
        if not (policy.free_tokens and policy.chunked_prefill and len(running)):
            return policy.max_batch_tokens
        answer_tokens = self._forecast.answer_tokens(slots.max_tokens[running]).mean()
        prompt_tokens = np.maximum(slots.num_prompt[running] - slots.num_borrowed[running] * PAGE_TOKENS, 0).mean()
        half_grown, grown = (
            self._layout.own_pages(math.ceil((prompt_tokens + answer_tokens * share) / PAGE_TOKENS))
            for share in (0.5, 1)
        )
        full_batch = min(len(slots.ticket), self._pool.capacity / half_grown)
        if full_batch >= policy.free_tokens:
            return policy.max_batch_tokens
        pace = len(running) + full_batch * prompt_tokens / answer_tokens
        # There is no call to hold rows back if all fit at once, or if answers end at different times by themselves.
        all_fit = len(running) + self.num_waiting <= min(len(slots.ticket), self._pool.capacity / grown)
        if all_fit or answer_tokens < 0.95 * slots.max_tokens[running].mean():
            pace = max(pace, policy.free_tokens)
        num_tiles = max(2, math.ceil(pace / PRODUCT_TILE_TOKENS))
        return min(policy.max_batch_tokens, num_tiles * PRODUCT_TILE_TOKENS)

    def _admit(self, spare_pages: Doubles, room: int) -> Doubles | None:
        """Start as much of the next cohort as fits, and return the pages that this takes or reserves."""
        cohort, layout = self._waiting[0], self._layout
        row, num_generated = cohort[0].row, len(cohort[0].tokens)
        num_prompt = len(row.request.input_ids)
        length = num_prompt + num_generated
        reusable = row.first_logits if row.needs_prompt_scores else length - 1  # the cache holds no logits
        digests = row.page_digests[: reusable // PAGE_TOKENS] if self.policy.prefix_reuse else []
        prefix = self._prefixes.find(digests)
        num_cached, num_full = len(prefix.main), length // PAGE_TOKENS
        if not self.policy.chunked_prefill and not num_generated and length - num_cached * PAGE_TOKENS > room:
            return None

        idle_pages = sum(int(np.count_nonzero(self._pool.holders[pages] == 0)) for pages in prefix)
        common_pages = idle_pages + num_full - num_cached + int(layout.window_pages(num_full - num_cached))
        own_pages = self._forecast.own_pages(num_prompt, num_generated, row.request.max_tokens)
        spare_pages[0] = min(spare_pages[0], self._pool.num_free)
        fitting = ((spare_pages - common_pages) / np.maximum(own_pages, 1e-6)).min()
        count = min(len(cohort), self.slots.num_free, math.floor(fitting))
        fewest = len(cohort) if row.is_beam_search else 1
        if (count < fewest and self.slots.sequences) or self._would_waste_a_tile(spare_pages.min()):
            return None
        count = max(count, fewest)

        self._prefilling, cohort[:] = cohort[:count], cohort[count:]
        if not cohort:
            self._waiting.popleft()
        self.num_waiting -= count
        self._start(row, prefix, digests)
        return common_pages + count * own_pages

    def _start(self, row: Row, prefix: Prefix, digests: list[bytes]) -> None:
        start, is_new = len(prefix.main) * PAGE_TOKENS, row.started_at is None
        if is_new:
            row.started_at, row.num_reused_tokens = time.monotonic(), start
        if self._takes_snapshots:
            if is_new:
                self._prefixes.stop_expecting(row.page_digests)
            # The step ends at a snapshot, which wastes its free tokens.
            least_saving = max(self.policy.free_tokens, _LEAST_SNAPSHOT_SAVING)
            self._snapshot_positions = self._prefixes.plan_snapshots(digests, start, least_saving)
        self._pool.hold(prefix.snapshot)
        slots = self.slots.occupy(self._prefilling, prefix)
        if len(prefix.snapshot):
            self._restores.append((prefix.snapshot, self.slots.state_pages(slots[0])))

    def _would_waste_a_tile(self, spare_pages: float) -> bool:
        """Whether the batch is a whole number of tiles, two or more, and spare pages would not half fill another."""
        num_tiles, rest = divmod(len(self.slots.sequences), PRODUCT_TILE_TOKENS)
        if num_tiles < 2 or rest or len(self.slots.sequences) < self.policy.free_tokens:
            return False
        pages_per_tile = (self._pool.capacity - spare_pages) / num_tiles
        return spare_pages < pages_per_tile / 2

    def _schedule_prefill(self, room: int) -> Prefill | None:
        """The next part of it, unless the windows have no pages for any."""
        first = self._prefilling[0]
        slots = np.array([sequence.slot for sequence in self._prefilling])
        tokens = np.concatenate([first.row.request.input_ids, first.tokens])
        start = int(self.slots.num_scheduled[slots[0]])
        end = min(len(tokens), start + room, *self._snapshot_positions[:1])
        if num_tables := len(self._layout.window_tables):
            free_pages = self._pool.num_free // num_tables - (len(slots) - 1) * bool(len(tokens) % PAGE_TOKENS)
            if (end := min(end, (-(-start // PAGE_TOKENS) + free_pages) * PAGE_TOKENS)) <= start:
                return None
            self.slots.add_window_pages(slots[0], start, end)

        self.slots.num_scheduled[slots] = end
        self.counters["prefill_tokens"] += end - start
        self._publish(slots[0], first.row.page_digests[: end // PAGE_TOKENS], start // PAGE_TOKENS)
        if end in self._snapshot_positions[:1]:
            self._take_snapshot(slots[0], first.row.page_digests[self._snapshot_positions.pop(0) // PAGE_TOKENS - 1])
        if end == len(tokens):
            if len(slots) > 1:
                self.slots.fan_out(slots[0], slots[1:])
            self._prefilling = []
        return Prefill(first.row, slots, tokens, start, end)

    def _publish(self, slot: int, digests: list[bytes], start: int) -> None:
        """The slot's pages that have these digests, from page `start` on."""
        if self.policy.prefix_reuse and start < len(digests):
            main = self.slots.page_table[slot, start : len(digests)]
            self._prefixes.publish(digests[start:], main, self.slots.window_pages(slot, start, len(digests)))

    def _publish_answer(self, slot: int) -> None:
        """A later turn of the same chat begins with it."""
        row = self.slots.sequences[slot].row
        if self.policy.prefix_reuse and not row.is_beam_search:
            tokens = np.concatenate([row.request.input_ids, self.slots.generated(slot)])[
                : self.slots.num_scheduled[slot]
            ]
            self._publish(slot, page_digests(tokens, row.page_digests), len(row.page_digests))

    def _take_snapshot(self, slot: int, digest: bytes) -> None:
        if self._pool.num_free >= self._layout.state_pages:
            pages = self._pool.allocate(self._layout.state_pages)
            self.slots.copy_pages(self.slots.state_pages(slot), pages)
            self._prefixes.publish_snapshot(digest, pages)
            self._pool.release(pages)
            self.counters["snapshots"] += 1
