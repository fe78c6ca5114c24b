"""Chooses each step's work: a token for every sequence that is decoding, then as much prefill as fits."""

import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from tokenmill.executors.builtin.scheduling.admission import Admission
from tokenmill.executors.builtin.scheduling.drafts import Drafting, schedule_drafts
from tokenmill.executors.builtin.scheduling.forecast import Forecast
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pace import paced_tokens
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.prefixes import Prefix, PrefixCache, page_digests
from tokenmill.executors.builtin.scheduling.rows import Row, Sequence
from tokenmill.executors.builtin.scheduling.slots import Slots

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

    def schedule(self, drafting: Drafting | None = None) -> tuple[Indices, list[Prefill]]:
        """The slots that decode and the prefills. All of it now counts as scheduled."""
        if self._layout.window_tables:
            self.slots.slide_windows()
        decoding = self._schedule_decoding(drafting)
        num_tokens = len(decoding)
        if drafting and num_tokens:
            room = self.policy.max_batch_tokens - num_tokens
            num_drafts = schedule_drafts(self.slots, decoding, drafting.propose(decoding), room)
            self.counters["draft_tokens"] += num_drafts
            num_tokens += num_drafts
        # Drafts take the free tokens that a pace would fill.
        return decoding, self._schedule_prefills(num_tokens, is_paced=self.policy.chunked_prefill and not drafting)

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

    def redo_without_drafts(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        sequence.takes_drafts = False
        self._preempt(sequence)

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
            if slots.can_add_page(growing):
                break
            self._preempt(slots.sequences[int(slots.ticket.argmax())])
        slots.add_page(growing)
        slots.num_scheduled[decoding] += 1
        return decoding

    def _preempt(self, victim: Sequence) -> None:
        """Its token in flight is lost, and drawn again later from the same noise. A beam search starts over."""
        row = victim.row
        cohort = row.sequences if row.is_beam_search else self._prefilling if victim in self._prefilling else [victim]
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

    def _schedule_prefills(self, num_taken: int, is_paced: bool) -> list[Prefill]:
        slots, policy, prefills, admission = self.slots, self.policy, list[Prefill](), None
        if self._waiting and slots.num_free:
            admission = Admission(slots, self._forecast, self._waiting[0][0].row, policy.free_tokens)
        elif not self._prefilling:
            return prefills
        pace = paced_tokens(slots, self._forecast, self.num_waiting, policy.free_tokens) if is_paced else None
        room = min(policy.max_batch_tokens, pace or policy.max_batch_tokens) - num_taken
        while room > 0 and (self._prefilling or (admission and self._waiting and self._admit(admission, room))):
            if prefill := self._schedule_prefill(room):
                prefills.append(prefill)
                room -= prefill.end - prefill.start
            if self._prefilling:
                break
        return prefills

    def _admit(self, admission: Admission, room: int) -> bool:
        """Start as much of the next cohort as fits, and return whether any did."""
        cohort = self._waiting[0]
        row, num_generated = cohort[0].row, len(cohort[0].tokens)
        length = len(row.request.input_ids) + num_generated
        reusable = row.first_logits if row.needs_prompt_scores else length - 1  # the cache holds no logits
        digests = row.page_digests[: reusable // PAGE_TOKENS] if self.policy.prefix_reuse else []
        prefix = self._prefixes.find(digests)
        if not self.policy.chunked_prefill and not num_generated and length - len(prefix.main) * PAGE_TOKENS > room:
            return False
        if not (count := admission.admit(cohort, prefix)):
            return False
        self._prefilling, cohort[:] = cohort[:count], cohort[count:]
        if not cohort:
            self._waiting.popleft()
        self.num_waiting -= count
        self._start(row, prefix, digests)
        return True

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
            self._prefixes.publish(digests[start:], self.slots.page_table[slot, start : len(digests)])
            if self._layout.window_tables:
                self._prefixes.publish_windows(digests, self.slots.window_pages(slot, start, len(digests)))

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
