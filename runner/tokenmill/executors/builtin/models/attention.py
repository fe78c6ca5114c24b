"""Attention over cached keys and values, and latent attention. Each rank has some of the heads."""

import math

import torch
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import AttentionSpec, LatentAttentionSpec
from tokenmill.executors.builtin.kernels.operands import (
    FP8_MAX,
    PLAIN,
    Batch,
    HeadNorms,
    Join,
    KvCache,
    Scaled,
    Scoring,
)
from tokenmill.executors.builtin.models.loader import Loader, input_bound, norm_bound, output_bound, scaled
from tokenmill.executors.builtin.models.rope import Rotations, kernel_order
from tokenmill.executors.builtin.models.weights import Weight
from tokenmill.executors.builtin.scheduling.layout import KvNeed

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


class Attention:
    def __init__(self, spec: AttentionSpec, loader: Loader, norm: Tensor | None) -> None:
        shard, dim = loader.shard, spec.dim
        heads, kv_heads = shard.heads(spec.heads), shard.heads(spec.kv_heads)
        num_heads, num_kv_heads = heads.stop - heads.start, kv_heads.stop - kv_heads.start
        self._spec, self._shard, self._eps = spec, shard, loader.model.eps
        self._head_counts = [num_heads, num_kv_heads, num_kv_heads, num_heads * spec.gated]
        self._rotations = Rotations(spec.rope, shard.device) if spec.rope else None
        sinks = loader.vector("sinks", spec.heads, heads) if spec.sinks else None
        self._scoring = Scoring(spec.scale, spec.window, spec.softcap, sinks)

        order = kernel_order(spec.rope, dim)
        query, key, value = _read_projections(spec, loader, heads, kv_heads)
        query_rows = torch.arange(len(query.values)).view(num_heads, -1, dim)
        gates = [query.take(query_rows[:, 1].flatten())] if spec.gated else []
        query = query.take(query_rows[:, 0, order].flatten())
        key = key.take(torch.arange(num_kv_heads * dim).view(-1, dim)[:, order].flatten())
        self._qkv = loader.linear(query, key, value, *gates, input_bound=input_bound(norm))
        self.form = self._qkv.form

        self._norms, self._wide_norms = HeadNorms(), []
        key_bound, value_bound = (None if norm is None else output_bound(part, norm) for part in (key, value))
        if spec.qk_norm == "each head":
            query_norm, key_norm = (loader.norm(name, dim)[order] for name in ("q_norm", "k_norm"))
            value_norm = torch.ones_like(key_norm) if spec.value_norm else None
            self._norms = HeadNorms(query_norm, key_norm, value_norm, self._eps)
            key_bound, value_bound = norm_bound(key_norm), math.sqrt(dim) if spec.value_norm else value_bound
        elif spec.qk_norm == "all heads":
            wide = (("q_norm", spec.heads, heads), ("k_norm", spec.kv_heads, kv_heads))
            self._wide_norms = [
                loader.norm(name, n * dim, scaled(own, dim)).view(-1, dim)[:, order] for name, n, own in wide
            ]

        out = loader.columns("o_proj", spec.heads * dim, scaled(heads, dim), spec.out_bias)
        self.out = loader.after_mixing().linear(out, input_bound=value_bound)
        self._attended_form = self.out.form if value_bound else PLAIN

        self.need = spec.need(shard.size, loader.dtype.itemsize)
        if loader.precision.fp8_kv and key_bound and value_bound and shard.least(_suits_fp8(key, norm, dim)):
            self.need = _in_fp8(self.need, key_bound, value_bound, self._rotations)

    def mix(self, x: Scaled, batch: Batch, cache: KvCache) -> Scaled:
        heads = self._qkv(x).applied().view(len(x.values), -1, self._spec.dim)
        queries, keys, values, gates = heads.split(self._head_counts, 1)
        for part, weight in zip((queries, keys), self._wide_norms, strict=False):
            mean_squares = self._shard.sum(part.float().square().mean((1, 2), keepdim=True)) / self._shard.size
            part.mul_(torch.rsqrt(mean_squares + self._eps) * weight)
        rotations = self._rotations.of(batch) if self._rotations else None
        kernels.rotate_and_cache(queries, keys, values, batch, cache, rotations, self._norms)
        return Scaled(
            kernels.attend(
                queries, batch, cache, self._scoring, self._attended_form, gates if self._spec.gated else None
            )
        )


