"""What both sets of kernels work on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, Table
from tokenmill.executors.builtin.scheduling.tiles import TileSizes

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A draw picks a lane (token id modulo LANES) and then a token in it, so it needs little noise for a large vocabulary.
LANES = 4096


class Form(NamedTuple):
    """How a product wants its input: as it is, or in FP8 and standing for its values times `scale`."""

    scale: float | None = None
    per_token: bool = False
    """A bound on each token's magnitudes is divided out, and comes along as its scale."""

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return plain if self.scale is None else FP8


PLAIN = Form()
PER_TOKEN = Form(1 / FP8_MAX, per_token=True)


class Scaled(NamedTuple):
    """[token, width] values, and a float32 [token, 1] that is yet to be multiplied in. A product can pass it on."""

    values: Tensor
    scales: Tensor | None = None

    def applied(self) -> Tensor:
        return self.values if self.scales is None else self.values.mul_(self.scales)

    def take(self, tokens: Tensor) -> "Scaled":
        return Scaled(self.values[tokens], None if self.scales is None else self.scales[tokens])


@dataclass(frozen=True)
class Join:
    """How an update enters the residual: (residual + norm(update) * update_factor) * total_factor."""

    norm: Tensor | None = None
    update_factor: float = 1.0
    total_factor: float = 1.0


class Branches(NamedTuple):
    """For each token of a step whose drafts branch."""

    places: Tensor
    """In its sequence's cache, which otherwise goes by position."""
    skipped: Tensor
    """Bit `k` is set if it is not to see the token `k` places before it."""


def is_skipped(skipped: Tensor, places_back: Tensor) -> Tensor:
    return (skipped >> places_back.clamp(0, 63) & 1).bool()  # neither end's bit is ever set


@dataclass(frozen=True)
class Batch:
    """A step's tokens and tiles on the device; `scheduling.step.Step` describes them."""

    input_ids: Tensor
    positions: Tensor
    slots: Tensor
    shared_tiles: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    runs: Tensor
    chunks: Tensor
    page_table: Tensor
    tile_sizes: TileSizes
    branches: Branches | None = None
    memo: dict[Any, Any] = field(default_factory=dict)
    """What has been worked out for one layer and serves the others."""

    @property
    def places(self) -> Tensor:
        return self.branches.places if self.branches else self.positions

    def locations(self, table: Table) -> Tensor:
        """Where each token is cached: page * PAGE_TOKENS + offset."""
        if table not in self.memo:
            pages = self.page_table[self.slots, table.columns(self.places // PAGE_TOKENS)]
            self.memo[table] = pages * PAGE_TOKENS + self.places % PAGE_TOKENS
        locations: Tensor = self.memo[table]
        return locations


@dataclass(frozen=True)
class KvCache:
    """One layer's part of the pages, each [page, kv head, token, dim]. What is stored is a value over its scale."""

    keys: Tensor
    values: Tensor
    table: Table
    key_scale: float = 1.0
    value_scale: float = 1.0


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the product of a query and a key into an attention score."""

    scale: float
    window: int = 0
    """Above 0, a token sees only this many positions, its own included."""
    softcap: float = 0.0
    sinks: Tensor | None = None
    """For each head, the score of a position that takes its share of the attention and has no value."""


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms of each head."""

    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Matrices:
    """A stack of matrices, [expert, output, input]. A true weight is the stored one times its scale and `factor`.

    In FP8, `scales` is [expert, block of inputs, scale]. Outputs of the same parity within a span share one, which
    serves a gate's rows as well when they alternate with those of `up`.

    In MXFP4, `values` is int16 and `scales` is int32 [expert, input // 128, output]; `mxfp4.py` has their bits.
    """

    values: Tensor
    scales: Tensor | None = None
    span: int = 2
    block: int = 0
    """The inputs that share an FP8 scale; 0 for all."""
    factor: float = 1.0
    bias: Tensor | None = None


class Routes(NamedTuple):
    """Which experts the tokens go to. A pair is a token and one of its choices, numbered token * top_k + choice."""

    weights: Tensor
    """[token, choice]; 0 where another rank has the expert."""
    pairs: Tensor
    """[expert, place]: its pairs, and then garbage."""
    tiles: Tensor
    """[tile, (expert, first place, number of pairs)]. Tiles of no pairs may follow the others."""
    tile_size: int


@dataclass(frozen=True)
class States:
    """An item for each of a layer's heads."""

    pages: Tensor
    """[page, element]"""
    places: Tensor
    """[head, (its page's column in the page table, its first element there)]"""


@dataclass(frozen=True)
class DeltaCache:
    """What a Gated DeltaNet layer remembers of each sequence."""

    inputs: States
    """An item for each query, key and value head: the convolution's latest inputs, [position % CONV_RING, dim]."""
    matrices: States
    """An item for each value head: its [key dim, value dim] state, as it was before the log's first position."""
    logs: States
    """An item for each value head: LOG_ENTRIES keys, as many updates, as many decays, and the first one's position.
    Writing a matrix back costs as much as reading it, so that is done only once LOG_FLUSH entries are pending."""


def to_fp8(values: Tensor, scale: Tensor | float) -> Tensor:
    return (values.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
