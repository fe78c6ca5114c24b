"""Seeded random workloads through the scheduler and the page allocator, on a device that only remembers tokens."""

import numpy as np
import pytest

from tokenmill.executors.batches import Request
from tokenmill.executors.builtin.scheduling.pages import PAGE_TOKENS, SCRATCH_PAGE, PagePool, page_digests
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.scheduler import Policy, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import build_step
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, decoding_tiles
from tokenmill.job.sampling import Sampling

PAGES_PER_SLOT = 12


def next_token(context, seed):
    """Any wrong or missing token of the context changes it."""
    return hash((*context, seed)) % 50


def stops(request, token):
    """Short answers teach the scheduler to hope, and the long ones after them make it preempt."""
    return request.row % 10 < 8 and token < 30


def expected_answer(request, seed):
    context = request.input_ids.tolist()
    while len(context) - len(request.input_ids) < request.max_tokens:
        context.append(next_token(context, seed))
        if stops(request, context[-1]):
            break
    return context[len(request.input_ids) :]


class TokenDevice:
    """Its KV cache holds the token ids themselves, and attention returns the context that a token's tiles cover."""

    def __init__(self, num_pages, num_slots):
        self.cache = np.full((num_pages, PAGE_TOKENS), -1)
        self.table = np.zeros((num_slots, PAGES_PER_SLOT), int)
        self.last_tokens = np.zeros(num_slots, int)

    def forward(self, step):
        self.table.flat[step.table_cells] = step.table_pages
        assert len(set(step.locations)) == len(step.locations)
        self.cache.flat[step.locations] = [self.last_tokens[-1 - i] if i < 0 else i for i in step.input_ids]
        contexts = [[] for _ in step.input_ids]
        for first, count, slot, start, end in np.vstack([step.shared_tiles, step.decode_tiles, step.prefill_tiles]):
            for token in range(first, first + count):
                contexts[token] += (
                    self.cache[self.table[slot]].ravel()[start : min(end, step.positions[token] + 1)].tolist()
                )
        return [contexts[token] for token in step.kept]


def audit(slots):
    pool = slots.pool
    mapped = [page for slot in slots.sequences for page in slots.page_table[slot, : slots.num_pages[slot]]]
    assert np.array_equal(pool.holders, np.bincount(np.array(mapped, int), minlength=len(pool.holders)))
    assert SCRATCH_PAGE not in mapped
    assert pool.num_free == pool.capacity - len(set(mapped))


def random_rows(random):
    prefixes = [random.integers(3, 50, length) for length in (0, 16, 70, 100)]
    for number in range(40):
        prefix = prefixes[number // 10]
        prompt = np.append(prefix, random.integers(3, 50, random.choice([0, 1, 16, 25]) or int(number < 10)))
        sampling = Sampling(n=int(random.choice([1, 1, 3, 30])), temperature=1)
        yield Row(
            Request(
                number, prompt.astype(np.int32), int(random.choice([1, 2, 17, 60], p=[0.05, 0.05, 0.1, 0.8])), sampling
            )
        )


def simulate(seed):
    random = np.random.default_rng(seed)
    num_pages, num_slots = random.choice([PAGES_PER_SLOT + 1, 24, 120]), random.choice([2, 9, 64])
    slots = Slots(num_slots, PAGES_PER_SLOT, PagePool(num_pages))
    policy = Policy(num_slots + random.choice([1, 40, 300]), prefix_reuse=seed % 4 > 0)
    scheduler, device = Scheduler(slots, policy), TokenDevice(num_pages, num_slots)
    rows = list(random_rows(random))
    unfinished = {sequence for row in rows for sequence in row.sequences}
    for row in rows:
        scheduler.add(row)

    in_flight = []
    while unfinished:
        decoding, prefills = scheduler.schedule()
        assert len(decoding) or prefills or in_flight, "the queue has stalled"
        step, readout = build_step(slots, decoding, prefills, TileSizes(shared=16, prefill=8))
        assert len(step.input_ids) <= policy.max_batch_tokens
        lines = device.forward(step) if len(step.input_ids) else []
        scheduler.counters["shared_tiles"] += len(step.shared_tiles)
        for source, target in slots.take_page_copies():
            device.cache[target] = device.cache[source]

        for slot, ticket, token in in_flight:
            if slots.ticket[slot] == ticket:
                slots.add_token(np.array([slot]), np.array([token]))
                if (
                    stops(slots.sequences[slot].row.request, token)
                    or slots.num_generated[slot] == slots.max_tokens[slot]
                ):
                    sequence = scheduler.finish(slot)
                    assert sequence.tokens.tolist() == expected_answer(sequence.row.request, sequence.seed)
                    unfinished.remove(sequence)
        in_flight = []
        for line, slot, ticket in zip(readout.lines, readout.slots, readout.tickets, strict=True):
            device.last_tokens[slot] = next_token(lines[line], int(slots.seed[slot]))
            in_flight.append((slot, ticket, device.last_tokens[slot]))
        if random.random() < 0.005:
            cancelled = rows[random.integers(len(rows))]
            scheduler.drop({cancelled})
            unfinished -= set(cancelled.sequences)
        audit(slots)
    assert (scheduler.num_waiting, slots.pool.num_free) == (0, slots.pool.capacity)
    return scheduler.counters


def test_every_sequence_sees_its_own_context_whatever_is_shared_preempted_or_cancelled():
    counters = [simulate(seed) for seed in range(12)]
    assert sum(counter["preemptions"] for counter in counters) > 50
    assert sum(counter["shared_tiles"] for counter in counters) > 50


def test_idle_pages_are_found_until_evicted_and_the_last_go_first():
    pool, digests = PagePool(5), page_digests(np.arange(3 * PAGE_TOKENS + 5, dtype=np.int32))
    pages = np.array(pool.allocate(3))
    pool.publish(pages, digests)
    pool.release(pages)
    pool.allocate(1)
    assert pool.find(digests).tolist() == pages.tolist()
    pool.allocate(1)
    assert pool.find(digests).tolist() == pages[:2].tolist()


def test_a_page_is_named_by_all_that_comes_before_it():
    first, second = (page_digests(np.array([start, *range(2 * PAGE_TOKENS - 1)], np.int32)) for start in (1, 2))
    assert len({*first, *second}) == 4


@pytest.mark.parametrize(
    ("group_size", "group_pages", "expected"),
    [(16, 100, 110 * PAGE_TOKENS), (2, 1, 10 * PAGE_TOKENS)],
    ids=["long documents", "a long system prompt"],
)
def test_nested_prefixes_are_shared_at_the_depth_that_saves_most(group_size, group_pages, expected):
    table = np.arange(64 * 120, dtype=np.int32).reshape(64, 120)
    table[:, 10 : 10 + group_pages] = np.repeat(table[::group_size, 10 : 10 + group_pages], group_size, axis=0)
    table[:, :10] = table[0, :10]
    _, decode = decoding_tiles(table, np.arange(64), np.full(64, 1900, np.int32), tile_size=16)
    assert set(decode[:, 3]) == {expected}


def test_a_prefix_is_not_shared_where_that_would_not_pay():
    table = np.tile(np.arange(8, dtype=np.int32), (2, 1))
    shared, decode = decoding_tiles(table, np.arange(2), np.full(2, 127, np.int32), tile_size=16)
    assert (len(shared), set(decode[:, 3])) == (0, {0})
