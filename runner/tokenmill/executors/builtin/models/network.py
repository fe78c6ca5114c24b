"""What the worker needs of a network."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch, DeltaCache, KvCache
from tokenmill.executors.builtin.scheduling.layout import KvNeed, StateNeed
from tokenmill.executors.builtin.speculation.tree import HeadTree


class Network(Protocol):
    vocab_size: int
    dtype: torch.dtype
    cache_needs: list[KvNeed | StateNeed]
    """For each layer, of this rank's shard."""
    free_tokens: int
    """On a GPU, a step of this many tokens takes little longer than reading the weights does."""
    expert_usage: Tensor | None
    """Summed over layers and steps: the experts that got a token, and those that could have."""

    def forward(self, batch: Batch, caches: Sequence[KvCache | DeltaCache], kept: Tensor) -> Tensor:
        """Add the batch to the caches, and return the final hidden states of the `kept` tokens."""

    def logits(self, hidden: Tensor) -> Tensor:
        """A new, contiguous [line, vocabulary] tensor."""


class DraftHeads(Protocol):
    tree: HeadTree

    def logits(self, hidden: Tensor, nth: int) -> Tensor:
        """Of the `nth` head. Head 0 guesses what follows the token that the line itself gave."""
