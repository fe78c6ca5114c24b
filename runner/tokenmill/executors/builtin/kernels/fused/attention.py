"""Paged attention: one kernel, launched in a different shape for each kind of tile."""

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
    fp8_scores: bool = False


class Launches(NamedTuple):
    shared: Launch
    prefill: Launch
    decode: Launch
    sparse_decode: Launch
    """For too few sequences to fill the GPU with one warp each."""


_SPARSE_PROGRAMS = 1024


@functools.cache
def _launches(device: torch.device, dtype: torch.dtype, dim: int, group: int) -> Launches:
    rows = max(16, triton.next_power_of_2(group))
    roomy = (
        device.type == "cuda" and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 150_000
    )
    if dim * dtype.itemsize > 256 or dtype == torch.float32 or not roomy:
        narrow = Launch(rows, 32, 4, 2)
        wide = Launch(max(rows, 64 if dim * dtype.itemsize <= 512 else 16), 32, 4, 2)
        return Launches(wide, wide, narrow, narrow)
    return Launches(
        shared=Launch(max(rows, 64), 64, 4, 3),
        prefill=Launch(128, 64, 8, 3),
        decode=Launch(rows, 32, 1, 3),
        sparse_decode=Launch(rows, 128, 4, 3),
    )


def tile_rows(device: torch.device, dtype: torch.dtype, dim: int, group: int) -> tuple[int, int]:
    launches = _launches(device, dtype, dim, group)
    return launches.shared.rows, launches.prefill.rows


def attend(
    queries: Tensor, batch: Batch, cache: LayerCache, scoring: Scoring, fp8_scale: float | None = None
) -> Tensor:
    num_tokens, num_heads, dim = queries.shape
    _, num_kv_heads, page_size, _ = cache.keys.shape
    group = num_heads // num_kv_heads
    launches = _launches(queries.device, queries.dtype, dim, group)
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
                num_kv_heads, group, dim, page_size, launch.rows, launch.columns, max(16, triton.next_power_of_2(dim)),
                launch.fp8_scores, num_warps=launch.warps, num_stages=launch.stages,
            )  # fmt: skip

    is_sparse = len(batch.decode_tiles) * num_kv_heads < _SPARSE_PROGRAMS
    run(batch.shared_tiles, launches.shared, "shared")
    run(batch.decode_tiles, launches.sparse_decode if is_sparse else launches.decode, "decode")
    run(batch.prefill_tiles, launches.prefill, "prefill")
    return attended


@triton.jit
def _accumulate(
    weighted, peak, total, queries, positions, keys_ptr, values_ptr, pages_ptr, start, end, scale,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Online softmax, in base 2, over positions `start` to `end`."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for first in range(start, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        if COLUMNS <= PAGE:
            pages = tl.load(pages_ptr + first // PAGE)
        elif MASKED:
            pages = tl.load(pages_ptr + columns // PAGE, columns < end, 0)
        else:
            pages = tl.load(pages_ptr + columns // PAGE)
        offsets = (pages.to(tl.int64) * (KV_HEADS * PAGE * DIM) + columns % PAGE * DIM)[:, None] + dims
        if MASKED or DIM != BLOCK_DIM:
            inside = (columns < end)[:, None] & (dims < DIM)
            keys = tl.load(keys_ptr + offsets, inside, 0.0)
            values = tl.load(values_ptr + offsets, inside, 0.0)
        else:
            keys = tl.load(keys_ptr + offsets)
            values = tl.load(values_ptr + offsets)
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            CAP: tl.constexpr = SOFTCAP * 1.4426950408889634
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if MASKED:
            visible = columns[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if WINDOW > 0:
                visible &= columns[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        if values.dtype.is_fp8():
            values = values.to(tl.float16)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _attend(
    queries_ptr, keys_ptr, values_ptr, attended_ptr, tiles_ptr, positions_ptr, table_ptr, partials_ptr, log_sums_ptr,
    scale, output_factor,
    QUERY_STRIDE: tl.constexpr, TABLE_STRIDE: tl.constexpr,
    KIND: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_DIM: tl.constexpr, FP8_SCORES: tl.constexpr,
):  # fmt: skip
    tile_ptr = tiles_ptr + tl.program_id(0) // KV_HEADS * 5
    kv_head = tl.program_id(0) % KV_HEADS
    first_token, num_tokens, slot = tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    start, end = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
    if num_tokens == 0:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_real = rows // GROUP < num_tokens
    inside = is_real[:, None] & (dims < DIM)
    tokens = first_token + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    outputs = tokens * (KV_HEADS * GROUP) + heads
    queries = tl.load(queries_ptr + (tokens * QUERY_STRIDE + heads * DIM)[:, None] + dims, inside, 0.0)
    if keys_ptr.dtype.element_ty.is_fp8():
        if FP8_SCORES:
            query_scale = tl.maximum(tl.max(tl.abs(queries)).to(tl.float32), 1e-12) / 448
            queries = (queries / query_scale).to(keys_ptr.dtype.element_ty)
            scale *= query_scale
        else:
            queries = queries.to(tl.float16)  # FP8 widens to float16 in one instruction, to bfloat16 in several
    if KIND == "shared":
        positions = tl.load(positions_ptr + tokens, is_real, end)
    else:
        positions = end - num_tokens + rows // GROUP

    weighted = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, since a window can hide all of a tile from a row
    total = tl.zeros((ROWS,), tl.float32)
    if KIND == "decode":
        resumes = rows < tl.where(start > 0, GROUP, 0)
        weighted = tl.load(partials_ptr + outputs[:, None] * DIM + dims, inside & resumes[:, None], 0.0).to(tl.float32)
        peak = tl.load(log_sums_ptr + outputs, resumes, -1e30)
        total = resumes.to(tl.float32)

    keys_ptr += kv_head * PAGE * DIM
    values_ptr += kv_head * PAGE * DIM
    pages_ptr = table_ptr + slot.to(tl.int64) * TABLE_STRIDE
    if WINDOW > 0:
        start = tl.maximum(start, tl.maximum(tl.min(positions) - WINDOW + 1, 0) // PAGE * PAGE)
    elif KIND != "decode":
        seen_by_all = (end if KIND == "shared" else end - num_tokens + 1) // COLUMNS * COLUMNS
        weighted, peak, total = _accumulate(
            weighted, peak, total, queries, positions, keys_ptr, values_ptr, pages_ptr, 0, seen_by_all, scale,
            False, WINDOW, SOFTCAP, KV_HEADS, DIM, PAGE, COLUMNS, BLOCK_DIM,
        )  # fmt: skip
        start = seen_by_all
    weighted, peak, total = _accumulate(
        weighted, peak, total, queries, positions, keys_ptr, values_ptr, pages_ptr, tl.multiple_of(start, PAGE), end,
        scale, True, WINDOW, SOFTCAP, KV_HEADS, DIM, PAGE, COLUMNS, BLOCK_DIM,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    if KIND == "shared":
        tl.store(partials_ptr + outputs[:, None] * DIM + dims, weighted / total[:, None], inside)
        tl.store(log_sums_ptr + outputs, peak + tl.log2(total), is_real)
    else:
        tl.store(attended_ptr + outputs[:, None] * DIM + dims, weighted * (output_factor / total)[:, None], inside)
