"""Seeded random workloads through the scheduler and the page allocator, on a device that only remembers tokens."""

from unittest import mock

import numpy as np
import pytest

from support.speculation import guess
from tokenmill.executors.batches import Request
from tokenmill.executors.builtin.scheduling.drafts import Drafting, Drafts
from tokenmill.executors.builtin.scheduling.forecast import Forecast
from tokenmill.executors.builtin.scheduling.layout import MAX_TREE_DRAFTS, PAGE_TOKENS, KvNeed, StateNeed, lay_out
from tokenmill.executors.builtin.scheduling.pages import SCRATCH_PAGE, PagePool
from tokenmill.executors.builtin.scheduling.prefixes import page_digests
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.scheduler import Policy, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import build_step
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, decoding_tiles
from tokenmill.job.sampling import Sampling

PAGES_PER_SLOT = 12
FULL, SLIDING, STATE = KvNeed(1, 1, 64, 64, 4), KvNeed(1, 1, 64, 64, 4, window=20), StateNeed(1, 1, 16, 4)
MODELS = {"full": [FULL], "windows": [SLIDING, SLIDING, FULL], "state": [STATE, FULL]}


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
    """Pages hold token ids, and a state is a hash of them. A token's line is the context that it sees."""

    def __init__(self, layout, num_pages, num_slots):
        self.layout, self.cache = layout, np.full((num_pages, PAGE_TOKENS), -1)
        self.table = np.zeros((num_slots, layout.columns), int)
        self.last_tokens = np.zeros(num_slots, int)

    def forward(self, step):
        places, skipped = step.branches or (step.positions, np.zeros((len(step.positions), 2), np.int32))
        layout, (page_numbers, offsets) = self.layout, np.divmod(places, PAGE_TOKENS)
        visible = [
            np.flatnonzero([not bits >> back & 1 for back in range(place, -1, -1)]) if bits else np.arange(place + 1)
            for place, bits in zip(places.tolist(), skipped.view(np.int64)[:, 0].tolist(), strict=True)
        ]
        assert [len(seen) - 1 for seen in visible] == step.positions.tolist()
        self.table.flat[step.table_cells] = step.table_pages
        ids = [int(self.last_tokens[-1 - i] if i < 0 else i) for i in step.input_ids]
        columns = [page_numbers, *(table.columns(page_numbers) for table in layout.window_tables)]
        locations = self.table[step.slots, columns] * PAGE_TOKENS + offsets
        assert len(set(locations.flat)) == locations.size
        self.cache.flat[locations] = ids
        contexts = [[] for _ in ids]
        for first, count, slot, start, end in np.vstack([step.shared_tiles, step.decode_tiles, step.prefill_tiles]):
            cached = self.cache[self.table[slot, : layout.main_columns]].ravel()
            for token in range(first, first + count):
                contexts[token] += cached[visible[token][start:end]].tolist()
        for context, seen, slot in zip(contexts, visible, step.slots, strict=True):
            self.check_other_caches(context, seen[-layout.window :], self.table[slot])
        return [contexts[token] for token in step.kept]

    def check_other_caches(self, context, seen, line):
        for table in self.layout.window_tables:
            window = self.cache[line[table.columns(seen // PAGE_TOKENS)], seen % PAGE_TOKENS]
            assert window.tolist() == context[-self.layout.window :]
        if len(state := line[self.layout.state_columns]):
            kept = self.layout.max_drafts + 1  # the latest states, so that it can go back to before a wrong draft
            assert (
                len(context) == 1 or (self.cache[state, (len(context) - 1) % kept] == hash(tuple(context[:-1]))).all()
            )
            self.cache[state, len(context) % kept] = hash(tuple(context))

    def copy(self, copies):
        sources, targets = np.array(copies, int).reshape(-1, 2).T
        assert not {*sources} & {*targets}
        self.cache[targets] = self.cache[sources]

    def move(self, moves):
        for sources, targets in zip(*moves, strict=True) if moves is not None else ():
            self.cache.flat[targets] = self.cache.flat[sources]


def audit(slots):
    pool, others = slots.pool, slots.page_table[:, slots.layout.main_columns :]
    mapped = [page for slot in slots.sequences for page in slots.page_table[slot, : slots.num_pages[slot]]]
    assert SCRATCH_PAGE not in mapped
    mapped += others[others != SCRATCH_PAGE].tolist()
    assert np.array_equal(pool.holders, np.bincount(np.array(mapped, int), minlength=len(pool.holders)))
    assert pool.num_free == pool.capacity - len(set(mapped))


def random_rows(random, most_samples):
    prefixes = [random.integers(3, 50, length) for length in (0, 16, 70, 100)]
    for number in range(40):
        prefix = prefixes[number // 10]
        prompt = np.append(prefix, random.integers(3, 50, random.choice([0, 1, 16, 25]) or int(number < 10)))
        sampling = Sampling(n=int(random.choice([1, 1, 3, most_samples])), temperature=1)
        yield Row(
            Request(
                number, prompt.astype(np.int32), int(random.choice([1, 2, 17, 60], p=[0.05, 0.05, 0.1, 0.8])), sampling
            )
        )


def propose(slots, decoding, random):
    rests = [
        expected_answer(slots.sequences[slot].row.request, int(slots.seed[slot]))[slots.num_generated[slot] :]
        for slot in decoding
    ]
    return guess(random, rests, slots.layout.max_drafts, can_branch=not slots.layout.state_pages)


def record(scheduler, readout, tokens):
    """Yields the sequences that finish."""
    slots, nodes, successors = scheduler.slots, readout.nodes, readout.nodes.successors(tokens)
    for entry in np.flatnonzero(nodes.nths == 0):
        slot, ticket = readout.slots[[entry]], readout.tickets[entry]
        while slots.ticket[slot] == ticket:
            slots.num_drafts[slot] = 0
            slots.add_token(slot, tokens[[entry]])
            request = slots.sequences[slot[0]].row.request
            if stops(request, tokens[entry]) or slots.num_generated[slot] == request.max_tokens:
                yield scheduler.finish(slot[0])
            elif entry := successors[entry]:
                slots.accept_drafts(slot, (nodes.nths - nodes.depths)[[entry]])
                scheduler.counters["accepted_draft_tokens"] += 1
            else:
                break


def simulate(needs, seed):
    random = np.random.default_rng(seed)
    num_slots = (2, 9, 64)[seed % 3]
    max_batch_tokens = num_slots + int(random.choice([1, 40, 300]))
    policy = Policy(max_batch_tokens, prefix_reuse=seed % 4 > 0, optimistic=seed % 5 != 4, free_tokens=seed % 2 * 64)
    layout = lay_out(needs, PAGES_PER_SLOT * PAGE_TOKENS, policy.max_batch_tokens, MAX_TREE_DRAFTS)
    num_pages = layout.pages_alone(PAGES_PER_SLOT) * (1, 2, 20)[seed // 3 % 3] + 1
    slots = Slots(num_slots, layout, PagePool(num_pages))
    scheduler, device = Scheduler(slots, policy), TokenDevice(layout, num_pages, num_slots)
    rows = list(random_rows(random, 30 if num_pages > 200 and num_slots > 9 else 8))
    unfinished = {sequence for row in rows for sequence in row.sequences}
    for row in rows:
        scheduler.add(row)

    in_flight = None
    while unfinished:
        is_drafting = seed % 3 == 1 and random.random() < 0.8
        drafting = Drafting(lambda decoding: propose(slots, decoding, random), by_halves=random.random() < 0.5)
        decoding, prefills = scheduler.schedule(drafting if is_drafting else None)
        assert len(decoding) or prefills or len(in_flight[1]), "the queue has stalled"
        device.copy(scheduler.take_restores())
        step, readout = build_step(slots, decoding, prefills, TileSizes(shared=16, prefill=8))
        assert len(step.input_ids) <= policy.max_batch_tokens
        lines = device.forward(step) if len(step.input_ids) else []
        scheduler.counters["shared_tiles"] += len(step.shared_tiles)
        device.copy(slots.take_page_copies())

        for sequence in record(scheduler, *in_flight) if in_flight else ():
            assert sequence.tokens.tolist() == expected_answer(sequence.row.request, sequence.seed)
            unfinished.remove(sequence)
        device.move(moves := slots.take_moves())
        scheduler.counters["moves"] += moves is not None
        seeds = slots.seed[readout.slots].tolist()
        tokens = np.array([next_token(lines[line], own) for line, own in zip(readout.lines, seeds, strict=True)], int)
        device.last_tokens[readout.slots], in_flight = tokens, (readout, tokens)
        if random.random() < 0.005:
            cancelled = rows[random.integers(len(rows))]
            scheduler.drop({cancelled})
            unfinished -= set(cancelled.sequences)
        audit(slots)
    assert (scheduler.num_waiting, slots.pool.num_free) == (0, slots.pool.capacity)
    assert policy.optimistic or not scheduler.counters["preemptions"]
    scheduler.counters["reused_tokens"] = sum(row.num_reused_tokens for row in rows)
    return scheduler.counters


@pytest.mark.parametrize("seeds", [(13, 17), pytest.param(range(60), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("model", MODELS)
def test_every_sequence_sees_its_own_context_whatever_is_shared_preempted_or_cancelled(model, seeds):
    counters = [simulate(MODELS[model], seed) for seed in seeds]
    for name in ("preemptions", "shared_tiles", "reused_tokens", "accepted_draft_tokens"):
        assert sum(counter[name] for counter in counters) > len(seeds), name
    assert sum(counter["moves"] for counter in counters) > len(seeds) or model == "state"


def steps_of(needs, num_pages, policy, prompt_tokens, max_tokens, count, drafting=None):
    """For each step of rows that run to `max_tokens`: the sequences that decode, and the prompt tokens."""
    slots = Slots(64, lay_out(needs, 4096, policy.max_batch_tokens), PagePool(num_pages))
    scheduler, steps = Scheduler(slots, policy), []
    for row, length in enumerate(np.resize(prompt_tokens, count)):
        scheduler.add(Row(Request(row, np.full(length, row, np.int32), max_tokens, Sampling())))
    while scheduler.num_waiting or slots.sequences:
        decoding, prefills = scheduler.schedule(drafting)
        slots.num_drafts[decoding] = 0  # all were wrong
        steps.append((len(decoding), sum(prefill.end - prefill.start for prefill in prefills)))
        drawing = np.array([*decoding, *(prefill.slots[0] for prefill in prefills if prefill.is_last)], int)
        slots.add_token(drawing, drawing)
        for slot in drawing[slots.num_generated[drawing] == max_tokens].tolist():
            scheduler.finish(slot)
    assert not scheduler.counters["preemptions"]
    return np.array(steps)


def test_pages_behind_a_window_make_room_for_more_sequences():
    num_pages = 8 * (20 + 2 * 3) + 8  # a full page for each 16 tokens, and two windows of 3
    assert steps_of(MODELS["windows"], num_pages, Policy(64), 256, 64, 16)[:, 0].max() == 8


def test_drafts_make_a_cautious_scheduler_preempt_nothing():
    """The first row's reach into a window's next page before its oldest can go, when the second needs one too."""
    drafting = Drafting(lambda slots: Drafts(np.zeros((len(slots), 7), np.int32), np.outer(slots == 0, np.ones(7))))
    needs = [SLIDING._replace(window=32)] * 3 + [FULL]
    for num_pages, at_once in [(1 + 2 * (6 + 3 * 3), 1), (1 + 2 * (6 + 3 * 4), 2)]:
        assert steps_of(needs, num_pages, Policy(64, optimistic=False), [1, 4], 84, 2, drafting)[:, 0].max() == at_once


def test_prompts_ride_in_the_free_tokens_of_steps_that_decode():
    at_once, spread = (steps_of([FULL], 400, Policy(4096, free_tokens=free), 512, 32, 100) for free in (0, 256))
    assert np.maximum(spread.sum(1), 256).sum() < 0.75 * np.maximum(at_once.sum(1), 256).sum()
    scoring = steps_of([FULL], 400, Policy(4096, free_tokens=128), 512, 1, 60)
    assert np.median(scoring[:, 1]) == 4096


def test_sequences_that_start_at_different_times_fit_in_fewer_pages_than_their_final_sizes():
    cautious, hopeful = (
        steps_of([FULL], 480, Policy(4096, optimistic=optimistic, free_tokens=512), 256, 64, 200)
        for optimistic in (False, True)
    )
    assert cautious[:, 0].max() == 479 // 20 < hopeful[:, 0].max()


def test_steps_with_no_free_slot_make_no_forecast():
    with mock.patch.object(Forecast, "spare_pages", autospec=True, side_effect=Forecast.spare_pages) as forecast:
        steps = steps_of([FULL], 4000, Policy(4096), 16, 50, 128)
    assert (len(steps), forecast.call_count) == (100, 2)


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
