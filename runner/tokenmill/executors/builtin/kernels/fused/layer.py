"""The elementwise parts of a decoder layer, each in one pass over memory."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import FP8, FP8_MAX, Batch, HeadNorms, LayerCache


def add_norm(
    residual: Tensor,
    update: Tensor,
    weight: Tensor,
    eps: float,
    update_scales: Tensor | None = None,
    fp8_scale: float | None = None,
    peaks: Tensor | None = None,
) -> Tensor:
    num_tokens, width = residual.shape
    normed = torch.empty_like(residual, dtype=residual.dtype if fp8_scale is None else FP8)
    block = triton.next_power_of_2(width)
    _add_norm[(num_tokens,)](
        residual, update, update_scales, weight, normed, peaks, eps, 1 / (fp8_scale or 1.0), width, block,
        num_warps=_warps_for(block, 16),
    )  # fmt: skip
    return normed


def gate(gate_up: Tensor, fp8: bool = False, input_scales: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty((num_tokens, width), dtype=FP8 if fp8 else gate_up.dtype)
    peaks = gate_up.new_empty((num_tokens, 1), dtype=torch.float32) if fp8 else None
    block = triton.next_power_of_2(width) if fp8 else 2048  # a token's peak needs its whole row in one program
    _gate[(num_tokens, triton.cdiv(width, block))](
        gate_up, input_scales, gated, peaks, FP8_MAX, width, block, num_warps=_warps_for(block, 32 if fp8 else 16)
    )
    return gated, peaks


def rotate_and_cache(
    qkv: Tensor, batch: Batch, cache: LayerCache, rotations: Tensor | None, norms: HeadNorms | None = None
) -> Tensor:
    _, num_kv_heads, page_size, dim = cache.keys.shape
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    _rotate_and_cache[(len(qkv),)](
        qkv, batch.positions, batch.locations, rotations, norms and norms.query, norms and norms.key,
        cache.keys, cache.values, norms.eps if norms else 0.0, 1 / cache.key_scale, 1 / cache.value_scale,
        num_heads, num_kv_heads, dim, page_size,
        triton.next_power_of_2(num_heads), triton.next_power_of_2(num_kv_heads), triton.next_power_of_2(dim // 2),
    )  # fmt: skip
    return qkv[:, :num_heads]


def _warps_for(block: int, elements_per_thread: int) -> int:
    return max(1, min(32, block // (32 * elements_per_thread)))


@triton.jit
def _add_norm(
    residual_ptr, update_ptr, update_scales_ptr, weight_ptr, normed_ptr, peaks_ptr, eps, inverse_scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = token * WIDTH + columns
    update = tl.load(update_ptr + offsets, inside, 0.0).to(tl.float32)
    if update_scales_ptr is not None:
        update *= tl.load(update_scales_ptr + token)
    total = tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32) + update
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(residual_ptr + offsets, total, inside)
    factor = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    weighted = total * weight
    if peaks_ptr is not None:
        peak = tl.maximum(tl.max(tl.abs(weighted)), 1e-12)
        tl.store(peaks_ptr + token, peak * factor)
        factor = 1 / peak
    tl.store(normed_ptr + offsets, weighted * (factor * inverse_scale), inside)


@triton.jit
def _gate(
    gate_up_ptr, input_scales_ptr, gated_ptr, peaks_ptr, FP8_MAX: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up_ptr + (token * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    if input_scales_ptr is not None:
        input_scale = tl.load(input_scales_ptr + token)
        gates, ups = gates * input_scale, ups * input_scale
    gated = gates * tl.sigmoid(gates) * ups
    if peaks_ptr is not None:
        peak = tl.maximum(tl.max(tl.abs(gated)), 1e-12)
        tl.store(peaks_ptr + token, peak)
        gated *= FP8_MAX / peak
    tl.store(gated_ptr + token * WIDTH + columns, gated, inside)


@triton.jit
def _move_heads(
    source_ptr, target_ptr, rotation_ptr, norm_ptr, eps, factor,
    TARGET_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """Copy one token's heads, normed and rotated on the way where those pointers are given."""
    HALF: tl.constexpr = DIM // 2
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    low = tl.load(source_ptr + heads * DIM + dims, inside, 0.0).to(tl.float32)
    high = tl.load(source_ptr + heads * DIM + HALF + dims, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low *= inverse_rms * tl.load(norm_ptr + dims, dims < HALF, 0.0)
        high *= inverse_rms * tl.load(norm_ptr + HALF + dims, dims < HALF, 0.0)
    if rotation_ptr is not None:
        cos = tl.load(rotation_ptr + dims, dims < HALF, 0.0)
        sin = tl.load(rotation_ptr + HALF + dims, dims < HALF, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target_ptr + heads * TARGET_STRIDE + dims, low * factor, inside)
    tl.store(target_ptr + heads * TARGET_STRIDE + HALF + dims, high * factor, inside)


@triton.jit
def _rotate_and_cache(
    qkv_ptr, positions_ptr, locations_ptr, rotations_ptr, query_norm_ptr, key_norm_ptr, keys_ptr, values_ptr,
    eps, inverse_key_scale, inverse_value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    query_ptr = qkv_ptr + token * (HEADS + 2 * KV_HEADS) * DIM
    location = tl.load(locations_ptr + token).to(tl.int64)
    cached = (location // PAGE * KV_HEADS * PAGE + location % PAGE) * DIM
    if rotations_ptr is not None:
        rotations_ptr += tl.load(positions_ptr + token) * DIM
    if rotations_ptr is not None or query_norm_ptr is not None:
        _move_heads(
            query_ptr, query_ptr, rotations_ptr, query_norm_ptr, eps, 1.0, DIM, HEADS, DIM, BLOCK_HEADS, BLOCK_HALF
        )
    _move_heads(
        query_ptr + HEADS * DIM, keys_ptr + cached, rotations_ptr, key_norm_ptr, eps, inverse_key_scale,
        PAGE * DIM, KV_HEADS, DIM, BLOCK_KV_HEADS, BLOCK_HALF,
    )  # fmt: skip
    _move_heads(
        query_ptr + (HEADS + KV_HEADS) * DIM, values_ptr + cached, None, None, eps, inverse_value_scale,
        PAGE * DIM, KV_HEADS, DIM, BLOCK_KV_HEADS, BLOCK_HALF,
    )  # fmt: skip
