"""Whether a row fits in the engine at all, and how many of its sequences may start now."""

import math

import numpy as np

from tokenmill.executors.builtin.scheduling.forecast import Forecast, pages_for
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS
from tokenmill.executors.builtin.scheduling.prefixes import Prefix
from tokenmill.executors.builtin.scheduling.rows import Row, Sequence
from tokenmill.executors.builtin.scheduling.slots import Slots


def can_hold(slots: Slots, row: Row) -> bool:
    """Whether the row could finish with the engine to itself. Samples take turns, but beams run together."""
    layout, num_prompt = slots.layout, len(row.request.input_ids)
    num_pages = int(pages_for(num_prompt, row.request.max_tokens))
    if not row.is_beam_search:
        return layout.pages_alone(num_pages) <= slots.pool.capacity
    width, num_common = len(row.sequences), num_prompt // PAGE_TOKENS
    needed = layout.pages_alone(num_common) + width * layout.own_pages(num_pages - num_common)
    return width <= len(slots.ticket) and needed <= slots.pool.capacity


class Admission:
    """One step's: it hands out the pages that are forecast to be spare for as long as `first`, the next row, runs."""

    def __init__(self, slots: Slots, forecast: Forecast, first: Row, free_tokens: int) -> None:
        self._slots, self._forecast, self._free_tokens = slots, forecast, free_tokens
        self._spare_pages = forecast.spare_pages(first.request.max_tokens)

    def admit(self, cohort: list[Sequence], prefix: Prefix) -> int:
        """How many of the cohort start from this prefix. The pages that they take or reserve are spare no more."""
        slots, pool, spare_pages = self._slots, self._slots.pool, self._spare_pages
        row, num_generated = cohort[0].row, len(cohort[0].tokens)
        num_prompt = len(row.request.input_ids)
        num_new = (num_prompt + num_generated) // PAGE_TOKENS - len(prefix.main)
        idle_pages = sum(int(np.count_nonzero(pool.holders[pages] == 0)) for pages in prefix if len(pages))
        common_pages = idle_pages + num_new + int(slots.layout.window_pages(num_new))
        own_pages = self._forecast.own_pages(num_prompt, num_generated, row.request.max_tokens)
        spare_pages[0] = min(spare_pages[0], pool.num_free)
        fitting = ((spare_pages - common_pages) / np.maximum(own_pages, 1e-6)).min()
        count = min(len(cohort), slots.num_free, math.floor(fitting))
        fewest = len(cohort) if row.is_beam_search else 1
        if (count < fewest and slots.sequences) or self._would_waste_a_tile():
            return 0
        count = max(count, fewest)
        spare_pages -= common_pages + count * own_pages
        return count

    def _would_waste_a_tile(self) -> bool:
        """Whether the batch is a whole number of tiles, two or more, and spare pages would not half fill another."""
        num_tiles, rest = divmod(len(self._slots.sequences), PRODUCT_TILE_TOKENS)
        if num_tiles < 2 or rest or len(self._slots.sequences) < self._free_tokens:
            return False
        spare_pages = float(self._spare_pages.min())
        pages_per_tile = (self._slots.pool.capacity - spare_pages) / num_tiles
        return spare_pages < pages_per_tile / 2
