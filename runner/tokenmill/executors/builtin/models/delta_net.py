"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. Each rank has some key heads, with their values."""

import torch
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import DeltaNetSpec
from tokenmill.executors.builtin.kernels.operands import PLAIN, Batch, DeltaCache, Scaled
from tokenmill.executors.builtin.models.linear import make_linear
from tokenmill.executors.builtin.models.loader import Loader, input_bound, scaled
from tokenmill.executors.builtin.models.weights import Weight, concatenate


class DeltaNet:
    form = PLAIN  # the decays' projection is never rounded

    def __init__(self, spec: DeltaNetSpec, loader: Loader, norm: Tensor | None) -> None:
        key_heads, dim = loader.shard.heads(spec.key_heads), spec.dim
        heads = scaled(key_heads, spec.value_heads // spec.key_heads)
        self.need = spec.need(loader.shard.size, loader.dtype.itemsize)
        self._eps = loader.model.eps

        # The rows of queries, keys and values, where they are stored one after the other.
        key_height, value_height = spec.key_heads * dim, spec.value_heads * dim
        height = 2 * key_height + value_height
        parts = [scaled(key_heads, dim), scaled(key_heads, dim, key_height), scaled(heads, dim, 2 * key_height)]
        if loader.has("in_proj_qkvz.weight"):
            qkvz = _ungroup(loader, "in_proj_qkvz", [key_height] * 2 + [value_height] * 2, spec.key_heads, key_heads)
            gates = _ungroup(loader, "in_proj_ba", [spec.value_heads] * 2, spec.key_heads, key_heads)
        else:
            qkv = [loader.rows("in_proj_qkv", height, own) for own in parts]
            qkvz = concatenate([*qkv, loader.rows("in_proj_z", value_height, scaled(heads, dim))])
            gates = concatenate([loader.rows(f"in_proj_{kind}", spec.value_heads, heads) for kind in "ba"])
        self._qkvz, self._gates = loader.linear(qkvz, input_bound=input_bound(norm)), make_linear(gates, loader.dtype)

        taps = torch.cat([loader.read("conv1d.weight", (height, 1, spec.taps), own).to_float() for own in parts])
        self._taps = taps.view(-1, dim, spec.taps).permute(2, 0, 1).contiguous()
        self._rates = -loader.vector("A_log", spec.value_heads, heads).exp()
        self._biases = loader.vector("dt_bias", spec.value_heads, heads)
        self._norm = loader.vector("norm.weight", dim)
        self.out = loader.after_mixing().linear(loader.columns("out_proj", value_height, scaled(heads, dim)))

    def mix(self, x: Scaled, batch: Batch, cache: DeltaCache) -> Scaled:
        count, need = len(x.values), self.need
        qkv, output_gates = self._qkvz(x).applied().view(count, -1, need.dim).tensor_split([-need.value_heads], 1)
        mixed = kernels.convolve(qkv, self._taps, batch, cache, need.key_heads)
        gates = self._gates(x).values.view(count, 2, -1)
        outputs = kernels.delta_rule(mixed, gates, self._rates, self._biases, batch, cache)
        return kernels.gated_norm(outputs, output_gates, self._norm, self._eps, self.out.form)


def _ungroup(loader: Loader, name: str, heights: list[int], num_groups: int, own: slice) -> Weight:
    """Qwen3-Next stores several projections' rows key head by key head."""
    sizes = [height // num_groups for height in heights]
    weight = loader.rows(name, sum(heights), scaled(own, sum(sizes)))
    rows = torch.arange(len(weight.values)).view(-1, sum(sizes))
    return weight.take(torch.cat([part.flatten() for part in rows.split(sizes, 1)]))
