"""The elementwise parts of a decoder layer, each in one pass over memory."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.description import Activation
from tokenmill.executors.builtin.kernels.operands import PLAIN, Batch, Form, HeadNorms, Join, KvCache, Scaled
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS


def add_norm(
    residual: Tensor, update: Scaled | None, join: Join, weight: Tensor | None, eps: float, form: Form = PLAIN
) -> Scaled:
    num_tokens, width = residual.shape
    normed, block = allocate(residual, width, form), ceil_power_of_2(width)
    _add_norm[(num_tokens,)](
        residual, *(update or (None, None)), join.norm, weight, *normed,
        join.update_factor, join.total_factor, eps, 1 / (form.scale or 1.0), residual.stride(0), width, block,
        num_warps=warps_for(block, 16),
    )  # fmt: skip
    return normed


def gate(gate_up: Tensor, scales: Tensor | None, activation: Activation, form: Form = PLAIN) -> Scaled:
    width = gate_up.shape[1] // 2
    gated = allocate(gate_up, width, form)
    block = ceil_power_of_2(width) if form.per_token else 2048  # a token's peak needs its whole row in one program
    _gate[(len(gate_up), -(-width // block))](
        gate_up, scales, *gated, 1 / (form.scale or 1.0), *activation, width, block,
        num_warps=warps_for(block, 32 if form.per_token else 16),
    )  # fmt: skip
    return gated


def quantize(values: Tensor, form: Form) -> Scaled:
    return Scaled(values) if form.scale is None else add_norm(values, None, Join(), None, 0.0, form)


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    cache: KvCache,
    rotations: Tensor | None,
    norms: HeadNorms,
) -> None:
    (num_tokens, num_heads, dim), (_, num_kv_heads, value_dim) = queries.shape, values.shape
    _rotate_and_cache[(num_tokens,)](
        queries, keys, values, batch.locations(cache.table), rotations, norms.query, norms.key, norms.value,
        cache.keys, cache.values, cache.keys.stride(0), norms.eps, 1 / cache.key_scale, 1 / cache.value_scale,
        *queries.stride()[:2], keys.stride(0), values.stride(0), PAGE_TOKENS,
        0 if rotations is None else rotations.shape[1] // 2, num_heads, num_kv_heads, dim, value_dim,
        num_warps=warps_for(ceil_power_of_2(num_heads * dim), 32, least=4),
    )  # fmt: skip


def ceil_power_of_2(number: int) -> int:
    """Triton's own takes microseconds, which add up over a step's launches."""
    return 1 << (number - 1).bit_length()


@functools.cache
def has_large_shared_memory(device: torch.device) -> bool:
    """As Hopper has, and the GPUs for data centres after it."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 200_000


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def count_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def warps_for(block: int, elements_per_thread: int, least: int = 1) -> int:
    return max(least, min(32, block // (32 * elements_per_thread)))


def allocate(like: Tensor, width: int, form: Form) -> Scaled:
    peaks = like.new_empty((len(like), 1), dtype=torch.float32) if form.per_token else None
    return Scaled(like.new_empty((len(like), width), dtype=form.dtype(like.dtype)), peaks)


@triton.jit
def store_token(values, inside, values_ptr, peak_ptr, inverse_scale):
    """One token's values, in the form that `allocate` was given."""
    if peak_ptr is not None:
        peak = tl.maximum(tl.max(tl.abs(values)), 1e-12)
        tl.store(peak_ptr + tl.program_id(0), peak)
        inverse_scale /= peak
    tl.store(values_ptr, values * inverse_scale, inside)


@triton.jit
def is_skipped(skipped, places_back):
    return (skipped >> tl.minimum(tl.maximum(places_back, 0), 63) & 1) == 1


@triton.jit
def activate(gates, ups, NAME: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, ROUGH: tl.constexpr = False):
    if NAME == "clamped":
        gates, ups = tl.minimum(gates, LIMIT), tl.clamp(ups, -LIMIT, LIMIT) + 1
        opened = _times_sigmoid(gates, ALPHA * gates, ROUGH)
    elif NAME == "silu":
        opened = _times_sigmoid(gates, gates, ROUGH)
    elif NAME == "gelu_tanh":
        opened = _times_sigmoid(gates, 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates), ROUGH)
    else:
        opened = gates * (0.5 + 0.5 * tl.erf(gates * 0.7071067811865476))
    return opened * ups


@triton.jit
def _times_sigmoid(values, x, ROUGH: tl.constexpr):
    """The rough sigmoid takes the GPU's tanh, a single instruction, and errs by 2**-12 at most."""
    if ROUGH:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
        return 0.5 * values * tanh + 0.5 * values
    return values * tl.sigmoid(x)


@triton.jit
def _add_norm(
    residual_ptr, update_ptr, update_scales_ptr, update_weight_ptr, weight_ptr, normed_ptr, peaks_ptr,
    update_factor, total_factor, eps, inverse_scale, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.load(residual_ptr + token * STRIDE + columns, inside, 0.0).to(tl.float32)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, inside, 0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + token * WIDTH + columns, inside, 0.0).to(tl.float32)
        if update_scales_ptr is not None:
            update *= tl.load(update_scales_ptr + token)
        if update_weight_ptr is not None:
            update *= tl.load(update_weight_ptr + columns, inside, 0.0) * tl.rsqrt(
                tl.sum(update * update) / WIDTH + eps
            )
        total = (total + update * update_factor) * total_factor
        tl.store(residual_ptr + token * STRIDE + columns, total, inside)
    if weight_ptr is not None:
        total *= weight * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    store_token(total, inside, normed_ptr + token * WIDTH + columns, peaks_ptr, inverse_scale)


@triton.jit
def _gate(
    gate_up_ptr, input_scales_ptr, gated_ptr, peaks_ptr, inverse_scale,
    NAME: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up_ptr + (token * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    if input_scales_ptr is not None:
        input_scale = tl.load(input_scales_ptr + token)
        gates, ups = gates * input_scale, ups * input_scale
    gated = activate(gates, ups, NAME, ALPHA, LIMIT)
    store_token(gated, inside, gated_ptr + token * WIDTH + columns, peaks_ptr, inverse_scale)


@triton.jit
def _move_heads(
    source_ptr, target_ptr, rotation_ptr, norm_ptr, eps, factor,
    SOURCE_STRIDE: tl.constexpr, TARGET_STRIDE: tl.constexpr, ANGLES: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Copy one token's heads, normed and rotated on the way where those pointers are given."""
    HALF: tl.constexpr = DIM // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < HEADS) & (dims < HALF)
    low = tl.load(source_ptr + heads * SOURCE_STRIDE + dims, inside, 0.0).to(tl.float32)
    high = tl.load(source_ptr + heads * SOURCE_STRIDE + HALF + dims, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low *= inverse_rms * tl.load(norm_ptr + dims, dims < HALF, 0.0)
        high *= inverse_rms * tl.load(norm_ptr + HALF + dims, dims < HALF, 0.0)
    if rotation_ptr is not None:
        cos = tl.load(rotation_ptr + dims, dims < ANGLES, 1.0)
        sin = tl.load(rotation_ptr + ANGLES + dims, dims < ANGLES, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target_ptr + heads * TARGET_STRIDE + dims, low * factor, inside)
    tl.store(target_ptr + heads * TARGET_STRIDE + HALF + dims, high * factor, inside)


@triton.jit
def _rotate_and_cache(
    queries_ptr, keys_ptr, values_ptr, locations_ptr, rotations_ptr, query_norm_ptr, key_norm_ptr, value_norm_ptr,
    key_pages_ptr, value_pages_ptr, page_stride, eps, inverse_key_scale, inverse_value_scale,
    QUERY_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, ANGLES: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    location = tl.load(locations_ptr + token).to(tl.int64)
    page, offset = location // PAGE * page_stride, location % PAGE
    if rotations_ptr is not None:
        rotations_ptr += token * 2 * ANGLES
    if rotations_ptr is not None or query_norm_ptr is not None:
        queries_ptr += token * QUERY_STRIDE
        _move_heads(
            queries_ptr,
            queries_ptr,
            rotations_ptr,
            query_norm_ptr,
            eps,
            1.0,
            HEAD_STRIDE,
            HEAD_STRIDE,
            ANGLES,
            HEADS,
            DIM,
        )
    _move_heads(
        keys_ptr + token * KEY_STRIDE, key_pages_ptr + page + offset * DIM, rotations_ptr, key_norm_ptr,
        eps, inverse_key_scale, DIM, PAGE * DIM, ANGLES, KV_HEADS, DIM,
    )  # fmt: skip
    _move_heads(
        values_ptr + token * VALUE_STRIDE, value_pages_ptr + page + offset * VALUE_DIM, None, value_norm_ptr,
        eps, inverse_value_scale, VALUE_DIM, PAGE * VALUE_DIM, 0, KV_HEADS, VALUE_DIM,
    )  # fmt: skip
