"""One decoder for every family that has a description."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MixerSpec,
    MlpSpec,
)
from tokenmill.executors.builtin.kernels.operands import Batch, DeltaCache, Form, Join, KvCache, Scaled
from tokenmill.executors.builtin.models.attention import Attention, LatentAttention
from tokenmill.executors.builtin.models.delta_net import DeltaNet
from tokenmill.executors.builtin.models.feed_forward import Experts, Mlp, MlpBesideExperts
from tokenmill.executors.builtin.models.linear import Linear, make_linear
from tokenmill.executors.builtin.models.loader import Loader
from tokenmill.executors.builtin.models.weights import ALL, EMBEDDINGS, HEAD, Weight
from tokenmill.executors.builtin.scheduling.layout import KvNeed, StateNeed
from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS

# On an H100, a product waits for its weights and not for arithmetic up to about this many tokens.
_FREE_TOKENS, _FREE_TOKENS_PER_EXPERT = 256, 128


class Mixer(Protocol):
    """What lets tokens meet."""

    form: Form
    out: Linear

    @property
    def need(self) -> KvNeed | StateNeed: ...

    def mix(self, x: Scaled, batch: Batch, cache: Any) -> Scaled:
        """The input of `out`. The cache is of the kind that `need` asks for."""


class Layer:
    def __init__(
        self, mixer: MixerSpec, feed_forward: MlpSpec | ExpertsSpec, loader: Loader, expert_usage: Tensor
    ) -> None:
        model = loader.model
        norms = [loader.norm(name, model.width) if name else None for name in model.norms]
        scalar = float(loader.vector("layer_scalar", 1)) if model.has_layer_scalars else 1.0
        self.mixer_norm, self.after_mixer = norms[0], Join(norms[1], model.update_factor)
        self.feed_forward_norm, self.after_feed_forward = norms[2], Join(norms[3], model.update_factor, scalar)

        self.mixer: Mixer
        if isinstance(mixer, AttentionSpec):
            self.mixer = Attention(mixer, loader.under("self_attn"), self.mixer_norm)
        elif isinstance(mixer, LatentAttentionSpec):
            self.mixer = LatentAttention(mixer, loader.under("self_attn"), self.mixer_norm)
        else:
            self.mixer = DeltaNet(mixer, loader.under("linear_attn"), self.mixer_norm)

        self.feed_forward: Mlp | Experts | MlpBesideExperts
        loader = loader.after_mixing()
        if isinstance(feed_forward, MlpSpec):
            self.feed_forward = Mlp(feed_forward, loader.under("mlp"))
        elif feed_forward.sharing == "normed apart":
            self.feed_forward = MlpBesideExperts(feed_forward, loader, expert_usage)
            self.feed_forward_norm = torch.ones(model.width, device=loader.shard.device)
        else:
            self.feed_forward = Experts(feed_forward, loader, expert_usage)


class Decoder:
    """This rank's shard of it."""

    def __init__(self, loader: Loader) -> None:
        model, shard = self._model, self._shard = loader.model, loader.shard
        self.vocab_size, self.dtype = model.vocab_size, loader.dtype
        self.free_tokens = max(_FREE_TOKENS, int(_FREE_TOKENS_PER_EXPERT * model.sparsity))

        shape = (model.vocab_size, model.width)
        self._embeddings = loader.read(EMBEDDINGS, shape, ALL, shard.part(model.width)).to(self.dtype).contiguous()
        # Gemma was trained with its factor rounded to the type that it runs in.
        self._embedding_join = Join(update_factor=float(torch.tensor(model.embedding_factor, dtype=self.dtype)))
        head = Weight(self._embeddings)
        if shard.size > 1 or not model.is_tied:
            head = loader.read(EMBEDDINGS if model.is_tied else HEAD, shape, shard.part(model.vocab_size))
        self._norm = loader.norm("model.norm", model.width) * model.logit_factor
        self._head = make_linear(head, self.dtype)
        del head

        usage = torch.zeros(2, dtype=torch.int64, device=shard.device)
        self.expert_usage = usage if model.sparsity > 1 else None
        self._layers = [
            Layer(*specs, loader.under(f"model.layers.{index}"), usage) for index, specs in enumerate(model.layers)
        ]
        self.cache_needs = [layer.mixer.need for layer in self._layers]

    def forward(self, batch: Batch, caches: Sequence[KvCache | DeltaCache], kept: Tensor) -> Tensor:
        embedded, caches = Scaled(self.embed(batch.input_ids)), caches[: len(self._layers)]  # an MTP head's may follow
        return self.run_layers(self._layers, embedded, self._embedding_join, self._norm, batch, caches, kept)

    def embed(self, ids: Tensor) -> Tensor:
        return self._shard.join(self._embeddings[ids], self._model.width)

    def run_layers(
        self,
        layers: list[Layer],
        update: Scaled,
        join: Join,
        norm: Tensor,
        batch: Batch,
        caches: Sequence[KvCache | DeltaCache],
        kept: Tensor,
    ) -> Tensor:
        """From the first update of an empty residual to its final norm."""
        eps, residual = self._model.eps, torch.zeros_like(update.values)
        for layer, cache in zip(layers, caches, strict=True):
            x = kernels.add_norm(residual, update, join, layer.mixer_norm, eps, layer.mixer.form)
            x = layer.mixer.mix(x, batch, cache)
            if layer is layers[-1]:  # the other tokens have left all they had to in the cache
                x, residual = x.take(kept), residual[kept]
            update = self._sum(layer.mixer.out(x))
            x = kernels.add_norm(
                residual, update, layer.after_mixer, layer.feed_forward_norm, eps, layer.feed_forward.form
            )
            update, join = self._sum(layer.feed_forward(x)), layer.after_feed_forward
        return kernels.add_norm(residual, update, join, norm, eps).values

    def logits(self, hidden: Tensor) -> Tensor:
        count = len(hidden)
        if hidden.is_cuda and count % PRODUCT_TILE_TOKENS:
            # A product of a new size may load a kernel, which waits for the device. So keep to a few sizes.
            hidden = F.pad(hidden, (0, 0, 0, -count % PRODUCT_TILE_TOKENS))
        logits = self._head(Scaled(hidden)).values[:count]
        if softcap := self._model.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return self._shard.join(logits, self.vocab_size)

    def _sum(self, partial: Scaled) -> Scaled:
        """Over the ranks, each of which has scales of its own."""
        return partial if self._shard.size == 1 else Scaled(self._shard.sum(partial.applied()))
