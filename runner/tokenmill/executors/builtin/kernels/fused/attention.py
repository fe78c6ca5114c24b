"""Paged attention: one kernel, launched in a different shape for each kind of tile.

On Hopper GPUs, prompts and the commonest kind of decoding have faster kernels.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from tokenmill.executors.builtin.kernels.fused import softmax
from tokenmill.executors.builtin.kernels.fused.hopper.share import GENERAL_DECODING, HOPPER_DECODING
from tokenmill.executors.builtin.kernels.fused.layer import (
    ceil_power_of_2,
    has_large_shared_memory,
    is_hopper,
    is_skipped,
)
from tokenmill.executors.builtin.kernels.fused.softmax import LOG2_E
from tokenmill.executors.builtin.kernels.operands import FP8, PLAIN, Batch, Form, KvCache, Scoring
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS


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
# Gluon is experimental, so its kernels run only on the releases that they were tested with.
_HAS_KNOWN_GLUON = (3, 6) <= tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)


@functools.cache
def _launches(device: torch.device, kv_dtype: torch.dtype, dim: int, group: int) -> Launches:
    """Timed on an H100. Smaller GPUs get launches that fit in their 99 KiB of shared memory."""
    rows, is_large = min(max(16, ceil_power_of_2(group)), 64), has_large_shared_memory(device)
    stages = 5 if kv_dtype == FP8 else 3  # the page table's look-up takes a stage from every load
    if kv_dtype == torch.float32 or (dim > 128 and not is_large):
        wide, narrow = Launch(64 if dim <= 128 else 16, 32 if dim <= 256 else 16, 4, 2), Launch(16, 16, 4, 2)
        return Launches(wide, wide, narrow, narrow)
    if dim > 256:
        wide = Launch(64, 32, 8, 3) if rows == 16 else Launch(64, 64, 8, 3)
        narrow = Launch(16, 32, 4, 3) if rows == 16 else Launch(32, 32, 4, 3)
        return Launches(wide, wide, narrow, narrow)
    if dim > 128:
        return Launches(Launch(64, 32, 4, 3), Launch(128, 64, 8, 3), Launch(rows, 32, 4, 5), Launch(rows, 32, 4, 5))
    return Launches(
        shared=Launch(64, 64, 4, stages),
        prefill=Launch(128, 32, 4, 5 if is_large else stages),
        decode=Launch(rows, 32, 1, stages),
        sparse_decode=Launch(rows, 128 if is_large else 64, 4, stages),
    )


def tile_tokens(values: Tensor, group: int) -> tuple[int, int]:
    launches = _launches(values.device, values.dtype, values.shape[3], group)
    # Where a program's rows are no whole number of tokens, several programs share a tile and waste less.
    shared, prefill = (rows // group if rows % group <= rows // 16 else 16 for rows, *_ in launches[:2])
    return shared, prefill


def attend(
    queries: Tensor,
    batch: Batch,
    cache: KvCache,
    scoring: Scoring,
    form: Form = PLAIN,
    gates: Tensor | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    num_tokens, num_heads, dim = queries.shape
    _, num_kv_heads, _, value_dim = cache.values.shape
    group = num_heads // num_kv_heads
    launches = _launches(queries.device, cache.keys.dtype, value_dim, group)
    attended = queries.new_empty((num_tokens, num_heads * value_dim), dtype=form.dtype(queries.dtype))
    partials = queries.new_empty(attended.shape)  # what shared tiles leave for decode tiles to go on from
    log_sums = queries.new_empty((num_tokens, num_heads), dtype=torch.float32)
    scale, output_factor = scoring.scale * cache.key_scale * LOG2_E.value, cache.value_scale / (form.scale or 1.0)

    def run(tiles: Tensor, most_tokens: int, launch: Launch, kind: str, starts_early: bool = False) -> None:
        if len(tiles):
            parts = -(-most_tokens * group // launch.rows)
            tree = (batch.positions, batch.branches.skipped) if batch.branches and kind == "decode" else (None, None)
            _attend[(len(tiles) * num_kv_heads * parts + starts_early,)](
                queries, latent_queries, cache.keys, cache.values, gates, scoring.sinks, attended, partials, log_sums,
                tiles, *tree, batch.page_table, batch.page_table.stride(0), *cache.table, cache.keys.stride(0),
                scale, cache.value_scale / cache.key_scale, output_factor,
                len(batch.prefill_tiles) if starts_early else None,
                *queries.stride()[:2], kind, scoring.window, scoring.softcap, num_kv_heads, group, dim, value_dim,
                PAGE_TOKENS, parts, launch.rows, launch.columns, num_warps=launch.warps, num_stages=launch.stages,
                launch_pdl=starts_early,
            )  # fmt: skip

    sizes, is_sparse = batch.tile_sizes, len(batch.decode_tiles) * num_kv_heads <= _SPARSE_PROGRAMS
    if not scoring.window:
        run(batch.shared_tiles, sizes.shared, launches.shared, "shared")
    decode = launches.sparse_decode if is_sparse else launches.decode
    if latent_queries is not None or not _suits_hopper_prefill(queries):
        run(batch.prefill_tiles, sizes.prefill, launches.prefill, "prefill")
        run(batch.decode_tiles, sizes.decode, decode, "decode")
        return attended

    from tokenmill.executors.builtin.kernels.fused.hopper.decode import attend_decode
    from tokenmill.executors.builtin.kernels.fused.hopper.prefill import attend_prefill

    suits_hopper = gates is None and _suits_hopper_decode(queries, batch, cache, scoring)
    # With drafts, Hopper's kernel too needs most of the multiprocessors.
    beside = HOPPER_DECODING if suits_hopper and sizes.decode == 1 else GENERAL_DECODING[cache.keys.itemsize]
    # The prompts' kernel and the next one run side by side, so nothing may be launched between them.
    if suits_hopper:
        num_taken = batch.decode_tiles.new_zeros(1)
        attend_prefill(queries, batch, cache, scoring, gates, attended, scale, output_factor, beside)
        attend_decode(queries, batch, cache, (partials, log_sums), num_taken, attended, scale, output_factor)
    else:
        attend_prefill(queries, batch, cache, scoring, gates, attended, scale, output_factor, beside)
        run(batch.decode_tiles, sizes.decode, decode, "decode", starts_early=True)
    return attended


def _suits_hopper_prefill(queries: Tensor) -> bool:
    """It is no faster for heads of 64 dims."""
    return _HAS_KNOWN_GLUON and is_hopper(queries.device) and queries.shape[2] in (128, 256) and queries.itemsize == 2


def _suits_hopper_decode(queries: Tensor, batch: Batch, cache: KvCache, scoring: Scoring) -> bool:
    """No trees of drafts, plain scores, and up to 8 query heads for each KV head of 128 dims in FP8."""
    (_, num_heads, dim), (_, num_kv_heads, _, _) = queries.shape, cache.keys.shape
    is_plain = batch.branches is None and not scoring.window and not scoring.softcap and scoring.sinks is None
    suits_heads = cache.keys.dtype == FP8 and dim == cache.values.shape[-1] == 128 and num_heads <= 8 * num_kv_heads
    return len(batch.decode_tiles) > 0 and is_plain and suits_heads and cache.keys.stride(0) % dim == 0


@triton.constexpr_function
def _block(width, least=32):
    return max(least, 1 << (width - 1).bit_length())


@triton.jit
def _load_rows(base_ptr, starts, is_wanted, MASKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)[None, :]
    if MASKED or WIDTH != BLOCK:
        loaded = tl.load(base_ptr + starts[:, None] + offsets, is_wanted[:, None] & (offsets < WIDTH), 0.0)
    else:
        loaded = tl.load(base_ptr + starts[:, None] + offsets)
    return loaded


@triton.jit
def _weigh(weighted, decay, weights, values):
    if values.dtype.is_fp8():
        values = values.to(tl.float16)
    return tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")


@triton.jit
def _accumulate(
    weighted, peak, total, queries, remainders, latent_queries, places, positions, skipped, pages, start, end, scale,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PAIRED: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Over positions `start` to `end`."""
    keys_ptr, values_ptr, cells_ptr, ring_mask, page_stride = pages
    for first in range(start, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        is_cached = columns < end
        cells = cells_ptr + (columns // PAGE & ring_mask if WINDOW > 0 else columns // PAGE)
        numbers = (tl.load(cells, is_cached, 0) if MASKED else tl.load(cells)).to(tl.int64)
        keys = _load_rows(keys_ptr, numbers * page_stride + columns % PAGE * DIM, is_cached, MASKED, DIM, _block(DIM))
        keys = tl.trans(keys.to(queries.dtype))
        if PAIRED:
            pairs_ptr = values_ptr.to(tl.pointer_type(tl.uint16))
            starts = numbers * tl.multiple_of(page_stride // 2, 8) + columns % PAGE * (VALUE_DIM // 2)
            values = _load_rows(pairs_ptr, starts, is_cached, MASKED, VALUE_DIM // 2, _block(VALUE_DIM) // 2)
        else:
            starts = numbers * page_stride + columns % PAGE * VALUE_DIM
            values = _load_rows(values_ptr, starts, is_cached, MASKED, VALUE_DIM, _block(VALUE_DIM))

        scores = tl.dot(queries, keys, input_precision="ieee")
        if remainders is not None:
            scores = tl.dot(remainders, keys, scores)
        if latent_queries is not None:
            values = values.to(latent_queries.dtype)
            scores = tl.dot(latent_queries, tl.trans(values), scores, input_precision="ieee")
        scores, factor = softmax.cap(scores, scale, SOFTCAP)
        if MASKED:
            visible = columns[None, :] <= tl.minimum(places, end - 1)[:, None]
            if skipped is not None:
                visible &= ~is_skipped(skipped[:, None], places[:, None] - columns[None, :])
            if WINDOW > 0:
                visible &= columns[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        weights, decay, peak, total = softmax.advance(scores, factor, peak, total)
        if PAIRED:
            even = values.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
            odd = (values >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
            weighted = (
                _weigh(weighted[0], decay, weights, even),
                _weigh(weighted[1], decay, weights, odd),
            )
        else:
            weighted = _weigh(weighted, decay, weights, values)
    return weighted, peak, total


@triton.jit(do_not_specialize=["table_stride", "first_column", "ring_mask", "num_prefill_tiles"])
def _attend(
    queries_ptr, latent_queries_ptr, keys_ptr, values_ptr, gates_ptr, sinks_ptr, attended_ptr, partials_ptr,
    log_sums_ptr, tiles_ptr, positions_ptr, skipped_ptr, table_ptr, table_stride, first_column, ring_mask, page_stride,
    scale, latent_factor, output_factor, num_prefill_tiles,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KIND: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    if num_prefill_tiles is not None:
        # This launch may start before the one ahead of it ends. If that is the prompts', nothing here depends on it,
        # and a spare program waits for it on behalf of the kernels that follow.
        is_spare = tl.program_id(0) == tl.num_programs(0) - 1
        if is_spare | (num_prefill_tiles == 0):
            gdc_wait()
        if is_spare:
            return
    tile_ptr = tiles_ptr + tl.program_id(0) // (KV_HEADS * PARTS) * 5
    kv_head, first_row = tl.program_id(0) // PARTS % KV_HEADS, tl.program_id(0) % PARTS * ROWS
    first_token, num_tokens, slot = tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    start, end = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
    if first_row >= num_tokens * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)
    is_real = rows // GROUP < num_tokens
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    inputs, outputs = tokens * TOKEN_STRIDE + heads * HEAD_STRIDE, tokens * (KV_HEADS * GROUP) + heads
    queries = _load_rows(queries_ptr, inputs, is_real, True, DIM, _block(DIM))
    first_position = end if KIND == "shared" else end - num_tokens  # a shared prefix lies before all its tokens
    places = first_position + rows // GROUP
    positions, skipped = places, None
    if skipped_ptr is not None:  # a draft in a tree may be cached further on than its position
        positions, skipped = tl.load(positions_ptr + tokens, is_real, 0), tl.load(skipped_ptr + tokens, is_real, 0)

    STORED: tl.constexpr = keys_ptr.dtype.element_ty
    # A warp cannot transpose single bytes as it loads them, so it reads FP8 values in pairs: even dims, then odd.
    PAIRED: tl.constexpr = STORED.is_fp8() and KIND == "decode" and latent_queries_ptr is None
    remainders, latent_queries = None, None
    if latent_queries_ptr is not None:
        latent_queries = _load_rows(
            latent_queries_ptr, outputs * VALUE_DIM, is_real, True, VALUE_DIM, _block(VALUE_DIM)
        )
        if STORED.is_fp8():
            queries, latent_queries = queries.to(tl.float16), (latent_queries * latent_factor).to(tl.float16)
    elif PAIRED:
        queries = queries.to(tl.float16)  # FP8 widens to float16 in one instruction, to bfloat16 in several
    elif STORED.is_fp8():
        # With many rows it is faster to leave the keys in FP8, and write the queries as the sum of two FP8 terms.
        query_scale = tl.maximum(tl.max(tl.abs(queries)).to(tl.float32), 1e-12) / 256
        scale *= query_scale
        exact = queries * (1 / query_scale)
        queries = exact.to(STORED)
        remainders = (exact - queries.to(tl.float32)).to(STORED)

    half = tl.zeros((ROWS, _block(VALUE_DIM) // 2), tl.float32)
    weighted = (half, half) if PAIRED else tl.zeros((ROWS, _block(VALUE_DIM)), tl.float32)
    peak = tl.full((ROWS,), softmax.NO_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    cells_ptr = table_ptr + slot.to(tl.int64) * table_stride + first_column
    pages = keys_ptr + kv_head * PAGE * DIM, values_ptr + kv_head * PAGE * VALUE_DIM, cells_ptr, ring_mask, page_stride
    has_prefix = start > 0
    if WINDOW > 0:
        start = tl.maximum(first_position - WINDOW + 1, 0) // PAGE * PAGE
    elif KIND != "decode":
        seen_by_all = tl.minimum(first_position + 1, end) // COLUMNS * COLUMNS
        weighted, peak, total = _accumulate(
            weighted, peak, total, queries, remainders, latent_queries, places, positions, skipped, pages,
            0, seen_by_all, scale, False, WINDOW, SOFTCAP, PAIRED, DIM, VALUE_DIM, PAGE, COLUMNS,
        )  # fmt: skip
        start = seen_by_all
    weighted, peak, total = _accumulate(
        weighted, peak, total, queries, remainders, latent_queries, places, positions, skipped, pages,
        tl.multiple_of(start, PAGE), end, scale, True, WINDOW, SOFTCAP, PAIRED, DIM, VALUE_DIM, PAGE, COLUMNS,
    )  # fmt: skip
    if PAIRED:
        weighted = tl.interleave(weighted[0], weighted[1])

    total = tl.maximum(total, 1e-30)
    attended, log_sum = weighted * (1 / total)[:, None], peak + tl.log2(total)
    if KIND == "decode" and WINDOW == 0:  # noqa: SIM102 (settled when compiling, unlike the next)
        if has_prefix:
            prefix = _load_rows(partials_ptr, outputs * VALUE_DIM, is_real, True, VALUE_DIM, _block(VALUE_DIM))
            lead = tl.load(log_sums_ptr + outputs, is_real, 0.0) - log_sum
            attended += tl.sigmoid(lead / LOG2_E)[:, None] * (prefix - attended)
            log_sum += tl.maximum(lead, 0) + tl.log2(1 + tl.exp2(-tl.abs(lead)))
    dims = tl.arange(0, _block(VALUE_DIM))[None, :]
    inside = is_real[:, None] & (dims < VALUE_DIM)
    if KIND == "shared":
        tl.store(partials_ptr + outputs[:, None] * VALUE_DIM + dims, attended, inside)
        tl.store(log_sums_ptr + outputs, log_sum, is_real)
    else:
        if sinks_ptr is not None:
            attended *= tl.sigmoid(log_sum / LOG2_E - tl.load(sinks_ptr + heads))[:, None]
        if gates_ptr is not None:  # they lie as the queries do
            attended *= tl.sigmoid(_load_rows(gates_ptr, inputs, is_real, True, DIM, _block(DIM)).to(tl.float32))
        tl.store(attended_ptr + outputs[:, None] * VALUE_DIM + dims, attended * output_factor, inside)
