"""Gated DeltaNet: token by token for sequences that decode, and a chunk at a time for prompts."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.kernels.fused.layer import (
    allocate,
    ceil_power_of_2,
    has_large_shared_memory,
    store_token,
    warps_for,
)
from tokenmill.executors.builtin.kernels.operands import PLAIN, Batch, DeltaCache, Form, Scaled
from tokenmill.executors.builtin.scheduling import layout

CHUNK, RING = tl.constexpr(layout.CHUNK_TOKENS), tl.constexpr(layout.CONV_RING)
ENTRIES, FLUSH = tl.constexpr(layout.LOG_ENTRIES), tl.constexpr(layout.LOG_FLUSH)
_CONV_HEADS = 8
_DECODE_COLUMNS, _DECODE_WARPS = 64, 2
_RUN_COLUMNS, _RUN_WARPS, _RUN_STAGES = 32, 4, 2


def convolve(inputs: Tensor, weights: Tensor, batch: Batch, cache: DeltaCache, num_key_heads: int) -> Tensor:
    count, num_heads, dim = inputs.shape
    mixed = inputs.new_empty(inputs.shape)
    for remembers in (False, True):  # apart, as a prompt's last tokens overwrite what its first ones read
        _convolve[(count, -(-num_heads // _CONV_HEADS))](
            inputs, weights, mixed, batch.slots, batch.positions, cache.inputs.pages, cache.inputs.places,
            batch.page_table, batch.page_table.stride(0), cache.inputs.pages.stride(0),
            inputs.stride(0), remembers, len(weights), num_key_heads, num_heads, dim, _CONV_HEADS,
        )  # fmt: skip
    return mixed


def delta_rule(mixed: Tensor, gates: Tensor, rates: Tensor, biases: Tensor, batch: Batch, cache: DeltaCache) -> Tensor:
    (count, num_heads, dim), num_value_heads = mixed.shape, len(rates)
    outputs = mixed.new_empty((count, num_value_heads, dim))
    heads = ((num_heads - num_value_heads) // 2, num_value_heads, dim)
    pages, table = cache.matrices.pages, batch.page_table
    states = (pages, cache.matrices.places, cache.logs.places, table, table.stride(0), pages.stride(0))
    if len(batch.decode_tiles):
        _decode[(len(batch.decode_tiles) * num_value_heads,)](
            mixed, gates, rates, biases, outputs, batch.decode_tiles, *states, gates.stride(0), *heads,
            min(dim, _DECODE_COLUMNS), num_warps=_DECODE_WARPS,
        )  # fmt: skip
    if len(batch.runs):
        solvers = mixed.new_empty((count, num_value_heads, 2, CHUNK.value))
        elapsed = mixed.new_empty((count, num_value_heads), dtype=torch.float32)
        _solve_chunks[(len(batch.chunks) * num_value_heads,)](
            mixed, gates, rates, biases, solvers, elapsed, batch.chunks, gates.stride(0), *heads
        )
        columns = min(dim, _RUN_COLUMNS)
        can_prefetch = mixed.dtype != torch.float32 and has_large_shared_memory(mixed.device)
        _run[(len(batch.runs) * num_value_heads * (dim // columns),)](
            mixed, solvers, elapsed, outputs, batch.runs, *states, *heads, columns,
            num_warps=_RUN_WARPS, num_stages=_RUN_STAGES if can_prefetch else 1,
        )  # fmt: skip
    return outputs


def gated_norm(values: Tensor, gates: Tensor, weight: Tensor, eps: float, form: Form = PLAIN) -> Scaled:
    count, num_heads, dim = values.shape
    normed = allocate(values, num_heads * dim, form)
    _gated_norm[(count,)](
        values, gates, weight, *normed, eps, 1 / (form.scale or 1.0), gates.stride(0), num_heads, dim,
        num_warps=warps_for(ceil_power_of_2(num_heads * dim), 16),
    )  # fmt: skip
    return normed


@triton.jit
def _find(places_ptr, heads, cells_ptr, page_stride):
    """Where the heads' items start among all the pages' elements, given their slot's line of the page table."""
    pages = tl.load(cells_ptr + tl.load(places_ptr + 2 * heads)).to(tl.int64)
    return (
        pages * page_stride + tl.load(places_ptr + 2 * heads + 1) // 16 * 16
    )  # which tells the compiler its alignment