class LatentAttention:
    """Only the latent is cached. A query is taken to the latent's space, and what it attends to is brought back."""

    def __init__(self, spec: LatentAttentionSpec, loader: Loader, norm: Tensor | None) -> None:
        assert norm is not None
        heads, rotated_dim = loader.shard.heads(spec.heads), spec.rope.dim
        num_heads, dim, order = (
            heads.stop - heads.start,
            spec.unrotated_dim + rotated_dim,
            kernel_order(spec.rope, rotated_dim),
        )
        self._spec, self._rotations = spec, Rotations(spec.rope, loader.shard.device)

        query = loader.rows(
            "q_b_proj" if spec.query_rank else "q_proj", spec.heads * dim, scaled(heads, dim), width=spec.query_rank
        )
        rows = torch.arange(num_heads * dim).view(-1, dim)
        query = query.take(torch.cat([rows[:, : spec.unrotated_dim], rows[:, spec.unrotated_dim + order]], 1).flatten())
        self._query = None
        if spec.query_rank:
            self._query = loader.norm("q_a_layernorm", spec.query_rank), loader.linear(query)
            query = loader.rows("q_a_proj", spec.query_rank, bias=spec.bias)
        elif spec.bias:
            query = Weight(query.values, query.scales, query.block, norm.new_zeros(len(query.values)))
        compressed = loader.rows("kv_a_proj_with_mqa", spec.rank + rotated_dim, bias=spec.bias)
        latent, key = compressed.take(torch.arange(spec.rank)), compressed.take(spec.rank + order)
        self._down = loader.linear(query, latent, key, input_bound=input_bound(norm))
        self._widths, self.form = [len(query.values), spec.rank, rotated_dim], self._down.form

        latent_norm, up_dim = loader.norm("kv_a_layernorm", spec.rank), spec.unrotated_dim + spec.value_dim
        self._norms = HeadNorms(value=latent_norm, eps=_LATENT_EPS)
        up = loader.rows("kv_b_proj", spec.heads * up_dim, scaled(heads, up_dim), width=spec.rank).to_float()
        self._to_keys, self._to_values = (
            up.to(loader.dtype).view(num_heads, up_dim, -1).split([spec.unrotated_dim, spec.value_dim], 1)
        )
        out = loader.columns("o_proj", spec.heads * spec.value_dim, scaled(heads, spec.value_dim), spec.bias)
        self.out = loader.after_mixing().linear(out)

        self.need = spec.need(loader.shard.size, loader.dtype.itemsize)
        if loader.precision.fp8_kv:
            self.need = _in_fp8(self.need, output_bound(key, norm), norm_bound(latent_norm), self._rotations)

    def mix(self, x: Scaled, batch: Batch, cache: KvCache) -> Scaled:
        spec, (count, _), num_heads = self._spec, x.values.shape, self.need.heads
        queries, latents, keys = self._down(x).applied().split(self._widths, 1)
        if self._query:
            norm, up = self._query
            queries = up(kernels.add_norm(queries, None, Join(), norm, _LATENT_EPS, up.form)).applied()
        unrotated, rotated = queries.view(count, num_heads, -1).split([spec.unrotated_dim, spec.rope.dim], 2)
        kernels.rotate_and_cache(
            rotated, keys[:, None], latents[:, None], batch, cache, self._rotations.of(batch), self._norms
        )
        latent_queries = _by_head(unrotated, self._to_keys)
        attended = kernels.attend(rotated, batch, cache, Scoring(spec.scale), latent_queries=latent_queries)
        return Scaled(_by_head(attended.view(count, num_heads, -1), self._to_values.mT).flatten(1))


def _by_head(values: Tensor, matrices: Tensor) -> Tensor:
    """[token, head, input] times each head's [input, output], with no pass to transpose either."""
    products = values.new_empty((*values.shape[:2], matrices.shape[2]))
    torch.bmm(values.transpose(0, 1), matrices, out=products.transpose(0, 1))
    return products


def _read_projections(spec: AttentionSpec, loader: Loader, heads: slice, kv_heads: slice) -> list[Weight]:
    """Of queries, keys and values, stored apart or as one."""
    query_dim = spec.dim * (1 + spec.gated)
    heights = [spec.heads * query_dim, spec.kv_heads * spec.dim, spec.kv_heads * spec.dim]
    parts = [scaled(heads, query_dim), scaled(kv_heads, spec.dim), scaled(kv_heads, spec.dim)]
    if loader.has("qkv_proj.weight"):
        return [
            loader.rows("qkv_proj", sum(heights), scaled(own, 1, sum(heights[:nth]))) for nth, own in enumerate(parts)
        ]
    names = ["q_proj", "k_proj", "k_proj" if spec.values_from_keys else "v_proj"]
    return [loader.rows(*each, bias=spec.qkv_bias) for each in zip(names, heights, parts, strict=True)]


def _suits_fp8(key: Weight, norm: Tensor | None, dim: int) -> bool:
    """A key's rounding error grows with its bias, which in some layers of Qwen2 dwarfs what tells the keys apart."""
    if key.bias is None or norm is None:
        return True
    typical_lengths = (key.to_float() * norm).view(-1, dim * len(norm)).norm(dim=1)
    return bool((key.bias.view(-1, dim).norm(dim=1) <= 2 * typical_lengths).all())


def _in_fp8(need: KvNeed, key_bound: float, value_bound: float, rotations: Rotations | None) -> KvNeed:
    if rotations:  # a rotation mixes two values, and YaRN lengthens them
        key_bound *= math.sqrt(2) * max(1.0, rotations.amplitude)
    return need._replace(itemsize=1, scales=(key_bound / FP8_MAX, value_bound / FP8_MAX))
