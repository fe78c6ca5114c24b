"""Keeps no more conversations in the engine than its KV cache holds, so that a later turn still finds its prefix."""

import math
from collections import Counter, OrderedDict
from typing import Generic, TypeVar

Item = TypeVar("Item")

_USABLE_CACHE = 0.85  # the rest is for pages that are partly full, and for rows that are longer than the mean
_SHORTEST_MEMORY = 16


class Admission(Generic[Item]):
    """Holds calls back while the engine has its fill of rows.

    A row's context is the length of a call that continues its last one. Where no call does, nothing is held back.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[int, list[Item]] = OrderedDict()
        self._admitted: Counter[int] = Counter()
        self._context_of_calls = self._context_of_rows = 0.0

    @property
    def num_held_rows(self) -> int:
        return len(self._held)

    @property
    def num_admitted_rows(self) -> int:
        return len(self._admitted)

    def add(self, row: int, call: Item, *, is_first: bool) -> None:
        """New rows go last. The row that was answered last goes first, as its prefix is the likeliest to be cached."""
        self._held.setdefault(row, []).append(call)
        if not is_first:
            self._held.move_to_end(row, last=False)

    def take(self, cache_tokens: int, most_calls: int) -> list[Item]:
        """The calls to submit now. Each keeps its row admitted until it is released."""
        context = max(self._context_of_calls, self._context_of_rows)
        most_rows = _USABLE_CACHE * cache_tokens / context if context else math.inf
        calls: list[Item] = []
        while self._held and len(calls) < most_calls:
            row = next(iter(self._held))
            if len(self._admitted) - (row in self._admitted) >= most_rows:
                break
            self._admitted[row] += len(self._held[row])
            calls += self._held.pop(row)
        return calls

    def release(self, row: int) -> None:
        """Call it once the function has seen the answer, so that the row's next call finds its place still free."""
        self._admitted[row] -= 1
        if not self._admitted[row]:
            del self._admitted[row]

    def note_call(self, context: int) -> None:
        """Until rows have ended, their calls so far are all that there is to go by."""
        self._context_of_calls += (context - self._context_of_calls) * self._weight()

    def note_ended_row(self, longest_context: int) -> None:
        self._context_of_rows += (longest_context - self._context_of_rows) * self._weight()

    def _weight(self) -> float:
        """The means are over about a quarter as many as there are rows in the engine."""
        return 1 / max(_SHORTEST_MEMORY, len(self._admitted) / 4)
