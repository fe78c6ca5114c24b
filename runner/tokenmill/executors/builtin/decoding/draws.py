"""What the device is asked in order to choose a step's tokens, and what it answers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.executors.builtin.scheduling.pages import Indices, Ints

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class SampleInputs:
    """An entry for each sequence that draws a token. An array that no sequence needs is None."""

    lines: Indices
    slots: Indices
    filters: Floats
    keys: NDArray[np.int64]
    """The source of a draw's noise: a hash of the sample's seed and the token's place in the answer."""
    penalties: Floats | None = None
    histories: Ints | None = None
    """With `penalties`: slot, prompt length and length in the cache."""
    skipped: NDArray[np.int64] | None = None
    """With `penalties`: the last of those places that hold other branches, as in `Nodes`."""
    banned: Indices | None = None
    """Token ids, padded with -1."""
    allowed: NDArray[np.uint8] | None = None
    """A bit for each token id."""
    is_beam: NDArray[np.bool_] | None = None
    num_candidates: int = 1


class Drawn(NamedTuple):
    """The first three are [sequence, candidate]. All but beams take their first candidate."""

    tokens: Ints
    rank_scores: Floats
    logprobs: Floats
    top: Floats
    """[sequence, the top ids and then their log-probabilities]"""


@dataclass(frozen=True)
class PromptLines:
    """Lines to score, each with the prompt token that follows it."""

    lines: Indices
    next_tokens: Ints
    temperatures: Floats


@dataclass(frozen=True)
class DraftInputs:
    """What draft heads need after a draw. They go on from each sequence's last node that was right."""

    depth: int
    """Of the deepest node."""
    roots: Indices
    next_ids: Ints
    """For each of the step's tokens, the one after it, unless that is drawn."""
    lines: Indices
    """This and the rest have an entry for each node."""
    parents: Indices
    drafts: Indices
    filters: Floats
    keys: NDArray[np.int64]
    """[node, head]"""
