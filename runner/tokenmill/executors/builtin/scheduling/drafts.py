"""What a drafter proposes, and how much of it a step verifies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.slots import Slots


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


def schedule_drafts(slots: Slots, decoding: Indices, drafts: Drafts, room: int) -> int:
    """The likeliest that fit in the step's room, the answer and the free pages. Returns their number."""
    scheduled, (_, depth) = slots.num_scheduled[decoding], drafts.tokens.shape
    limits = slots.num_prompt[decoding] + slots.max_tokens[decoding] - scheduled - 1
    limits[slots.options["is_beam"][decoding]] = 0
    chances = np.where(np.arange(depth) < limits[:, None], drafts.chances, 0).ravel()
    chosen = np.flatnonzero(chances)
    if len(chosen) > room:
        chosen = chosen[np.argpartition(-chances[chosen], room)[:room]]
    counts = np.bincount(chosen // depth, minlength=len(decoding))
    spare = slots.num_pages[decoding] * PAGE_TOKENS - scheduled
    if slots.can_add_page(growing := decoding[counts > spare]):
        slots.add_page(growing)
    else:
        counts = np.minimum(counts, spare)
    slots.num_drafts[decoding], slots.drafts[decoding, :depth] = counts, drafts.tokens
    return int(counts.sum())
