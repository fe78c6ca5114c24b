"""Attention for sequences that decode from an FP8 cache on Hopper GPUs, in Gluon.

It reads at the memory's full speed from under half of the multiprocessors, and with less power than the general
kernel, which leaves both to other work. The copy engine fetches the pages, and the products are transposed, so that
the tensor cores' 64 rows are positions or dims and not mostly padding.

A task is one KV head of a sequence's token, or of a few of its drafts. A program has several pairs of a loader and a
scorer. All take their tasks from one counter, so the programs that start only when the prompts' attention has ended
help with what is left.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from tokenmill.executors.builtin.kernels.fused import softmax
from tokenmill.executors.builtin.kernels.fused.hopper import rings
from tokenmill.executors.builtin.kernels.fused.layer import ceil_power_of_2, count_multiprocessors
from tokenmill.executors.builtin.kernels.operands import Batch, KvCache
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS

DIM, PAGE = gl.constexpr(128), gl.constexpr(PAGE_TOKENS)
COLUMNS = gl.constexpr(128)  # the positions in a block
_copy = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # Triton renamed it
# From two positions' values of an even and an odd dim, in FP8, to each dim's two in float16.
_WIDEN_PAIRS = gl.constexpr("""{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


class Tasks(NamedTuple):
    tiles_ptr: Any
    num_tiles: Any
    kv_heads: Any
    group: Any
    parts: Any
    """The tasks that a tile's tokens make."""
    tokens: Any
    """The most in a task."""


class Task(NamedTuple):
    first_token: Any
    tokens_left: Any
    """In the tile, from the first on. A task with none is skipped."""
    slot: Any
    kv_head: Any
    start: Any
    end: Any
    """It is 0 once no task is left, as padding comes last."""


class Handover(NamedTuple):
    """From a loader to its scorer. The numbers go with the queries' turns, and the values with the keys'."""

    queries: Any
    numbers: Any
    keys: Any
    value_pairs: Any


def attend_decode(
    queries: Tensor,
    batch: Batch,
    cache: KvCache,
    prefixes: tuple[Tensor, Tensor],
    num_taken: Tensor,
    attended: Tensor,
    scale: float,
    output_factor: float,
) -> None:
    """`prefixes` are the shared tiles' partial results and log-sums. `num_taken` must be 0 before the launch ahead."""
    num_kv_heads, tile_tokens = cache.keys.shape[1], batch.tile_sizes.decode
    group = queries.shape[1] // num_kv_heads
    rows, heads = (8, 8) if tile_tokens == 1 else (16, ceil_power_of_2(group))
    tokens = rows // heads
    by_tasks = TensorDescriptor.from_tensor(queries, [tokens, heads, DIM.value], gl.NVMMASharedLayout(128, 16, 3))
    # A warp cannot transpose single bytes as it loads them, so it reads values in pairs.
    pages = _by_pages(cache.keys), _by_pages(cache.values.view(torch.int16))
    _attend_decode[(count_multiprocessors(queries.device),)](
        by_tasks, *pages, *prefixes, attended, num_taken, batch.decode_tiles, len(batch.decode_tiles),
        len(batch.prefill_tiles), batch.page_table, batch.page_table.stride(0), cache.keys.stride(0) // DIM.value,
        scale, output_factor, num_kv_heads, group, -(-tile_tokens // tokens), launch_pdl=True,
    )  # fmt: skip


def _by_pages(tensor: Tensor) -> TensorDescriptor:
    """All the memory that it spans, as rows of its last dimension, to be copied a page's head at a time."""
    width = tensor.shape[-1]
    height = ((len(tensor) - 1) * tensor.stride(0) + tensor.shape[1] * tensor.stride(1)) // width
    layout = gl.NVMMASharedLayout(128, 8 * tensor.itemsize)
    return TensorDescriptor(tensor, [height, width], [width, 1], [PAGE_TOKENS, width], layout)


@gluon.jit(do_not_specialize=["num_tiles", "num_prefill_tiles", "table_stride"])
def _attend_decode(
    queries, keys, values, partials_ptr, log_sums_ptr, attended_ptr, num_taken_ptr, tiles_ptr,
    num_tiles, num_prefill_tiles, table_ptr, table_stride, page_rows, scale, output_factor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    # This launch may start before the one ahead of it ends. If that is the prompts', nothing here depends on it.
    if num_prefill_tiles == 0:
        gdc_wait()
    TOKENS: gl.constexpr = queries.block_shape[0]
    tasks = Tasks(tiles_ptr, num_tiles, KV_HEADS, GROUP, PARTS, TOKENS)
    sources = (queries, keys, values, num_taken_ptr, table_ptr, table_stride, page_rows)
    outputs = (partials_ptr, log_sums_ptr, attended_ptr, scale, output_factor)
    first, second = _make_handover(queries), _make_handover(queries)
    if TOKENS == 1:
        third = _make_handover(queries)
        hopper.fence_async_shared()
        gl.warp_specialize(
            [
                (_score, (tasks, first, outputs)),
                (_score, (tasks, second, outputs)),
                (_score, (tasks, third, outputs)),
                (_load, (tasks, first, sources)),
                (_load, (tasks, second, sources)),
                (_load, (tasks, third, sources)),
            ],
            [4, 4, 1, 1, 1],
            [152, 152, 56, 56, 56],
        )
    else:  # twice the rows leave no memory for a third pair
        hopper.fence_async_shared()
        gl.warp_specialize(
            [
                (_score, (tasks, first, outputs)),
                (_score, (tasks, second, outputs)),
                (_load, (tasks, first, sources)),
                (_load, (tasks, second, sources)),
            ],
            [4, 1, 1],
            [224, 56, 56],
        )
    gdc_wait()  # on behalf of the kernels that follow


@gluon.jit
def _make_handover(queries):
    SHAPE: gl.constexpr = [2] + queries.block_shape  # noqa: RUF005 (Triton cannot unpack)
    return Handover(
        rings.around(gl.allocate_shared_memory(queries.dtype, SHAPE, queries.layout), 1, 1),
        gl.allocate_shared_memory(gl.int32, [2, 1], mbarrier.MBarrierLayout()),
        rings.make(gl.float8e4nv, 2, COLUMNS, DIM, 1, 1),
        gl.allocate_shared_memory(gl.int16, [2, COLUMNS, DIM // 2], gl.NVMMASharedLayout(128, 16)),
    )


@gluon.jit
def _task(tasks, number):
    """A head's parts are neighbours, so that they read its pages at the same time."""
    nth, offset = number // (tasks.kv_heads * tasks.parts), number % tasks.parts * tasks.tokens
    tile_ptr = tasks.tiles_ptr + gl.minimum(nth, tasks.num_tiles - 1) * 5
    first_token, tokens_left = gl.load(tile_ptr) + offset, gl.load(tile_ptr + 1) - offset
    kv_head, end = number // tasks.parts % tasks.kv_heads, gl.load(tile_ptr + 4, nth < tasks.num_tiles, 0)
    return Task(first_token, tokens_left, gl.load(tile_ptr + 2), kv_head, gl.load(tile_ptr + 3), end)


@gluon.jit
def _load(tasks, handover, sources):
    queries, keys, values, num_taken_ptr, table_ptr, table_stride, page_rows = sources
    turn, query_turn, end = 0, 0, 1
    while end > 0:
        number = gl.atomic_add(num_taken_ptr, 1, sem="relaxed")
        first_token, tokens_left, slot, kv_head, start, end = _task(tasks, number)
        if (tokens_left > 0) | (end == 0):
            own_queries = rings.claim(handover.queries, query_turn)
            rings.of_turn(handover.numbers, query_turn).store(gl.full([1], number, gl.int32, _same_for_all(1)))
            filled = rings.expect(handover.queries, query_turn, queries.block_type.nbytes)
            _copy(queries, [first_token, kv_head * tasks.group, 0], filled, own_queries)
            query_turn += 1

            cells_ptr, num_cells = table_ptr + slot.to(gl.int64) * table_stride, gl.cdiv(end, PAGE)
            for first in range(start // PAGE, num_cells, COLUMNS // PAGE):
                _load_block(handover, turn, keys, values, cells_ptr + first, num_cells - first, page_rows, kv_head)
                turn += 1


@gluon.jit
def _load_block(handover, turn, keys, values, cells_ptr, num_cells, page_rows, kv_head):
    pages = ()
    for nth in gl.static_range(COLUMNS // PAGE):  # page -1 arrives as zeros, and is not read
        pages += (gl.load(cells_ptr + nth, nth < num_cells, -1),)  # type: ignore[assignment]
    own_keys, own_values = rings.claim(handover.keys, turn), rings.of_turn(handover.value_pairs, turn)
    arrived = rings.expect(handover.keys, turn, 2 * COLUMNS * DIM)
    for nth in gl.static_range(COLUMNS // PAGE):
        place = [pages[nth] * page_rows + kv_head * PAGE, 0]
        _copy(keys, place, arrived, own_keys.slice(nth * PAGE, PAGE))
        _copy(values, place, arrived, own_values.slice(nth * PAGE, PAGE))


@gluon.jit
def _receive(tasks, handover, query_turn):
    rings.take(handover.queries, query_turn)
    return _task(tasks, gl.sum(rings.of_turn(handover.numbers, query_turn).load(_same_for_all(4))))


@gluon.jit
def _score(tasks, handover, outputs):
    """All is transposed: scores are [position, row], and results [pair of dims, row] for the even and odd dims."""
    partials_ptr, log_sums_ptr, attended_ptr, scale, output_factor = outputs
    TOKENS: gl.constexpr = handover.queries.buffers.shape[1]
    HEADS: gl.constexpr = handover.queries.buffers.shape[2]  # the group, with padding
    ROWS: gl.constexpr = TOKENS * HEADS
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    terms = gl.allocate_shared_memory(gl.float8e4nv, [2 * ROWS, DIM], gl.NVMMASharedLayout(128, 8))
    all_weights = gl.allocate_shared_memory(gl.float16, [ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16)).permute((1, 0))
    rows, turn, query_turn = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT)), 0, 0
    task = _receive(tasks, handover, query_turn)
    while task.end > 0:
        factors = scale * _split_queries(rings.of_turn(handover.queries.buffers, query_turn), terms)
        factors = gl.convert_layout(factors, rows.type.layout)[None, :]
        rings.release(handover.queries, query_turn)

        tokens, heads = rows // HEADS, rows % HEADS
        first_output = (task.first_token.to(gl.int64) * tasks.kv_heads + task.kv_head) * tasks.group
        offsets = tokens * (tasks.kv_heads * tasks.group) + heads
        places = offsets[None, :] * DIM + 2 * gl.arange(0, DIM // 2, gl.SliceLayout(1, LAYOUT))[:, None]
        is_real = (tokens < task.tokens_left) & (heads < tasks.group)
        unseen = (task.tokens_left - 1 - tokens)[None, :] if TOKENS > 1 else 0  # the drafts after a row's token
        has_prefix = is_real & (task.start > 0)
        peak = gl.load(log_sums_ptr + first_output + offsets, has_prefix, softmax.NO_PEAK)
        even = gl.load(partials_ptr + first_output * DIM + places, has_prefix[None, :], 0.0).to(gl.float32)
        odd = gl.load(partials_ptr + first_output * DIM + places + 1, has_prefix[None, :], 0.0).to(gl.float32)
        totals = gl.full([COLUMNS, ROWS], 1 / COLUMNS, gl.float32, LAYOUT)  # summed at the end, which takes all warps
        for count in range(task.end - task.start, 0, -COLUMNS):
            scores, even_values, odd_values = _read_block(handover, turn, terms, count, LAYOUT)
            is_seen = gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None] < count - unseen
            scores = gl.where(is_seen, scores * factors, -float("inf"))
            new_peak = gl.maximum(peak, gl.max(scores, 0))
            rings.release(handover.keys, turn)
            weights, decay = gl.exp2(scores - new_peak[None, :]), gl.exp2(peak - new_peak)[None, :]
            all_weights.store(weights.to(gl.float16))
            peak, totals, even, odd = new_peak, totals * decay + weights, even * decay, odd * decay
            rings.show_to_products()
            weighing_even = hopper.warpgroup_mma(even_values, all_weights, even, is_async=True)
            weighing_odd = hopper.warpgroup_mma(odd_values, all_weights, odd, is_async=True)
            even, odd, even_values, odd_values = hopper.warpgroup_mma_wait(
                0, [weighing_even, weighing_odd, even_values, odd_values]
            )
            turn += 1

        normalizers = (output_factor / gl.sum(totals, 0))[None, :]
        gl.store(attended_ptr + first_output * DIM + places, even * normalizers, is_real[None, :])
        gl.store(attended_ptr + first_output * DIM + places + 1, odd * normalizers, is_real[None, :])
        query_turn += 1
        task = _receive(tasks, handover, query_turn)


@gluon.jit
def _split_queries(queries, terms):
    """Write each as the sum of two FP8 terms, so that the keys need no widening, and return their scales."""
    ROWS: gl.constexpr = terms.shape[0] // 2
    exact = queries.reshape([ROWS, DIM]).load(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])).to(gl.float32)
    scales = gl.maximum(gl.max(gl.abs(exact), 1), 1e-12) / 256
    exact *= (1 / scales)[:, None]
    rounded = exact.to(terms.dtype)
    terms.slice(0, ROWS).store(rounded)
    terms.slice(ROWS, ROWS).store((exact - rounded.to(gl.float32)).to(terms.dtype))
    rings.show_to_products()
    return scales


@gluon.jit
def _read_block(handover, turn, terms, count, LAYOUT: gl.constexpr):
    """Its scores, and its even and odd dims' values. Those after the first `count` may not be finite, and become 0."""
    ROWS: gl.constexpr = terms.shape[0] // 2
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    blank = gl.full([COLUMNS, 2 * ROWS], 0.0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * ROWS, 32]))
    keys = rings.take(handover.keys, turn)
    scoring = hopper.warpgroup_mma(keys, terms.permute((1, 0)), blank, use_acc=False, is_async=True)
    pairs = rings.of_turn(handover.value_pairs, turn).permute((1, 0)).load(OPERAND)
    if count < COLUMNS:
        columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, OPERAND))[None, :]
        # Bits 1 and 2 go by the thread. Without them a column is a constant, and takes no register.
        pairs = gl.where(columns & -7 < count - (columns & 6), pairs, 0)
    even, odd = gl.inline_asm_elementwise(_WIDEN_PAIRS, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2)
    scores = gl.sum(hopper.warpgroup_mma_wait(0, [scoring]).reshape(COLUMNS, 2, ROWS), 1)
    return gl.convert_layout(scores, LAYOUT, assert_trivial=True), even, odd


@gluon.constexpr_function
def _same_for_all(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])
