"""What a drafter proposes, and how much of it a step verifies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.slots import Slots


class Drafts(NamedTuple):
    """[sequence, draft]. Each sequence's are a tree, likeliest first, so that any number of the first are one too."""

    tokens: Ints
    chances: NDArray[np.float64]
    """That a draft is right, and its ancestors too; 0 where there is none."""
    parents: Indices | None = None
    """The draft that each follows, or -1 for the sequence's last token. None for a chain."""


class Drafting(NamedTuple):
    """A step that drafts takes only sequences with no token in flight."""

    propose: Callable[[Indices], Drafts]
    by_halves: bool = False
    """It takes half of them, so that the device has the other half to work on while the host records these."""


def schedule_drafts(slots: Slots, decoding: Indices, drafts: Drafts, room: int) -> int:
    """The likeliest that fit in the step's room and the free pages. Returns their number.

    They take no more places than the rest of the answer could, so a sequence never outgrows its main table.
    """
    scheduled, nths = slots.num_scheduled[decoding], np.arange(drafts.tokens.shape[1])
    limits = slots.num_prompt[decoding] + slots.max_tokens[decoding] - scheduled - 1
    limits *= slots.options["takes_drafts"][decoding]
    chances = np.where(nths < limits[:, None], drafts.chances, 0).ravel()
    chosen = np.flatnonzero(chances)
    if len(chosen) > room:
        chosen = chosen[np.argpartition(-chances[chosen], room)[:room]]
    counts = np.bincount(chosen // len(nths), minlength=len(decoding))
    spare = slots.num_pages[decoding] * PAGE_TOKENS - scheduled
    while (is_short := counts > spare).any() and slots.can_add_page(growing := decoding[is_short]):
        slots.add_page(growing)
        spare[is_short] += PAGE_TOKENS
    slots.num_drafts[decoding] = counts = np.minimum(counts, spare)
    slots.drafts[decoding, : len(nths)] = drafts.tokens
    slots.draft_gaps[decoding, : len(nths)] = 1 if drafts.parents is None else nths - drafts.parents
    return int(counts.sum())
