"""How often drafts have lately been right."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.pages import Indices

_MEMORY = 2048  # guesses of each kind


class Acceptance:
    """A drafter sorts its guesses into kinds, by what it knows of them. Each kind starts at even odds."""

    def __init__(self, num_kinds: int) -> None:
        self.chances = np.full(num_kinds, 0.5)
        self._counts = np.full(num_kinds, 2.0)

    def record(self, kinds: Indices, is_right: NDArray[np.bool_]) -> None:
        guesses, hits = (np.bincount(kinds, weights, len(self.chances)) for weights in (None, is_right))
        self.chances += (hits - guesses * self.chances) / (self._counts + guesses)
        self._counts = np.minimum(self._counts + guesses, _MEMORY)
