"""Paged attention: one kernel, launched in a different shape for each kind of tile."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import FP8, Batch, LayerCache, Scoring


class Launch(NamedTuple):
    """A program takes `rows` pairs of token and query head, and walks their keys `columns` at a time."""

    rows: int
    columns: int
    warps: int
    stages: int


class Launches(NamedTuple):
    shared: Launch
    prefill: Launch
    decode: Launch
    sparse_decode: Launch
    """For too few sequences to fill the GPU with one warp each."""


_SPARSE_PROGRAMS = 3072
_HOPPER_SHARED_BYTES = 200_000
LOG2_E = tl.constexpr(math.log2(math.e))


@functools.cache
def _launches(device: torch.device, kv_dtype: torch.dtype, dim: int, group: int) -> Launches:
    """Timed on an H100. All fit in the 99 KiB of shared memory that smaller GPUs have."""
    rows, head_bytes = max(16, triton.next_power_of_2(group)), triton.next_power_of_2(dim) * max(kv_dtype.itemsize, 2)
    shared_bytes = (
        torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device.type == "cuda" else 0
    )
    stages = 5 if kv_dtype == FP8 else 3  # the page table's look-up takes a stage from every load
    if head_bytes > 256 or kv_dtype == torch.float32:
        wide, narrow = Launch(max(rows, 64 if head_bytes <= 512 else 16), 32, 4, 2), Launch(rows, 32, 4, 2)
        return Launches(wide, wide, narrow, narrow)
    return Launches(
        shared=Launch(max(rows, 64), 64, 4, stages),
        prefill=Launch(128, 32 if dim > 64 else 64, 4, stages),
        decode=Launch(rows, 32, 1, stages),
        sparse_decode=Launch(rows, 128 if shared_bytes > _HOPPER_SHARED_BYTES else 64, 4, stages),
    )


def tile_rows(device: torch.device, kv_dtype: torch.dtype, dim: int, group: int) -> tuple[int, int]:
    launches = _launches(device, kv_dtype, dim, group)
    return launches.shared.rows, launches.prefill.rows


def attend(
    queries: Tensor, batch: Batch, cache: LayerCache, scoring: Scoring, fp8_scale: float | None = None
) -> Tensor:
    num_tokens, num_heads, dim = queries.shape
    _, num_kv_heads, page_size, _ = cache.keys.shape
    group = num_heads // num_kv_heads
    launches = _launches(queries.device, cache.keys.dtype, dim, group)
    attended = queries.new_empty((num_tokens, num_heads * dim), dtype=queries.dtype if fp8_scale is None else FP8)
    partials = queries.new_empty(attended.shape)  # what shared tiles leave for decode tiles to go on from
    log_sums = queries.new_empty((num_tokens, num_heads), dtype=torch.float32)

    def run(tiles: Tensor, launch: Launch, kind: str) -> None:
        if len(tiles):
            _attend[(len(tiles) * num_kv_heads,)](
                queries, cache.keys, cache.values, attended, tiles, batch.positions, batch.page_table,
                partials, log_sums,
                scoring.scale * cache.key_scale * math.log2(math.e), cache.value_scale / (fp8_scale or 1.0),
                queries.stride(0), batch.page_table.stride(0), kind, scoring.window, scoring.softcap,
                num_kv_heads, group, dim, page_size, launch.rows, launch.columns, max(32, triton.next_power_of_2(dim)),
                num_warps=launch.warps, num_stages=launch.stages,
            )  # fmt: skip

    is_sparse = len(batch.decode_tiles) * num_kv_heads <= _SPARSE_PROGRAMS
    run(batch.shared_tiles, launches.shared, "shared")
    run(batch.decode_tiles, launches.sparse_decode if is_sparse else launches.decode, "decode")
    run(batch.prefill_tiles, launches.prefill, "prefill")
    return attended


@triton.jit
def _load_rows(base_ptr, rows, is_wanted, MASKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)[None, :]
    if MASKED or WIDTH != BLOCK:
        loaded = tl.load(base_ptr + rows[:, None] * WIDTH + offsets, is_wanted[:, None] & (offsets < WIDTH), 0.0)
    else:
        loaded = tl.load(base_ptr + rows[:, None] * WIDTH + offsets)
    return loaded


@triton.jit
def _weigh(weighted, decay, weights, values):
    if values.dtype.is_fp8():
        values = values.to(tl.float16)
    return tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")


@triton.jit
def _accumulate(
    weighted, peak, total, queries, remainders, positions, keys_ptr, values_ptr, pages_ptr, start, end, scale,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PAIRED: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Online softmax, in base 2, over positions `start` to `end`."""
    for first in range(start, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        is_cached = columns < end
        pages = tl.load(pages_ptr + columns // PAGE, is_cached, 0) if MASKED else tl.load(pages_ptr + columns // PAGE)
        rows = pages.to(tl.int64) * (KV_HEADS * PAGE) + columns % PAGE
        keys = tl.trans(_load_rows(keys_ptr, rows, is_cached, MASKED, DIM, BLOCK_DIM).to(queries.dtype))
        if PAIRED:
            pairs_ptr = values_ptr.to(tl.pointer_type(tl.uint16))
            values = _load_rows(pairs_ptr, rows, is_cached, MASKED, DIM // 2, BLOCK_DIM // 2)
        else:
            values = _load_rows(values_ptr, rows, is_cached, MASKED, DIM, BLOCK_DIM)

        scores = tl.dot(queries, keys, input_precision="ieee")
        if remainders is not None:
            scores = tl.dot(remainders, keys, scores)
        factor = scale
        if SOFTCAP > 0:
            factor = SOFTCAP * LOG2_E
            scores = 2 * tl.sigmoid(scores * (2 * scale / factor)) - 1  # tanh
        if MASKED:
            visible = columns[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if WINDOW > 0:
                visible &= columns[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        if PAIRED:
            even = values.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
            odd = (values >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
            weighted = (_weigh(weighted[0], decay, weights, even), _weigh(weighted[1], decay, weights, odd))
        else:
            weighted = _weigh(weighted, decay, weights, values)
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _attend(
    queries_ptr, keys_ptr, values_ptr, attended_ptr, tiles_ptr, positions_ptr, table_ptr, partials_ptr, log_sums_ptr,
    scale, output_factor,
    QUERY_STRIDE: tl.constexpr, TABLE_STRIDE: tl.constexpr,
    KIND: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    tile_ptr = tiles_ptr + tl.program_id(0) // KV_HEADS * 5
    kv_head = tl.program_id(0) % KV_HEADS
    first_token, num_tokens, slot = tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    start, end = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
    if num_tokens == 0:
        return

    rows = tl.arange(0, ROWS)
    is_real = rows // GROUP < num_tokens
    tokens = first_token + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    outputs = tokens * (KV_HEADS * GROUP) + heads
    queries = _load_rows(queries_ptr, tokens * (QUERY_STRIDE // DIM) + heads, is_real, True, DIM, BLOCK_DIM)
    positions = end - num_tokens + rows // GROUP
    if KIND == "shared":
        positions = tl.load(positions_ptr + tokens, is_real, end)

    STORED: tl.constexpr = keys_ptr.dtype.element_ty
    # A warp cannot transpose single bytes as it loads them, so it reads FP8 values in pairs: even dims, then odd.
    PAIRED: tl.constexpr = STORED.is_fp8() and KIND == "decode"
    remainders = None
    if PAIRED:
        queries = queries.to(tl.float16)  # FP8 widens to float16 in one instruction, to bfloat16 in several
    elif STORED.is_fp8():
        # With many rows it is faster to leave the keys in FP8, and write the queries as the sum of two FP8 terms.
        query_scale = tl.maximum(tl.max(tl.abs(queries)).to(tl.float32), 1e-12) / 256
        scale *= query_scale
        exact = queries * (1 / query_scale)
        queries = exact.to(STORED)
        remainders = (exact - queries.to(tl.float32)).to(STORED)

    half = tl.zeros((ROWS, BLOCK_DIM // 2), tl.float32)
    weighted = (half, half) if PAIRED else tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a window can hide all of a tile from a row
    total = tl.zeros((ROWS,), tl.float32)
    keys_ptr += kv_head * PAGE * DIM
    values_ptr += kv_head * PAGE * DIM
    pages_ptr = table_ptr + slot.to(tl.int64) * TABLE_STRIDE
    has_prefix = start > 0
    if WINDOW > 0:
        start = tl.maximum(start, tl.maximum(tl.min(positions) - WINDOW + 1, 0) // PAGE * PAGE)
    elif KIND != "decode":
        seen_by_all = (end if KIND == "shared" else end - num_tokens + 1) // COLUMNS * COLUMNS
        weighted, peak, total = _accumulate(
            weighted, peak, total, queries, remainders, positions, keys_ptr, values_ptr, pages_ptr, 0, seen_by_all,
            scale, False, WINDOW, SOFTCAP, PAIRED, KV_HEADS, DIM, PAGE, COLUMNS, BLOCK_DIM,
        )  # fmt: skip
        start = seen_by_all
    weighted, peak, total = _accumulate(
        weighted, peak, total, queries, remainders, positions, keys_ptr, values_ptr, pages_ptr,
        tl.multiple_of(start, PAGE), end, scale, True, WINDOW, SOFTCAP, PAIRED, KV_HEADS, DIM, PAGE, COLUMNS, BLOCK_DIM,
    )  # fmt: skip
    if PAIRED:
        weighted = tl.interleave(weighted[0], weighted[1])

    total = tl.maximum(total, 1e-30)
    attended, log_sum = weighted * (1 / total)[:, None], peak + tl.log2(total)
    if KIND == "decode":  # noqa: SIM102 (settled when compiling, unlike the next)
        if has_prefix:
            prefix = _load_rows(partials_ptr, outputs, is_real, True, DIM, BLOCK_DIM)
            prefix_share = tl.sigmoid((tl.load(log_sums_ptr + outputs, is_real, 0.0) - log_sum) / LOG2_E)
            attended += prefix_share[:, None] * (prefix - attended)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = is_real[:, None] & (dims < DIM)
    if KIND == "shared":
        tl.store(partials_ptr + outputs[:, None] * DIM + dims, attended, inside)
        tl.store(log_sums_ptr + outputs, log_sum, is_real)
    else:
        tl.store(attended_ptr + outputs[:, None] * DIM + dims, attended * output_factor, inside)
