"""How fast prompts go in, where steps that decode have tokens to spare."""

import math

import numpy as np

from tokenmill.executors.builtin.scheduling.forecast import Forecast
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.slots import Slots

PRODUCT_TILE_TOKENS = 128  # a GPU's matrix product costs as much for a part of this many tokens as for all


def paced_tokens(slots: Slots, forecast: Forecast, num_waiting: int, free_tokens: int) -> int | None:
    """The tokens that the next step should have, or None for as many as fit.

    Where a full batch leaves a step's tokens free, prompts go in no faster than keeps it full: a prompt's worth for
    each answer's worth. Every step then carries some, and sequences start at different times.
    """
    if not (free_tokens and slots.sequences):
        return None
    running, num_slots, num_pages = np.flatnonzero(slots.ticket), len(slots.ticket), slots.pool.capacity
    answer_tokens = forecast.answer_tokens(slots.max_tokens[running]).mean()
    prompt_tokens = np.maximum(slots.num_prompt[running] - slots.num_borrowed[running] * PAGE_TOKENS, 0).mean()
    half_grown, grown = (
        slots.layout.own_pages(math.ceil((prompt_tokens + answer_tokens * share) / PAGE_TOKENS)) for share in (0.5, 1)
    )
    full_batch = min(num_slots, num_pages / half_grown)
    if full_batch >= free_tokens:
        return None
    pace = len(running) + full_batch * prompt_tokens / answer_tokens
    # There is no call to hold rows back if all fit at once, or if answers end at different times by themselves.
    all_fit = len(running) + num_waiting <= min(num_slots, num_pages / grown)
    if all_fit or answer_tokens < 0.95 * slots.max_tokens[running].mean():
        pace = max(pace, free_tokens)
    return max(2, math.ceil(pace / PRODUCT_TILE_TOKENS)) * PRODUCT_TILE_TOKENS
