"""Chats on a simulated engine, whose cache evicts the least recently used and is too small for them all."""

import random
from collections import OrderedDict, deque

from tokenmill.rollout.admission import Admission

TURNS, CACHE_TOKENS, BATCH = 4, 100_000, 400


def prefill_over_least(num_rows, told_tokens):
    """A step answers the oldest eighth of the running calls. Their next turns come one step later."""
    rng, admission = random.Random(0), Admission()
    lengths = [rng.randrange(128, 384) for _ in range(num_rows)]
    waiting, running, answered, idle = deque(), deque(), [], OrderedDict()
    prefilled = started = 0

    def size(call):
        return lengths[call[0]] * call[1]

    while started < num_rows or waiting or running or answered or admission.num_held_rows:
        for row, turn in answered:
            admission.release(row)
            if turn < TURNS:
                admission.add(row, (row, turn + 1), is_first=False)
            else:
                admission.note_ended_row(size((row, turn)))
        while started < num_rows and len(waiting) + admission.num_held_rows < BATCH // 4:
            admission.add(started, (started, 1), is_first=True)
            started += 1
        while calls := admission.take(told_tokens, 16):
            waiting += calls
            for call in calls:
                admission.note_call(size(call) if call[1] > 1 else 0)
        answered = [running.popleft() for _ in range(-(-len(running) // 8))]
        idle.update((call[0], size(call)) for call in answered)
        used = sum(map(size, running))
        while waiting and len(running) < BATCH and used + size(waiting[0]) <= CACHE_TOKENS:
            running.append(call := waiting.popleft())
            prefilled, used = prefilled + size(call) - idle.pop(call[0], 0), used + size(call)
            while used + sum(idle.values()) > CACHE_TOKENS:
                idle.popitem(last=False)
    return prefilled / (TURNS * sum(lengths))


def test_later_turns_find_their_prefix():
    assert prefill_over_least(3000, CACHE_TOKENS) < 1.1
    assert prefill_over_least(3000, told_tokens=10**12) > 2


def test_nothing_is_held_back_where_no_call_continues_another():
    admission = Admission()
    for row in range(1000):
        admission.add(row, row, is_first=True)
        admission.note_call(0)
    assert admission.take(cache_tokens=10, most_calls=1000) == list(range(1000))
