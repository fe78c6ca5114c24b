"""The elementwise parts of a decoder layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import (
    FP8,
    FP8_MAX,
    Batch,
    HeadNorms,
    LayerCache,
    to_fp8,
)


def add_norm(
    residual: Tensor,
    update: Tensor,
    weight: Tensor,
    eps: float,
    update_scales: Tensor | None = None,
    fp8_scale: float | None = None,
    peaks: Tensor | None = None,
) -> Tensor:
    """Add `update`, times its scale for each token, to `residual` in place, and return the sum's RMS norm.

    With `peaks`, each token's largest magnitude is written there and divided out.
    """
    residual += update if update_scales is None else update * update_scales
    normed = F.rms_norm(residual, weight.shape, weight, eps)
    if peaks is not None:
        normed = normed / peaks.copy_(normed.abs().amax(1, keepdim=True)).clamp_(min=1e-12)
    return normed if fp8_scale is None else to_fp8(normed, fp8_scale)


def gate(gate_up: Tensor, fp8: bool = False, input_scales: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """SwiGLU. In FP8, each token is stretched to fill the range, and its largest magnitude is returned too."""
    gates, ups = (gate_up if input_scales is None else (gate_up * input_scales).to(gate_up.dtype)).chunk(2, dim=1)
    gated = F.silu(gates).mul_(ups)
    if not fp8:
        return gated, None
    peaks = gated.abs().amax(1, keepdim=True).float().clamp_(min=1e-12)
    return to_fp8(gated, peaks / FP8_MAX), peaks


def rotate_and_cache(
    qkv: Tensor, batch: Batch, cache: LayerCache, rotations: Tensor | None, norms: HeadNorms | None = None
) -> Tensor:
    """Apply RoPE, store keys and values, and return the queries. `qkv` is [token, head, dim] and is overwritten.

    `rotations` is [position, cosines then sines].
    """
    _, num_kv_heads, page_size, _ = cache.keys.shape
    queries, keys, values = qkv.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
    if norms is not None:
        queries.copy_(F.rms_norm(queries, norms.query.shape, norms.query, norms.eps))
        keys.copy_(F.rms_norm(keys, norms.key.shape, norms.key, norms.eps))
    if rotations is not None:
        cos, sin = rotations.index_select(0, batch.positions)[:, None].chunk(2, dim=2)
        low, high = qkv[:, :-num_kv_heads].chunk(2, dim=2)
        low_sin = low * sin
        low.mul_(cos).addcmul_(high, sin, value=-1)
        high.mul_(cos).add_(low_sin)
    if cache.keys.dtype == FP8:
        keys, values = to_fp8(keys, cache.key_scale), to_fp8(values, cache.value_scale)

    if "cache lines" not in batch.memo:
        pages, offsets = batch.locations.long() // page_size, batch.locations % page_size
        lines = (pages[:, None] * num_kv_heads + torch.arange(num_kv_heads)) * page_size + offsets[:, None]
        batch.memo["cache lines"] = lines.flatten(), pages[offsets == 0]
    lines, fresh_pages = batch.memo["cache lines"]
    for stored, new in ((cache.keys, keys), (cache.values, values)):
        words = stored.view(torch.int32)  # torch indexes few of its float types, and these copy faster
        words.index_fill_(0, fresh_pages, 0)  # `attend` reads whole pages, and no mask hides an earlier row's NaN
        words.flatten(0, 2).index_copy_(0, lines, new.flatten(0, 1).view(torch.int32))
    return queries
