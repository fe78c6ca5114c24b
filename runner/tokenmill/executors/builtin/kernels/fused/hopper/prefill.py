"""Attention over prompts on Hopper GPUs, in Gluon, the dialect of Triton that leaves the schedule to its author.

A program stays on its multiprocessor and works through tasks, each a tile's rows for one KV head. Two loaders copy
keys and values from their pages to shared memory, and widen FP8 once for all rows. Two scorers take half of the rows
each, and work out one block's softmax while the tensor cores weigh the block before. FlashAttention 3 introduced this
schedule (Shah et al., 2024).

It takes only its share of the multiprocessors, and lets the next kernel start at once on the others.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from tokenmill.executors.builtin.kernels.fused import softmax
from tokenmill.executors.builtin.kernels.fused.hopper import rings
from tokenmill.executors.builtin.kernels.fused.hopper.share import Decoding, prefill_share
from tokenmill.executors.builtin.kernels.fused.layer import count_multiprocessors
from tokenmill.executors.builtin.kernels.operands import Batch, KvCache, Scoring
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS

ROWS = gl.constexpr(64)  # of a scorer: pairs of token and query head
PAGE = gl.constexpr(PAGE_TOKENS)
LOADER_WARPS = gl.constexpr(2)
_copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # Triton renamed it


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    token_stride: Any
    head_stride: Any
    page_stride: Any
    kv_heads: Any
    group: Any
    dim: Any
    parts: Any
    """The tasks that a tile's rows make."""
    window: Any
    softcap: Any
    columns: Any
    """The positions in a block."""


class Tasks(NamedTuple):
    tiles_ptr: Any
    num_tasks: Any
    num_programs: Any
    """That take any."""
    num_rounds: Any
    """Of this program."""


class Task(NamedTuple):
    num_blocks: Any
    """They are walked from the last one back."""
    last_block: Any
    slot: Any
    kv_head: Any
    first_token: Any
    first_row: Any
    first_position: Any
    end: Any