@triton.jit
def _load_gates(gates_ptr, rates_ptr, biases_ptr, head, exists, HEADS: tl.constexpr):
    """Beta and the decay's logarithm, both 0 where there is no token."""
    beta = tl.sigmoid(tl.load(gates_ptr + head, exists, 0.0).to(tl.float32))
    a = tl.load(gates_ptr + HEADS + head, exists, 0.0).to(tl.float32) + tl.load(biases_ptr + head)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
    return tl.where(exists, beta, 0.0), tl.where(exists, tl.load(rates_ptr + head) * softplus, 0.0)


@triton.jit(do_not_specialize=["table_stride"])
def _convolve(
    inputs_ptr, weights_ptr, mixed_ptr, slots_ptr, positions_ptr, rings_ptr, places_ptr,
    table_ptr, table_stride, page_stride, STRIDE: tl.constexpr, REMEMBERS: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    exists, channels = heads < HEADS, heads * DIM + dims
    slot, position = tl.load(slots_ptr + token), tl.load(positions_ptr + token)
    cells_ptr = table_ptr + slot.to(tl.int64) * table_stride
    rings_ptr += _find(places_ptr, tl.minimum(heads, HEADS - 1), cells_ptr, page_stride) + dims
    inputs_ptr += token * STRIDE + channels
    if REMEMBERS:
        if tl.load(slots_ptr + token + RING, token + RING < tl.num_programs(0), -1) != slot:
            tl.store(rings_ptr + position % RING * DIM, tl.load(inputs_ptr, exists), exists)
    else:
        total = tl.zeros((BLOCK, DIM), tl.float32)
        for back in tl.static_range(TAPS):
            is_here = tl.load(slots_ptr + token - back, token >= back, -1) == slot
            earlier = tl.load(inputs_ptr - back * STRIDE, heads < tl.where(is_here, HEADS, 0), 0.0)
            if back > 0:
                is_remembered = heads < tl.where(is_here | (position < back), 0, HEADS)
                earlier += tl.load(rings_ptr + (position + RING - back) % RING * DIM, is_remembered, 0.0)
            total += earlier.to(tl.float32) * tl.load(
                weights_ptr + (TAPS - 1 - back) * HEADS * DIM + channels, exists, 0.0
            )
        total *= tl.sigmoid(total)
        total *= tl.where(heads < 2 * KEY_HEADS, tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6), 1.0)
        tl.store(mixed_ptr + token * HEADS * DIM + channels, total, exists)


