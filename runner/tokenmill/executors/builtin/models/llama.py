"""The Llama family as one fused decoder. `llama_loader` builds it."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch, HeadNorms, LayerCache, Scoring
from tokenmill.executors.builtin.models.linear import Linear
from tokenmill.executors.builtin.models.model import Shape
from tokenmill.executors.builtin.models.shard import Shard


@dataclass(frozen=True)
class Attention:
    norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    rotations: Tensor | None
    scoring: Scoring
    out: Linear
    kv_scales: tuple[float, float]


@dataclass(frozen=True)
class Mlp:
    norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass
class Llama:
    shape: Shape
    shard: Shard
    kernels: ModuleType
    embeddings: Tensor
    layers: list[tuple[Attention, Mlp]]
    norm: Tensor
    head: Linear
    eps: float

    def layer_caches(self, pages: Tensor) -> list[LayerCache]:
        scales = (attention.kv_scales for attention, _ in self.layers)
        return [LayerCache(keys, values, *own) for (keys, values), own in zip(pages, scales, strict=True)]

    def forward(self, batch: Batch, caches: list[LayerCache], kept: Tensor | None) -> Tensor:
        kernels, shard = self.kernels, self.shard
        update, update_scales = shard.join(self.embeddings[batch.input_ids], len(self.norm)), None
        residual = torch.zeros_like(update)
        for (attention, mlp), cache in zip(self.layers, caches, strict=True):
            x = kernels.add_norm(residual, update, attention.norm, self.eps, update_scales, attention.qkv.input_scale)
            qkv = attention.qkv(x).view(len(x), -1, self.shape.head_dim)
            queries = kernels.rotate_and_cache(qkv, batch, cache, attention.rotations, attention.head_norms)
            x = kernels.attend(queries, batch, cache, attention.scoring, attention.out.input_scale)
            if cache is caches[-1] and kept is not None:  # the other tokens have left all they had to in the cache
                x, residual = x[kept], residual[kept]
            update = shard.sum(attention.out(x))

            peaks = None if mlp.gate_up.input_scale is None else residual.new_empty((len(x), 1), dtype=torch.float32)
            x = kernels.add_norm(residual, update, mlp.norm, self.eps, None, mlp.gate_up.input_scale, peaks)
            x, update_scales = kernels.gate(mlp.gate_up(x), mlp.down.input_scale is not None, peaks)
            update = mlp.down(x)
            if shard.size > 1 and update_scales is not None:  # each rank has its own
                update, update_scales = update.mul_(update_scales), None
            update = shard.sum(update)
        hidden: Tensor = kernels.add_norm(residual, update, self.norm, self.eps, update_scales)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shard.join(self.head(hidden), self.shape.vocab_size)