def attend_prefill(
    queries: Tensor,
    batch: Batch,
    cache: KvCache,
    scoring: Scoring,
    gates: Tensor | None,
    attended: Tensor,
    scale: float,
    output_factor: float,
    beside: Decoding,
) -> None:
    """For heads of 128 or 256 dims."""
    if not len(batch.prefill_tiles):
        return
    (_, num_heads, dim), num_kv_heads = queries.shape, cache.keys.shape[1]
    group = num_heads // num_kv_heads
    parts = -(-batch.tile_sizes.prefill * group // (2 * ROWS.value))
    multiprocessors = count_multiprocessors(queries.device)
    share = prefill_share(batch, scoring.window, beside, parts, multiprocessors)
    sizes = (*queries.stride()[:2], cache.keys.stride(0), num_kv_heads, group, dim, parts)
    _attend_prefill[(min(len(batch.prefill_tiles) * num_kv_heads * parts, multiprocessors),)](
        queries, cache.keys, cache.values, gates, scoring.sinks, attended, batch.prefill_tiles, share,
        batch.page_table, batch.page_table.stride(0), *cache.table, scale, output_factor,
        _shape(*sizes, scoring.window, scoring.softcap, 2**14 // dim),
    )  # fmt: skip


@functools.cache
def _shape(*fields: float) -> Shape:
    return Shape(*map(gl.constexpr, fields))


@gluon.jit(do_not_specialize=["table_stride", "first_column", "ring_mask"])
def _attend_prefill(
    queries_ptr, keys_ptr, values_ptr, gates_ptr, sinks_ptr, attended_ptr, tiles_ptr, share_ptr,
    table_ptr, table_stride, first_column, ring_mask, scale, output_factor, shape,
):  # fmt: skip
    gdc_launch_dependents()
    WIDENS: gl.constexpr = keys_ptr.dtype.element_ty.is_fp8()
    DTYPE: gl.constexpr = gl.float16 if WIDENS else keys_ptr.dtype.element_ty
    WRITERS: gl.constexpr = 1 if WIDENS else 32 * LOADER_WARPS  # each thread reports its own asynchronous copies
    queries = rings.make(DTYPE, 512 // shape.dim, ROWS, shape.dim, 1, 1)  # the scorers take every other turn
    keys = rings.make(DTYPE, 2, shape.columns, shape.dim, WRITERS, 2)
    values = rings.make(DTYPE, 2, shape.columns, shape.dim, WRITERS, 2)
    num_tasks = gl.load(share_ptr) * (shape.kv_heads * shape.parts)
    num_programs = gl.minimum(gl.load(share_ptr + 1), gl.num_programs(0))
    num_rounds = gl.where(gl.program_id(0) < num_programs, gl.cdiv(num_tasks, num_programs), 0)
    tasks = Tasks(tiles_ptr, num_tasks, num_programs, num_rounds)
    table = (table_ptr + first_column, table_stride, ring_mask)
    outputs = (attended_ptr, gates_ptr, sinks_ptr, output_factor)
    # Three groups of four warps have 504 registers for a thread of each. A loader that widens needs room for a block.
    SCORER_REGISTERS: gl.constexpr = 200 if WIDENS and shape.dim == 128 else 216
    LOADER_REGISTERS: gl.constexpr = 504 - 2 * SCORER_REGISTERS
    HELD_BITS: gl.constexpr = (64 if LOADER_REGISTERS > 96 else 32) * 32 * 32 * LOADER_WARPS
    gl.warp_specialize(
        [
            (_score, (0, tasks, queries, keys, values, scale, outputs, shape)),
            (_score, (1, tasks, queries, keys, values, scale, outputs, shape)),
            (_load, (0, tasks, queries, queries_ptr, keys, keys_ptr, table, HELD_BITS, shape)),
            (_load, (1, tasks, queries, queries_ptr, values, values_ptr, table, HELD_BITS, shape)),
        ],
        [4, LOADER_WARPS, LOADER_WARPS],
        [SCORER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _task(tasks, nth, shape):
    """This program's nth. Tiles come longest first, so programs take them in a zigzag to end together."""
    tiles_ptr, num_tasks, num_programs, _ = tasks
    program = gl.program_id(0)
    number = nth * num_programs + gl.where(nth % 2 == 0, program, num_programs - 1 - program)
    tile_head = gl.minimum(number, num_tasks - 1) // shape.parts
    num_tiles = num_tasks // (shape.kv_heads * shape.parts)
    tile, kv_head = tile_head // shape.kv_heads, tile_head % shape.kv_heads
    first_row = number % shape.parts * (2 * ROWS)
    if num_tiles > num_programs:  # head by head, so that programs find each other's keys in the L2 cache
        tile, kv_head = tile_head % num_tiles, tile_head // num_tiles
        # Every other head goes backwards, so that neighbours are alike in length and the shortest come last.
        tile = gl.where((shape.kv_heads - kv_head) % 2 == 1, tile, num_tiles - 1 - tile)
    tile_ptr = tiles_ptr + tile * 5
    first_token, num_tokens = gl.load(tile_ptr).to(gl.int64), gl.load(tile_ptr + 1)
    slot, end = gl.load(tile_ptr + 2).to(gl.int64), gl.load(tile_ptr + 4)
    first_block, last_block = _first_seen(end - num_tokens, shape) // shape.columns, (end - 1) // shape.columns
    is_real = (number < num_tasks) & (first_row < num_tokens * shape.group)
    num_blocks = gl.where(is_real, last_block - first_block + 1, 0)
    return Task(num_blocks, last_block, slot, kv_head, first_token, first_row, end - num_tokens, end)


@gluon.jit
def _first_seen(position, shape):
    return gl.maximum(position - shape.window + 1, 0) if shape.window > 0 else 0


@gluon.jit
def _load(
    HALF: gl.constexpr, tasks, queries, queries_ptr, ring, pages_ptr, table, HELD_BITS: gl.constexpr, shape
):  # fmt: skip
    """One scorer's queries, and the keys or the values for both."""
    table_ptr, table_stride, ring_mask = table
    WIDENS: gl.constexpr = pages_ptr.dtype.element_ty.is_fp8()
    QUERY_PIECE: gl.constexpr = HELD_BITS // (16 * shape.dim)
    PIECE: gl.constexpr = 2 * QUERY_PIECE if WIDENS else shape.columns
    QUERY_LAYOUT: gl.constexpr = _copy_layout(16, LOADER_WARPS)
    LAYOUT: gl.constexpr = _copy_layout(8 if WIDENS else 16, LOADER_WARPS)
    turn, query_turn = 0, HALF
    for nth in range(tasks.num_rounds):
        task = _task(tasks, nth, shape)
        if task.num_blocks > 0:
            for first in gl.static_range(0, ROWS, QUERY_PIECE):
                rows = task.first_row + HALF * ROWS + first
                piece = gl.load(_query_pointers(queries_ptr, task, rows, QUERY_PIECE, QUERY_LAYOUT, shape))
                rings.claim(queries, query_turn).slice(first, QUERY_PIECE).store(piece.to(queries.buffers.dtype))
            rings.publish(queries, query_turn)
            query_turn += 2

        cells_ptr, head_ptr = table_ptr + task.slot * table_stride, pages_ptr + task.kv_head * (PAGE * shape.dim)
        dims = gl.arange(0, shape.dim, gl.SliceLayout(0, LAYOUT))[None, :]
        for done in range(task.num_blocks):
            for first in gl.static_range(0, shape.columns, PIECE):
                columns = (task.last_block - done) * shape.columns + first
                columns += gl.arange(0, PIECE, gl.SliceLayout(1, LAYOUT))
                # A position that no row sees stands for one that is cached, as what lies there may not be finite.
                columns = gl.minimum(gl.maximum(columns, _first_seen(task.first_position, shape)), task.end - 1)
                columns = columns.to(gl.uint32)
                numbers = gl.load(cells_ptr + (columns // PAGE & ring_mask if shape.window > 0 else columns // PAGE))
                starts = numbers.to(gl.uint32).to(gl.int64) * shape.page_stride + columns % PAGE * shape.dim
                if WIDENS:
                    block = gl.load(head_ptr + starts[:, None] + dims)
                    rings.claim(ring, turn).slice(first, PIECE).store(block.to(gl.float16))
                else:
                    _copy_async(rings.claim(ring, turn), head_ptr + starts[:, None] + dims)
            if WIDENS:
                rings.publish(ring, turn)
            else:
                async_copy.mbarrier_arrive(rings.of_turn(ring.filled, turn), increment_count=False)
            turn += 1


@gluon.jit
def _score(HALF: gl.constexpr, tasks, queries, keys, values, scale, outputs, shape):
    LAYOUT: gl.constexpr = _product_layout(shape.columns)
    OUTPUT_LAYOUT: gl.constexpr = _product_layout(shape.dim)
    turn, query_turn = 0, HALF
    for nth in range(tasks.num_rounds):
        task = _task(tasks, nth, shape)
        if task.num_blocks > 0:
            first_row = task.first_row + HALF * ROWS
            rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
            positions = task.first_position + rows // shape.group
            peak = gl.full([ROWS], softmax.NO_PEAK, gl.float32, gl.SliceLayout(1, LAYOUT))
            total, weighted = gl.zeros_like(peak), gl.zeros([ROWS, shape.dim], gl.float32, OUTPUT_LAYOUT)

            own_queries = rings.take(queries, query_turn)
            scores = hopper.warpgroup_mma_wait(0, [_start_scores(own_queries, rings.take(keys, turn), LAYOUT)])
            rings.release(keys, turn)
            weights, decay, peak, total = _softmax(scores, peak, total, scale, task, 0, positions, shape)
            operand = _as_operand(weights, own_queries.dtype, OUTPUT_LAYOUT)
            rings.take(values, turn)
            for done in range(1, task.num_blocks):
                scoring = _start_scores(own_queries, rings.take(keys, turn + 1), LAYOUT)
                weighing = _start_weighing(weighted, decay, operand, rings.of_turn(values.buffers, turn))
                scores = hopper.warpgroup_mma_wait(1, [scoring])
                rings.release(keys, turn + 1)
                weights, decay, peak, total = _softmax(scores, peak, total, scale, task, done, positions, shape)
                # Both compilers would wait for the product before the softmax. These two lines each stop one of them.
                weights = gl.inline_asm_elementwise("", "=r,0", [weights], gl.float32, is_pure=False, pack=1)
                rings.take(values, turn + 1)
                weighted, operand = hopper.warpgroup_mma_wait(0, [weighing, operand])
                rings.release(values, turn)
                operand = _as_operand(weights, own_queries.dtype, OUTPUT_LAYOUT)
                turn += 1
            rings.release(queries, query_turn)
            weighing = _start_weighing(weighted, decay, operand, rings.of_turn(values.buffers, turn))
            weighted, operand = hopper.warpgroup_mma_wait(0, [weighing, operand])
            rings.release(values, turn)
            turn, query_turn = turn + 1, query_turn + 2
            _store(weighted, peak, total, task, first_row, outputs, shape)


@gluon.jit
def _start_scores(queries, keys, LAYOUT: gl.constexpr):
    blank = gl.full([ROWS, keys.shape[0]], 0.0, gl.float32, LAYOUT)
    return hopper.warpgroup_mma(queries, keys.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _softmax(scores, peak, total, scale, task, done, positions, shape):
    scores, factor = softmax.cap(scores, scale, shape.softcap)
    first = (task.last_block - done) * shape.columns
    if (first + shape.columns - 1 > task.first_position) | (first < _first_seen(task.end - 1, shape)):
        columns = gl.arange(0, shape.columns, gl.SliceLayout(0, scores.type.layout))[None, :]
        # Bits 1 and 2 go by the thread. Without them a column is a constant, and takes no register.
        own, columns = (positions - first)[:, None] - (columns & 6), columns & -7
        visible = columns <= own
        if shape.window > 0:
            visible &= columns > own - shape.window
        scores = gl.where(visible, scores, -float("inf"))
    return softmax.advance(scores, factor, peak, total)


@gluon.jit
def _as_operand(weights, DTYPE: gl.constexpr, OUTPUT_LAYOUT: gl.constexpr):
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, OUTPUT_LAYOUT, 2))


@gluon.jit
def _start_weighing(weighted, decay, weights, values):
    return hopper.warpgroup_mma(weights, values, _scale_rows(weighted, decay), is_async=True)


@gluon.jit
def _scale_rows(matrix, factors):
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def _store(weighted, peak, total, task, first_row, outputs, shape):
    attended_ptr, gates_ptr, sinks_ptr, output_factor = outputs
    if sinks_ptr is not None:
        heads = task.kv_head * shape.group + (first_row + gl.arange(0, ROWS, total.type.layout)) % shape.group
        total += gl.exp2(gl.load(sinks_ptr + heads) * softmax.LOG2_E - peak)
    weighted = _scale_rows(weighted, output_factor / total)
    if gates_ptr is not None:  # they lie as the queries do
        gates = gl.load(_query_pointers(gates_ptr, task, first_row, ROWS, _product_layout(shape.dim), shape))
        weighted *= tl.sigmoid(gates.to(gl.float32))

    DTYPE: gl.constexpr = attended_ptr.dtype.element_ty
    LAYOUT: gl.constexpr = _copy_layout(DTYPE.primitive_bitwidth, 4)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    tokens, dims = rows // shape.group, gl.arange(0, shape.dim, gl.SliceLayout(0, LAYOUT))
    tile_ptr = attended_ptr + (task.first_token * shape.kv_heads + task.kv_head) * (shape.group * shape.dim)
    starts = (tokens * (shape.kv_heads * shape.group) + rows % shape.group) * shape.dim
    is_real = tokens < task.end - task.first_position
    gl.store(
        tile_ptr + starts[:, None] + dims[None, :], gl.convert_layout(weighted.to(DTYPE), LAYOUT), is_real[:, None]
    )


@gluon.jit
def _query_pointers(queries_ptr, task, first_row, COUNT: gl.constexpr, LAYOUT: gl.constexpr, shape):
    """Rows past the tile's end repeat its last token."""
    rows = first_row + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    tokens = gl.minimum(rows // shape.group, task.end - task.first_position - 1)
    starts = tokens * shape.token_stride + rows % shape.group * shape.head_stride
    tile_ptr = queries_ptr + task.first_token * shape.token_stride + task.kv_head * shape.group * shape.head_stride
    return tile_ptr + starts[:, None] + gl.arange(0, shape.dim, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.constexpr_function
def _copy_layout(bits, warps):
    """16 bytes for each thread, and 64 dims for a warp's row, which spreads its stores over all banks."""
    width = 128 // bits
    return gl.BlockedLayout([1, width], [width // 2, 64 // width], [warps, 1], [1, 0])


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