@triton.jit(do_not_specialize=["table_stride"])
def _decode(
    mixed_ptr, gates_ptr, rates_ptr, biases_ptr, outputs_ptr, tiles_ptr,
    pages_ptr, matrix_places_ptr, log_places_ptr, table_ptr, table_stride, page_stride,
    GATES_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    tile_ptr, head = tiles_ptr + tl.program_id(0) // HEADS * 5, tl.program_id(0) % HEADS
    first_token, count, slot, end = (
        tl.load(tile_ptr),
        tl.load(tile_ptr + 1),
        tl.load(tile_ptr + 2),
        tl.load(tile_ptr + 4),
    )
    if count == 0:
        return
    cells_ptr, dims = table_ptr + slot.to(tl.int64) * table_stride, tl.arange(0, DIM)
    matrix_ptr = pages_ptr + _find(matrix_places_ptr, head, cells_ptr, page_stride)
    log_ptr = pages_ptr + _find(log_places_ptr, head, cells_ptr, page_stride)
    decays_ptr, key_head = log_ptr + 2 * ENTRIES * DIM, head // (HEADS // KEY_HEADS)
    mixed_ptr += first_token.to(tl.int64) * (2 * KEY_HEADS + HEADS) * DIM
    gates_ptr += first_token.to(tl.int64) * GATES_STRIDE
    pending = tl.minimum(tl.maximum(end - count - tl.load(decays_ptr + ENTRIES).to(tl.int32), 0), ENTRIES)
    first_entry = tl.where(pending >= FLUSH, 0, pending)

    # A few columns at a time take few registers, so that many programs can wait for memory at once.
    for first_column in range(0, DIM, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        state_ptr, updates_ptr = matrix_ptr + dims[:, None] * DIM + columns[None, :], log_ptr + ENTRIES * DIM + columns
        state = tl.load(state_ptr)
        for entry in range(pending):
            key, update = tl.load(log_ptr + entry * DIM + dims), tl.load(updates_ptr + entry * DIM)
            state = state * tl.load(decays_ptr + entry) + key[:, None] * update[None, :]
        if pending >= FLUSH:
            tl.store(state_ptr, state)
            tl.debug_barrier()  # all warps have read these columns of the log
        for nth in range(count):
            heads_ptr = mixed_ptr + nth * (2 * KEY_HEADS + HEADS) * DIM
            query = tl.load(heads_ptr + key_head * DIM + dims).to(tl.float32)
            key = tl.load(heads_ptr + (KEY_HEADS + key_head) * DIM + dims).to(tl.float32)
            value = tl.load(heads_ptr + (2 * KEY_HEADS + head) * DIM + columns).to(tl.float32)
            beta, log_decay = _load_gates(gates_ptr + nth * GATES_STRIDE, rates_ptr, biases_ptr, head, count > 0, HEADS)
            state *= tl.exp(log_decay)
            update = beta * (value - tl.sum(state * key[:, None], 0))
            state += key[:, None] * update[None, :]
            output = tl.sum(state * query[:, None], 0) * DIM**-0.5
            tl.store(outputs_ptr + ((first_token + nth).to(tl.int64) * HEADS + head) * DIM + columns, output)
            tl.store(updates_ptr + (first_entry + nth) * DIM, update)

    tl.debug_barrier()
    tl.store(decays_ptr + ENTRIES, (end - count - first_entry).to(tl.float32))
    for nth in range(count):
        key = tl.load(mixed_ptr + (nth * (2 * KEY_HEADS + HEADS) + KEY_HEADS + key_head) * DIM + dims)
        _, log_decay = _load_gates(gates_ptr + nth * GATES_STRIDE, rates_ptr, biases_ptr, head, count > 0, HEADS)
        tl.store(log_ptr + (first_entry + nth) * DIM + dims, key)
        tl.store(decays_ptr + first_entry + nth, tl.exp(log_decay))


@triton.jit
def _load_head(mixed_ptr, tokens, exists, head, columns, ALL_HEADS: tl.constexpr, DIM: tl.constexpr):
    return tl.load(mixed_ptr + (tokens[:, None] * ALL_HEADS + head) * DIM + columns[None, :], exists[:, None], 0.0)


@triton.jit
def _solve_chunks(
    mixed_ptr, gates_ptr, rates_ptr, biases_ptr, solvers_ptr, elapsed_ptr, chunks_ptr,
    GATES_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """What does not depend on the state: the matrices from surprises to updates, and from updates to outputs."""
    chunk_ptr, head = chunks_ptr + tl.program_id(0) // HEADS * 5, tl.program_id(0) % HEADS
    first_token, count = tl.load(chunk_ptr), tl.load(chunk_ptr + 1)
    if count == 0:
        return
    places, dims, key_head = tl.arange(0, CHUNK), tl.arange(0, DIM), head // (HEADS // KEY_HEADS)
    tokens, exists, rows, columns = (
        (first_token + places).to(tl.int64),
        places < count,
        places[:, None],
        places[None, :],
    )
    queries = _load_head(mixed_ptr, tokens, exists, key_head, dims, 2 * KEY_HEADS + HEADS, DIM)
    keys = _load_head(mixed_ptr, tokens, exists, KEY_HEADS + key_head, dims, 2 * KEY_HEADS + HEADS, DIM)
    betas, log_decays = _load_gates(gates_ptr + tokens * GATES_STRIDE, rates_ptr, biases_ptr, head, exists, HEADS)
    elapsed = tl.cumsum(log_decays, 0)
    tl.store(elapsed_ptr + tokens * HEADS + head, elapsed, exists)
    decays = tl.exp(tl.where(rows >= columns, elapsed[:, None] - elapsed[None, :], -float("inf")))
    solvers_ptr += (tokens[:, None] * HEADS + head) * 2 * CHUNK + columns
    tl.store(solvers_ptr + CHUNK, tl.dot(queries, tl.trans(keys), input_precision="ieee") * decays, exists[:, None])

    # Invert 1 + lower by diagonal blocks of doubling size. A series in its powers would cancel badly for like keys.
    lower = tl.where(
        rows > columns, tl.dot(keys, tl.trans(keys), input_precision="ieee") * decays * betas[:, None], 0.0
    )
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    SHORT: tl.constexpr = tl.float32 if keys.dtype.is_fp32() else tl.float16
    for level in range(1, 6):
        corners, blocks = tl.where((rows ^ columns) >> level == 1, lower, 0.0).to(SHORT), inverse.to(SHORT)
        inverse -= tl.dot(tl.dot(blocks, corners, input_precision="ieee").to(SHORT), blocks, input_precision="ieee")
    tl.static_assert(CHUNK == 2**6)
    tl.store(solvers_ptr, inverse * betas[None, :], exists[:, None])


@triton.jit(do_not_specialize=["table_stride"])
def _run(
    mixed_ptr, solvers_ptr, elapsed_ptr, outputs_ptr, runs_ptr,
    pages_ptr, matrix_places_ptr, log_places_ptr, table_ptr, table_stride, page_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state through a prompt's chunks."""
    PARTS: tl.constexpr = DIM // COLUMNS
    run_ptr, head = runs_ptr + tl.program_id(0) // (HEADS * PARTS) * 5, tl.program_id(0) // PARTS % HEADS
    first_token, count, slot, start = tl.load(run_ptr), tl.load(run_ptr + 1), tl.load(run_ptr + 2), tl.load(run_ptr + 3)
    if count == 0:
        return
    cells_ptr, key_head = table_ptr + slot.to(tl.int64) * table_stride, head // (HEADS // KEY_HEADS)
    places, dims, columns = (
        tl.arange(0, CHUNK),
        tl.arange(0, DIM),
        tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS),
    )
    matrix_ptr = pages_ptr + _find(matrix_places_ptr, head, cells_ptr, page_stride)
    state_ptr = matrix_ptr + dims[:, None] * DIM + columns[None, :]
    state = tl.where(start > 0, tl.load(state_ptr), 0.0)
    for offset in range(0, count, CHUNK):
        tokens, exists = (first_token + offset + places).to(tl.int64), offset + places < count
        queries = _load_head(mixed_ptr, tokens, exists, key_head, dims, 2 * KEY_HEADS + HEADS, DIM)
        keys = _load_head(mixed_ptr, tokens, exists, KEY_HEADS + key_head, dims, 2 * KEY_HEADS + HEADS, DIM)
        values = _load_head(mixed_ptr, tokens, exists, 2 * KEY_HEADS + head, columns, 2 * KEY_HEADS + HEADS, DIM)
        to_updates = _load_head(solvers_ptr, tokens, exists, 2 * head, places, 2 * HEADS, CHUNK)
        to_outputs = _load_head(solvers_ptr, tokens, exists, 2 * head + 1, places, 2 * HEADS, CHUNK)
        last_token = (first_token + tl.minimum(offset + CHUNK, count) - 1).to(tl.int64)
        elapsed = tl.load(elapsed_ptr + tl.minimum(tokens, last_token) * HEADS + head)[:, None]
        at_end = tl.load(elapsed_ptr + last_token * HEADS + head)

        short = state.to(keys.dtype)
        surprises = values - tl.exp(elapsed) * tl.dot(keys, short, input_precision="ieee")
        updates = tl.dot(to_updates, surprises.to(keys.dtype), input_precision="ieee")
        outputs = tl.exp(elapsed) * tl.dot(queries, short, input_precision="ieee")
        outputs = tl.dot(to_outputs, updates.to(keys.dtype), outputs, input_precision="ieee")
        tl.store(
            outputs_ptr + (tokens[:, None] * HEADS + head) * DIM + columns[None, :],
            outputs * DIM**-0.5,
            exists[:, None],
        )
        lasting = (updates * tl.exp(at_end - elapsed)).to(keys.dtype)
        state = tl.dot(tl.trans(keys), lasting, state * tl.exp(at_end), input_precision="ieee")
    tl.store(state_ptr, state)
    log_ptr = pages_ptr + _find(log_places_ptr, head, cells_ptr, page_stride)
    tl.store(log_ptr + ENTRIES * (2 * DIM + 1), (start + count).to(tl.float32))


@triton.jit
def _gated_norm(
    values_ptr, gates_ptr, weight_ptr, normed_ptr, peaks_ptr, eps, inverse_scale,
    GATES_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, DIM)[None, :]
    exists, channels = heads < HEADS, heads * DIM + dims
    values = tl.load(values_ptr + token * HEADS * DIM + channels, exists, 0.0).to(tl.float32)
    gates = tl.load(gates_ptr + token * GATES_STRIDE + channels, exists, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps) * tl.load(weight_ptr + dims)
    store_token(
        values * gates * tl.sigmoid(gates),
        exists,
        normed_ptr + token * HEADS * DIM + channels,
        peaks_ptr,
        inverse_scale,
    )
