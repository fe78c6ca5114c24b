"""The prefix cache: which pages let a sequence start part-way, and where a state is worth a snapshot."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, CacheLayout
from tokenmill.executors.builtin.scheduling.pages import Ints, PagePool

_NO_PAGES = np.zeros(0, np.int32)


def page_digests(tokens: Ints, known: list[bytes] | None = None) -> list[bytes]:
    """A name for each full page, which stands for all tokens up to its end. The first ones may be known."""
    digests, data, size = list(known or ()), tokens.tobytes(), PAGE_TOKENS * tokens.itemsize
    running = hashlib.sha256(data[: len(digests) * size])
    for end in range((len(digests) + 1) * size, len(data) + 1, size):
        running.update(data[end - size : end])
        digests.append(running.digest())
    return digests


class Prefix(NamedTuple):
    """All that is needed to go on from the end of the main pages."""

    main: Ints = _NO_PAGES
    window: Ints = _NO_PAGES
    """Those in the window there, page by page and then table by table."""
    snapshot: Ints = _NO_PAGES


class PrefixCache:
    def __init__(self, pool: PagePool, layout: CacheLayout) -> None:
        self._pool, self._layout = pool, layout
        self._waiting: Counter[bytes] = Counter()  # for a model with states: the rows yet to start that have a page

    def find(self, digests: list[bytes]) -> Prefix:
        """The longest that is whole."""
        layout, main = self._layout, self._pool.find(digests)
        count, num_tables = len(main), len(layout.window_tables)
        while count:
            snapshot = self._pool.find(_names(digests[count - 1 : count], b"state", layout.state_pages))
            if len(snapshot) < layout.state_pages:
                count -= 1
                continue
            first = int(layout.window_start(count * PAGE_TOKENS)) if num_tables else count
            window = self._pool.find(_names(digests[first:count], b"window", num_tables))
            if len(window) == (count - first) * num_tables:
                return Prefix(main[:count], window, snapshot)
            count = first + len(window) // num_tables
        return Prefix()

    def publish(self, digests: list[bytes], main: Ints) -> None:
        self._pool.publish(main, digests)

    def publish_windows(self, digests: list[bytes], pages: Ints) -> None:
        """[page, table], for as many of the last pages as are still held."""
        self._pool.publish(pages.ravel(), _names(digests[len(digests) - len(pages) :], b"window", pages.shape[1]))

    def publish_snapshot(self, digest: bytes, pages: Ints) -> None:
        self._pool.publish(pages, _names([digest], b"state", len(pages)))

    def expect(self, digests: list[bytes]) -> None:
        self._waiting.update(digests)

    def stop_expecting(self, digests: list[bytes]) -> None:
        for digest in digests:
            self._waiting[digest] -= 1
            if not self._waiting[digest]:
                del self._waiting[digest]

    def plan_snapshots(self, digests: list[bytes], start: int, least_saving: int) -> list[int]:
        """The positions after `start` where waiting rows part from this one, if that saves them enough tokens.

        Where the cache's pages end, an earlier row has parted, and a later one is taken to do the same.
        """
        parting = -np.diff([*(self._waiting[digest] for digest in digests), 0])
        if num_found := len(self._pool.find(digests)):
            parting[num_found - 1] += 1
        positions = [start]
        for page in np.flatnonzero(parting).tolist():
            if parting[page] * ((page + 1) * PAGE_TOKENS - positions[-1]) >= least_saving:
                positions.append((page + 1) * PAGE_TOKENS)
        return positions[1:]


def _names(digests: list[bytes], kind: bytes, count: int) -> Iterator[bytes]:
    """For the pages that go with main pages."""
    return (b"%b%b%d" % (digest, kind, nth) for digest in digests for nth in range(count))
