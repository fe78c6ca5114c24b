"""What both sets of kernels work on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A draw picks a lane (token id modulo LANES) and then a token in it, so it needs little noise for a large vocabulary.
LANES = 4096


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV pages, each [page, kv head, token, dim]. A true value is the stored one times its scale."""

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0


@dataclass(frozen=True)
class Batch:
    """A step's tokens and tiles on the device; `scheduling.step.Step` describes them."""

    input_ids: Tensor
    positions: Tensor
    locations: Tensor
    shared_tiles: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    page_table: Tensor
    memo: dict[Any, Any] = field(default_factory=dict)
    """What a kernel has worked out for one layer and can use for the others."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the product of a query and a key into an attention score."""

    scale: float
    window: int = 0
    """Above 0, a token sees only this many positions, its own included."""
    softcap: float = 0.0


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms that Qwen3 applies to each query and key head."""

    query: Tensor
    key: Tensor
    eps: float


def to_fp8(values: Tensor, scale: Tensor | float) -> Tensor:
    return (values.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
