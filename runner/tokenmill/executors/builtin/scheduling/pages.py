"""The allocator of KV pages, which is also the prefix cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16
SCRATCH_PAGE = 0  # never allocated: padding tokens write here

Ints = NDArray[np.int32]


def page_digests(tokens: Ints) -> list[bytes]:
    """A name for each full page, which stands for all tokens up to its end."""
    digests, state = [], hashlib.sha256()
    for page in tokens[: len(tokens) - len(tokens) % PAGE_TOKENS].reshape(-1, PAGE_TOKENS):
        state.update(page.data)
        digests.append(state.digest())
    return digests


class PagePool:
    """A page is held by sequences, or idle (held by none but still findable by its digest), or blank."""

    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages - 1
        self.holders = np.zeros(num_pages, np.int32)
        self._blank = list(range(num_pages - 1, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.holders[pages] = 1
        return pages

    def hold(self, pages: Ints, times: int = 1) -> None:
        for page in pages[self.holders[pages] == 0].tolist():
            del self._idle[page]
        self.holders[pages] += times

    def release(self, pages: Ints) -> None:
        """Let go of one sequence's pages. Its last are evicted first, as they are useless without the earlier ones."""
        self.holders[pages] -= 1
        for page in pages[self.holders[pages] == 0][::-1].tolist():
            if page in self._digest_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, pages: Ints, digests: Sequence[bytes]) -> None:
        """Make held pages findable. It is enough that their tokens are scheduled: a layer writes before it reads."""
        for page, digest in zip(pages.tolist(), digests, strict=True):
            if self._page_by_digest.setdefault(digest, page) == page:
                self._digest_by_page[page] = digest

    def find(self, digests: Sequence[bytes]) -> Ints:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            if (page := self._page_by_digest.get(digest)) is None:
                break
            pages.append(page)
        return np.array(pages, np.int32)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_digest[self._digest_by_page.pop(page)]
        return page
