"""Drafts from what followed the same few tokens before: in the row's prompt and samples, or anywhere in the job.

One hash table maps n-grams to the token that last followed them. A new entry simply replaces an old one, so the table
needs no upkeep, and all sequences are looked up at once.
"""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.drafts import Drafts
from tokenmill.executors.builtin.scheduling.pages import Indices, Ints
from tokenmill.executors.builtin.scheduling.rows import Row
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.tiles import cut_runs
from tokenmill.executors.builtin.speculation.acceptance import Acceptance

# Each has its length, and whether it counts only within its row. The later ones are trusted more.
_NGRAMS = ((2, True), (4, False), (4, True), (8, True))
_CONTEXT = 8
_NO_CONTEXT = np.zeros(_CONTEXT, np.int32)
_PROMPT_TOKENS = 16384  # the last ones; a prompt that many rows share would otherwise cost more here than in the model
_ENTRIES_PER_TOKEN, _MAX_INDEX_BITS = 16, 25

Entries = NDArray[np.uint32]


class NgramDrafter:
    """It reads a sequence only when asked for its drafts, so the others cost nothing."""

    def __init__(self, slots: Slots, vocab_size: int) -> None:
        self._slots = slots
        cache_tokens = slots.layout.longest_sequence(slots.pool.capacity)
        index_bits = min((_ENTRIES_PER_TOKEN * cache_tokens).bit_length(), _MAX_INDEX_BITS)
        # An entry is a token, under as many more bits of the hash as fit. Unlike `zeros`, this maps the memory now.
        self._table = np.full(1 << index_bits, 0, np.uint32)
        self._index_shift, self._token_mask = np.uint64(64 - index_bits), np.uint32((1 << vocab_size.bit_length()) - 1)
        multipliers = np.random.default_rng(0).integers(2**64, size=(len(_NGRAMS), _CONTEXT + 1), dtype=np.uint64)
        self._token_multipliers = multipliers[:, 1:] * [np.arange(_CONTEXT, 0, -1) <= length for length, _ in _NGRAMS]
        self._row_multipliers = multipliers[:, :1] * [[is_own] for _, is_own in _NGRAMS]
        self._acceptance = Acceptance(3 ** len(_NGRAMS))
        self._keys_of_rows: WeakKeyDictionary[Row, int] = WeakKeyDictionary()
        # By slot.
        self._tickets, self._num_read = np.zeros_like(slots.ticket), np.zeros_like(slots.num_generated)
        self._row_keys = np.zeros(len(slots.ticket), np.uint64)
        self._prompt_ends = np.zeros((len(slots.ticket), _CONTEXT), np.int32)

    def propose(self, slots: Indices, least_chance: float) -> Drafts:
        state, depth = self._slots, self._slots.layout.max_drafts
        self._read_prompts(slots[self._tickets[slots] != state.ticket[slots]])
        self._read_answers(slots)
        tokens, chances = np.zeros((_CONTEXT + depth, len(slots)), np.uint64), np.zeros((depth, len(slots)))
        tokens[:_CONTEXT] = self._contexts(slots, state.num_generated[slots])
        going, chance = np.arange(len(slots)), np.ones(len(slots))
        for nth in range(depth):
            guesses, kinds = self._guess(*self._locate(tokens[nth : nth + _CONTEXT].take(going, 1), slots[going]))
            chance = chance * self._acceptance.chances[kinds]
            is_likely = (kinds > 0) & (chance >= least_chance)
            going, chance = going[is_likely], chance[is_likely]
            if not len(going):
                break
            tokens[_CONTEXT + nth, going], chances[nth, going] = guesses[is_likely], chance
        return Drafts(tokens[_CONTEXT:].T.astype(np.int32), chances.T)

    def _read_prompts(self, slots: Indices) -> None:
        self._tickets[slots], self._num_read[slots] = self._slots.ticket[slots], 0
        unread: dict[int, Ints] = {}
        for slot, ticket in zip(slots.tolist(), self._tickets[slots].tolist(), strict=True):
            row = self._slots.sequences[slot].row
            padded = np.concatenate([_NO_CONTEXT, row.request.input_ids[-_PROMPT_TOKENS:]])
            self._row_keys[slot] = self._keys_of_rows.setdefault(row, ticket)
            self._prompt_ends[slot] = padded[-_CONTEXT:]
            if self._keys_of_rows[row] == ticket:  # the first of the row's sequences to be read
                unread[slot] = padded
        if unread:  # the padding between prompts is stored too, as what follows a prompt is never drafted
            tokens = np.concatenate(list(unread.values()))
            owners = np.repeat(list(unread), [len(padded) for padded in unread.values()])[_CONTEXT:]
            contexts = sliding_window_view(tokens[:-1].astype(np.uint64), len(owners))
            self._store(*self._locate(contexts, owners), tokens[_CONTEXT:])

    def _read_answers(self, slots: Indices) -> None:
        """Each new token first shows whether the table would have guessed it, drafted or not."""
        state = self._slots
        runs, offsets, _ = cut_runs(state.num_generated[slots] - self._num_read[slots], 1)
        owners = slots[runs]
        places = self._num_read[owners] + offsets
        self._num_read[slots] = state.num_generated[slots]
        located, tokens = self._locate(self._contexts(owners, places), owners), state.tokens[owners, places]
        guesses, kinds = self._guess(*located)
        self._acceptance.record(kinds, guesses == tokens)
        self._store(*located, tokens)

    def _contexts(self, slots: Indices, places: Indices | Ints) -> NDArray[np.uint64]:
        """[token, slot]: what comes before a place in the slot's answer."""
        before = places + np.arange(-_CONTEXT, 0)[:, None]
        contexts: NDArray[np.uint64] = self._slots.tokens[slots, before].astype(np.uint64)
        nths, early = np.nonzero(before < 0)
        contexts[nths, early] = self._prompt_ends[slots[early], before[nths, early]]
        return contexts

    def _locate(self, contexts: NDArray[np.uint64], slots: Indices) -> tuple[Indices, Entries]:
        """[n-gram, context]: its index in the table, and the bits that tell it from others with that index."""
        hashes = np.einsum("nt,tc->nc", self._token_multipliers, contexts)  # faster than `@` on integers
        hashes += self._row_multipliers * self._row_keys[slots]
        checks = (hashes >> self._index_shift - np.uint64(32)).astype(np.uint32) & ~self._token_mask
        return (hashes >> self._index_shift).view(np.intp), checks

    def _store(self, indices: Indices, checks: Entries, tokens: Ints) -> None:
        self._table[indices] = checks | tokens.astype(np.uint32)

    def _guess(self, indices: Indices, checks: Entries) -> tuple[Entries, Indices]:
        """A guess's kind says of each n-gram whether it is unknown, disagrees or agrees. Kind 0 is no guess."""
        tokens = self._table.take(indices) ^ checks
        is_known, guesses = tokens <= self._token_mask, tokens[0]
        for nth in range(1, len(_NGRAMS)):
            guesses = np.where(is_known[nth], tokens[nth], guesses)
        return guesses, 3 ** np.arange(len(_NGRAMS)) @ (is_known * (1 + (tokens == guesses)))
