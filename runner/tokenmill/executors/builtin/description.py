"""What a decoder is made of. `models.families` writes these, and each layer builds itself from its own part."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenmill.executors.builtin.scheduling.layout import KvNeed, StateNeed


class Activation(NamedTuple):
    """`clamped` is gpt-oss's: (up + 1) * gate * sigmoid(alpha * gate), with both held within the limit."""

    name: Literal["silu", "gelu", "gelu_tanh", "clamped"]
    alpha: float = 0.0
    limit: float = 0.0


@dataclass(frozen=True)
class Rope:
    dim: int
    """It turns this many of a head's leading dims: each with the one half of them further on, or with its neighbour."""
    by_neighbours: bool = False
    parameters: dict[str, Any] = field(default_factory=dict, hash=False)
    """As transformers takes them, with `max_position_embeddings`."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    dim: int
    scale: float
    rope: Rope | None
    window: int = 0
    softcap: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    value_norm: bool = False
    values_from_keys: bool = False
    """The key's projection makes the value too."""
    gated: bool = False
    """Each query is followed by a gate for its head's output."""
    sinks: bool = False

    def need(self, ranks: int, itemsize: int) -> KvNeed:
        """Of one rank. Where ranks outnumber KV heads, several hold the same one."""
        return KvNeed(self.heads // ranks, max(1, self.kv_heads // ranks), self.dim, self.dim, itemsize, self.window)


@dataclass(frozen=True)
class LatentAttentionSpec:
    """All heads make their keys and values from one latent vector, and share the key's rotated part."""

    heads: int
    query_rank: int | None
    rank: int
    unrotated_dim: int
    value_dim: int
    scale: float
    rope: Rope
    bias: bool

    def need(self, ranks: int, itemsize: int) -> KvNeed:
        return KvNeed(self.heads // ranks, 1, self.rope.dim, self.rank, itemsize)


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    dim: int
    taps: int

    def need(self, ranks: int, itemsize: int) -> StateNeed:
        return StateNeed(self.key_heads // ranks, self.value_heads // ranks, self.dim, itemsize)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class Routing:
    top_k: int
    normalizes: bool = True
    """The chosen experts' scores are scaled to a sum of 1."""
    by_sigmoid: bool = False
    """Scores are sigmoids and not a softmax, and a bias is added for the choice alone."""
    factor: float = 1.0
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    expert: MlpSpec
    routing: Routing
    shared: MlpSpec | None = None
    """What every token goes through as well."""
    sharing: Literal["added", "gated", "normed apart"] = "added"


class NormNames(NamedTuple):
    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaNetSpec


@dataclass(frozen=True)
class Description:
    vocab_size: int
    width: int
    layers: list[tuple[MixerSpec, MlpSpec | ExpertsSpec]]
    eps: float
    is_tied: bool
    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0.0
    """Added to the norms' stored weights."""
    embedding_factor: float = 1.0
    update_factor: float = 1.0
    has_layer_scalars: bool = False
    logit_factor: float = 1.0
    logit_softcap: float = 0.0

    @property
    def sparsity(self) -> float:
        """A layer's experts for each one that a token uses."""
        return max(
            (part.count / part.routing.top_k for _, part in self.layers if isinstance(part, ExpertsSpec)), default=1
        )
