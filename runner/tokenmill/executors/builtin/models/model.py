"""What the worker needs of a network."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch, LayerCache


@dataclass(frozen=True)
class Shape:
    """Heads are those of this rank's shard."""

    vocab_size: int
    num_layers: int
    num_kv_heads: int
    group_size: int
    """Query heads for each KV head."""
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype


class Model(Protocol):
    shape: Shape

    def layer_caches(self, pages: Tensor) -> list[LayerCache]:
        """Views of `pages`, which is [layer, keys or values, page, kv head, token, dim]."""

    def forward(self, batch: Batch, caches: list[LayerCache], kept: Tensor | None) -> Tensor:
        """Cache the batch's keys and values, and return the final hidden states of the `kept` tokens, or of all."""

    def logits(self, hidden: Tensor) -> Tensor:
        """A new, contiguous [line, vocabulary] tensor."""
