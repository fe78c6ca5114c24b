"""The allocator of pages, which also finds them again by name."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

SCRATCH_PAGE = 0  # never allocated: padding tokens write here

Ints = NDArray[np.int32]
Indices = NDArray[np.intp]


class PagePool:
    """A page is held by sequences, or idle (held by none but still findable by its name), or blank."""

    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages - 1
        self.holders = np.zeros(num_pages, np.int32)
        self._blank = list(range(num_pages - 1, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._page_by_name: dict[bytes, int] = {}
        self._name_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> Ints:
        pages = np.array([self._blank.pop() if self._blank else self._evict() for _ in range(count)], np.int32)
        self.holders[pages] = 1
        return pages

    def hold(self, pages: Ints, times: int = 1) -> None:
        if not (len(pages) and times):  # most calls, and numpy takes microseconds to do nothing
            return
        for page in pages[self.holders[pages] == 0].tolist():
            del self._idle[page]
        self.holders[pages] += times

    def release(self, pages: Ints) -> None:
        """Once for each time that it is listed. The last are evicted first, as they are useless without the earlier."""
        np.subtract.at(self.holders, pages, np.int32(1))
        for page in dict.fromkeys(pages[self.holders[pages] == 0][::-1].tolist()):
            if page in self._name_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, pages: Ints, names: Iterable[bytes]) -> None:
        """Make held pages findable. It is enough that their tokens are scheduled: a layer writes before it reads."""
        for page, name in zip(pages.tolist(), names, strict=True):
            if self._page_by_name.setdefault(name, page) == page:
                self._name_by_page[page] = name

    def find(self, names: Iterable[bytes]) -> Ints:
        """Their pages, up to the first that is missing."""
        pages = []
        for name in names:
            if (page := self._page_by_name.get(name)) is None:
                break
            pages.append(page)
        return np.array(pages, np.int32)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_name[self._name_by_page.pop(page)]
        return page
