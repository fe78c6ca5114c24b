"""How the layers' caches lie in pages of one size, so that all kinds draw on one pool.

A slot's line of the page table has three parts:

- The main table, with a page for each PAGE_TOKENS positions. A page holds them for every layer that sees them all.
- Window tables, for layers that see only recent positions: as many tables as those layers fill pages. Each is a ring,
  and a page is given back once it falls out of the window.
- State pages, a fixed number, for layers that remember a sequence in a state.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

PAGE_TOKENS = 16
CHUNK_TOKENS = 64  # that linear attention takes at once in a prompt
# Both leave room for up to 4 tokens of a sequence that decodes, of which all but the first may be taken back.
CONV_TAPS, CONV_RING = 4, 8
LOG_FLUSH, LOG_ENTRIES = 4, 8
MAX_STATE_DRAFTS = LOG_ENTRIES - LOG_FLUSH - 1
MAX_CHAIN_DRAFTS = 7
MAX_TREE_DRAFTS = 63  # so that an int64 has a bit for each
_ALIGNMENT = 128

Numbers = TypeVar("Numbers", bound=Any)


class KvNeed(NamedTuple):
    """What an attention layer caches. `scales` are those of keys and values in FP8."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    itemsize: int
    window: int = 0
    scales: tuple[float, float] = (1.0, 1.0)

    @property
    def page_bytes(self) -> int:
        return _aligned(self.kv_heads * PAGE_TOKENS * (self.key_dim + self.value_dim) * self.itemsize)


class StateNeed(NamedTuple):
    """What a Gated DeltaNet layer remembers; `operands.DeltaCache` describes it."""

    key_heads: int
    value_heads: int
    dim: int
    itemsize: int

    @property
    def items(self) -> list[tuple[int, int]]:
        """The count and the bytes of its inputs, its matrices and its logs."""
        log_bytes = _aligned(4 * (LOG_ENTRIES * (2 * self.dim + 1) + 1))
        inputs = (2 * self.key_heads + self.value_heads, CONV_RING * self.dim * self.itemsize)
        return [inputs, (self.value_heads, 4 * self.dim**2), (self.value_heads, log_bytes)]


class Table(NamedTuple):
    first_column: int = 0
    mask: int = -1

    def columns(self, page_numbers: Numbers) -> Numbers:
        return self.first_column + (page_numbers & self.mask)  # type: ignore[no-any-return]


class StateArray(NamedTuple):
    """Items of one size, for all layers, in the pages of consecutive columns."""

    first_column: int
    per_page: int
    item_bytes: int


@dataclass(frozen=True)
class CacheLayout:
    page_bytes: int
    places: dict[int, tuple[Table, int]]
    """For each attention layer: its table, and its first byte in a page."""
    main_columns: int
    window: int = 0
    window_tables: tuple[Table, ...] = ()
    state_arrays: tuple[StateArray, ...] = ()
    state_pages: int = 0
    max_drafts: int = MAX_CHAIN_DRAFTS
    """Of one sequence in a step."""

    @property
    def columns(self) -> int:
        return self.main_columns + sum(table.mask + 1 for table in self.window_tables) + self.state_pages

    @property
    def state_columns(self) -> slice:
        return slice(self.columns - self.state_pages, self.columns)

    def window_start(self, position: Numbers) -> Numbers:
        """The first page that a token at this position sees in a window."""
        return np.maximum(position - self.window + 1, 0) // PAGE_TOKENS  # type: ignore[no-any-return]

    def window_pages(self, main_pages: Numbers, num_drafts: int = 0) -> Numbers:
        """The most that go with so many main pages, while their sequence decodes."""
        spanned = -(-(self.window - 1 + num_drafts) // PAGE_TOKENS) + 1
        return len(self.window_tables) * np.minimum(main_pages, spanned)  # type: ignore[no-any-return]

    def own_pages(self, main_pages: int) -> int:
        """All that a sequence holds with so many main pages."""
        return main_pages + int(self.window_pages(main_pages)) + self.state_pages

    def pages_alone(self, main_pages: int) -> int:
        """What a sequence needs with the engine to itself, if its state is copied from a snapshot."""
        return self.own_pages(main_pages) + self.state_pages

    def longest_sequence(self, num_pages: int) -> int:
        return PAGE_TOKENS * bisect.bisect(range(1, num_pages + 1), num_pages, key=self.pages_alone)

    def pages_for_tokens(self, num_tokens: int) -> int:
        """Enough for so many tokens in every attention layer, and for one sequence's state."""
        return num_tokens // PAGE_TOKENS * (1 + len(self.window_tables)) + 2 * self.state_pages


def lay_out(
    needs: Sequence[KvNeed | StateNeed], context: int, max_batch_tokens: int, tree_drafts: int = 0
) -> CacheLayout:
    attention = {index: need for index, need in enumerate(needs) if isinstance(need, KvNeed)}
    sliding = {index: need for index, need in attention.items() if 0 < need.window < context}
    if len(sliding) == len(attention):  # the main table is there in any case, as penalties read the tokens through it
        sliding = {}
    states = [need for need in needs if isinstance(need, StateNeed)]
    items = states[0].items if states else []

    places, main_bytes = {}, 0
    for index in sorted(attention.keys() - sliding.keys()):
        places[index], main_bytes = (Table(), main_bytes), main_bytes + attention[index].page_bytes
    page_bytes = max([main_bytes, *(need.page_bytes for need in sliding.values()), *(size for _, size in items)])

    main_columns = column = -(-context // PAGE_TOKENS)
    window = max((need.window for need in sliding.values()), default=0)
    ring = 1 << (min(window + max_batch_tokens, context) // PAGE_TOKENS + 1).bit_length()
    tables: list[Table] = []
    filled = page_bytes
    for index, need in sliding.items():
        if filled + need.page_bytes > page_bytes:
            tables.append(Table(column, ring - 1))
            column, filled = column + ring, 0
        places[index], filled = (tables[-1], filled), filled + need.page_bytes

    arrays, first_state_column = [], column
    for count, size in items:
        arrays.append(StateArray(column, page_bytes // size, size))
        column += -(-count * len(states) // (page_bytes // size))
    max_drafts = MAX_STATE_DRAFTS if states else max(MAX_CHAIN_DRAFTS, tree_drafts)
    return CacheLayout(
        page_bytes, places, main_columns, window, tuple(tables), tuple(arrays), column - first_state_column, max_drafts
    )


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGNMENT) * _ALIGNMENT
