"""The tree in which the guesses of draft heads are put together."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.drafts import Drafts
from tokenmill.executors.builtin.scheduling.layout import MAX_STATE_DRAFTS, KvNeed, StateNeed
from tokenmill.executors.builtin.scheduling.pages import Ints


class HeadTree:
    """A draft is named by its path: (0, 2) is the second head's third best guess, after the first head's best.

    Guesses are numbered head by head, each head's best first.
    """

    def __init__(self, paths: Iterable[tuple[int, ...]]) -> None:
        self.paths = paths = sorted(paths)  # a parent before its children
        self.depth = max(map(len, paths))
        widths = [1 + max(path[head] for path in paths if len(path) > head) for head in range(self.depth)]
        self.heads = np.repeat(np.arange(self.depth), widths)
        """For each guess."""
        self.starts = np.append(0, np.cumsum(widths))
        """Each head's first guess, and then the number of guesses."""
        self.is_chain = len(self.heads) == self.depth
        # For each draft: its parent, its guess, and all the guesses on its path, padded with -1.
        self._parents = np.array([paths.index(path[:-1]) if path[:-1] else -1 for path in paths])
        self._guesses = np.array([self.starts[len(path) - 1] + path[-1] for path in paths])
        self._lineages = np.full((len(paths), self.depth), -1)
        for lineage, path in zip(self._lineages, paths, strict=True):
            lineage[: len(path)] = self.starts[: len(path)] + path

    @classmethod
    def chain(cls, depth: int) -> "HeadTree":
        return cls((0,) * (1 + nth) for nth in range(depth))

    def for_cache(self, needs: Sequence[KvNeed | StateNeed]) -> "HeadTree":
        """The tree, or where the cache cannot branch, the path that takes the best guess at each fork."""
        has_state = any(isinstance(need, StateNeed) for need in needs)
        # Attention takes a window to reach back past all of a draft's ancestors.
        if not has_state and not any(0 < need.window < self.depth for need in needs if isinstance(need, KvNeed)):
            return self
        best = [path for nth, path in enumerate(self.paths) if len(path) == nth + 1]
        return HeadTree(best[: MAX_STATE_DRAFTS if has_state else None])

    def drafts(self, tokens: Ints, chances: NDArray[np.float64]) -> Drafts:
        """From [sequence, guess] tokens, and the chance of each if those before it on its path are right."""
        if self.is_chain:
            return Drafts(tokens, chances.cumprod(1))
        sequences = np.arange(len(tokens))[:, None]
        chances = np.where(self._lineages < 0, 1, chances[:, self._lineages]).prod(2)
        order = np.argsort(-chances, 1, kind="stable")  # so a parent stays before a child that is as likely
        ranks, parents = np.argsort(order, 1), self._parents[order]
        parents = np.where(parents < 0, -1, ranks[sequences, parents])
        return Drafts(tokens[sequences, self._guesses[order]], chances[sequences, order], parents)
