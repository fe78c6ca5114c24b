"""How many pages will be spare in the steps ahead, as the running sequences grow and end.

Sequences that start at different times are on average half grown, so counting on those that end leaves room for more
than reserving each one's final size would.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.executors.builtin.scheduling.slots import Slots

Doubles = NDArray[np.float64]

_MEMORY = 2048  # answers, after which older ones count half
_NEVER = 2**30
# Spans of steps from now, each a fifth longer than the one before.
_SPAN_STARTS = np.unique(np.append(0, 1.2 ** np.arange(72)).astype(np.int32)) * PAGE_TOKENS


class Forecast:
    """In each span, a sequence counts with its size at the end, times the chance that it still runs at the start.

    That chance is the Kaplan-Meier estimate from the answers so far. A cautious forecast counts on no sequence ending,
    and on drafts that reach as far past a window as they can.
    """

    def __init__(self, slots: Slots, is_cautious: bool) -> None:
        self._slots, self._layout, self._is_cautious = slots, slots.layout, is_cautious
        self._num_drafts = slots.layout.max_drafts if is_cautious else 0
        # By an answer's length in pages: those that ended there, and of them those that stopped by themselves.
        self._ended, self._stopped = np.zeros((2, slots.layout.main_columns + 1))
        self._num_recorded = 0
        self._estimate(np.zeros(0, np.int32), 0)

    def record(self, num_tokens: int, max_tokens: int) -> None:
        self._ended[num_tokens // PAGE_TOKENS] += 1
        self._stopped[num_tokens // PAGE_TOKENS] += num_tokens < max_tokens
        self._num_recorded += 1
        if self._num_recorded % _MEMORY == 0:
            self._ended /= 2
            self._stopped /= 2

    def spare_pages(self, max_tokens: int) -> Doubles:
        """For each span up to the end of an answer of this length. The other methods go by the last call."""
        slots, layout, running = self._slots, self._layout, np.flatnonzero(self._slots.ticket)
        num_generated, limits = slots.num_generated[running], slots.max_tokens[running]
        self._estimate(num_generated, max(max_tokens, int(limits.max(initial=0))))
        main, borrowed = slots.num_pages[running], slots.num_borrowed[running]
        chances, lengths = self._outlook(num_generated[:, None], limits[:, None])
        later = pages_for(slots.num_prompt[running, None], lengths)
        held, growth = main + layout.state_pages, np.maximum(later - main[:, None], 0)
        if num_tables := len(layout.window_tables):
            computed, first = -(-slots.num_scheduled[running] // PAGE_TOKENS), slots.window_start[running]
            held = held + (computed - first) * num_tables
            own = np.maximum(computed - np.maximum(borrowed, first), 0) * num_tables
            growth += np.maximum(layout.window_pages(later - borrowed[:, None], self._num_drafts) - own[:, None], 0)
        used = slots.pool.capacity - slots.pool.num_free
        # A shared page is freed only by the last of its holders, so each counts for a share.
        freed = used / max(held.sum(), 1) * (held @ (1 - chances))
        return np.asarray(slots.pool.num_free + freed - (chances * growth).sum(0))

    def own_pages(self, num_prompt: int, num_generated: int, max_tokens: int) -> Doubles:
        """For each span, what a new sequence takes besides the full pages that it starts with."""
        chances, lengths = self._outlook_of_one(num_generated, max_tokens)
        main = pages_for(num_prompt, lengths) - (num_prompt + num_generated) // PAGE_TOKENS
        others = self._layout.window_pages(main, self._num_drafts) + self._layout.state_pages
        return np.asarray(chances * (main + others))

    def answer_tokens(self, max_tokens: Ints) -> Doubles:
        """The mean length of answers with these limits."""
        by_pages = np.append(0, self._survival.cumsum()) * PAGE_TOKENS
        return np.asarray(np.interp(max_tokens / PAGE_TOKENS, np.arange(len(by_pages)), by_pages)).clip(1)

    def _estimate(self, num_generated: Ints, longest: int) -> None:
        count = min(longest // PAGE_TOKENS + 1, len(self._ended))
        seen = self._ended[:count] + np.bincount(num_generated // PAGE_TOKENS, minlength=count)
        reached = seen[::-1].cumsum()[::-1] + self._ended[count:].sum()
        # At a length that few answers have reached, they are taken to stop as often as they do over all lengths.
        usual_rate = self._stopped[:count].sum() / (reached.sum() + 1)
        rates = (self._stopped[:count] + usual_rate) / (reached + 1)
        self._survival = np.append(1, np.cumprod(1 - rates)).clip(1e-300)
        self._starts = _SPAN_STARTS[: 1 if self._is_cautious else np.searchsorted(_SPAN_STARTS, longest, "right")]
        self._ends = np.append(self._starts[1:], _NEVER)
        self._outlook_of_one = functools.cache(self._outlook)  # most rows that start together have the same

    def _outlook(self, num_generated: Ints | int, max_tokens: Ints | int) -> tuple[Doubles, Ints]:
        """[..., span]: the chance of running at its start, and the answer's length at its end."""
        at_start = num_generated + self._starts
        chances = self._survival.take(at_start // PAGE_TOKENS, mode="clip")
        chances = chances / chances[..., :1] * (at_start <= max_tokens + 1)  # its pages go a step or two later
        return chances, np.minimum(num_generated + self._ends, max_tokens)


def pages_for(num_prompt: Ints | int, num_output: Ints | int) -> Ints:
    """In the main table. An answer's last token is never fed back, so it takes no room."""
    return np.asarray((num_prompt + np.maximum(num_output - 1, 0) + PAGE_TOKENS - 1) // PAGE_TOKENS)
