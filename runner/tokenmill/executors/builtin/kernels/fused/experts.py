"""A mixture of experts with no sort, and nothing that the host must wait for.

The product puts the weights on the left. A tensor core wants 64 rows there but as few as 8 columns on the right, which
suits an expert that has few tokens; and only the left operand can come from registers, where MXFP4 is widened.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.description import Activation, Routing
from tokenmill.executors.builtin.kernels import mxfp4
from tokenmill.executors.builtin.kernels.fused.layer import activate, ceil_power_of_2, has_large_shared_memory
from tokenmill.executors.builtin.kernels.operands import Matrices, Routes

_COUNTER_STRIDE = tl.constexpr(32)  # atomic additions to one line of the cache would wait for each other


class ProductLaunch(NamedTuple):
    """A program makes `outputs` outputs for a tile's pairs, and walks `depth` inputs at a time."""

    outputs: int
    depth: int
    warps: int
    stages: int


@functools.cache
def _launch(device: torch.device, dtype: torch.dtype, block: int, tile_size: int) -> ProductLaunch:
    """Timed on an H100."""
    depth = mxfp4.GROUP if dtype == torch.int16 else min(block or 128, 128 // dtype.itemsize)
    if not has_large_shared_memory(device) or dtype == torch.float32:
        return ProductLaunch(64, depth, 4, 2)
    if dtype.itemsize == 1 or dtype == torch.int16:
        return (
            ProductLaunch(128, depth, 4, 3)
            if tile_size >= 64 or dtype == torch.int16
            else ProductLaunch(64, depth, 4, 4)
        )
    return ProductLaunch(*{128: (256, depth, 8, 4), 64: (128, depth, 8, 3)}.get(tile_size, (64, depth, 4, 4)))


def _tile_size(pairs_per_expert: float) -> int:
    """Large enough for most experts' pairs, so that their weights are read once."""
    return max(16, min(128, ceil_power_of_2(int(1.25 * pairs_per_expert) + 1)))


@functools.cache
def _counters(device: torch.device, num_experts: int) -> Tensor:
    """Zero between steps."""
    return torch.zeros((num_experts, _COUNTER_STRIDE.value), dtype=torch.int32, device=device)


def route(
    logits: Tensor,
    routing: Routing,
    choice_bias: Tensor | None,
    expert_scales: Tensor | None,
    own: range,
    usage: Tensor,
) -> Routes:
    num_tokens, num_experts = logits.shape
    num_pairs, counters = num_tokens * routing.top_k, _counters(logits.device, len(own))
    tile_size = _tile_size(num_pairs / num_experts)
    weights = logits.new_empty((num_tokens, routing.top_k))
    pairs = logits.new_empty((len(own), num_tokens), dtype=torch.int32)
    tiles = logits.new_empty((min(num_pairs, num_pairs // tile_size + len(own)), 3), dtype=torch.int32)
    _route[(num_tokens,)](
        logits, choice_bias, expert_scales, weights, pairs, counters, routing.factor, logits.stride(0), num_experts,
        own.start, own.stop, routing.top_k, routing.by_sigmoid, routing.normalizes, routing.num_groups,
        routing.top_groups, num_warps=1,
    )  # fmt: skip
    _cut_tiles[(1,)](counters, tiles, usage, len(tiles), tile_size, len(own), num_warps=8)
    return Routes(weights, pairs, tiles, tile_size)


def multiply(
    inputs: Tensor,
    scales: Tensor | None,
    matrices: Matrices,
    dtype: torch.dtype,
    routes: Routes | None = None,
    activation: Activation | None = None,
) -> Tensor:
    num_outputs = matrices.values.shape[1]
    if routes is None:
        count, tile_size = len(inputs), _tile_size(len(inputs) * num_outputs / 2**15)  # enough tiles to fill the GPU
        pairs, tiles, num_tiles = None, None, -(-count // tile_size)
    else:
        count, (_, pairs, tiles, tile_size), num_tiles = routes.weights.numel(), routes, len(routes.tiles)
    outputs = inputs.new_empty((count, num_outputs // (2 if activation else 1)), dtype=dtype)
    launch = _launch(inputs.device, matrices.values.dtype, matrices.block, tile_size)
    kind = "mxfp4" if matrices.values.dtype == torch.int16 else "blocks" if matrices.block else "plain"
    _multiply[(num_tiles * -(-num_outputs // launch.outputs),)](
        inputs, scales, matrices.values, matrices.scales, matrices.bias, outputs, pairs, tiles,
        count if pairs is None else pairs.stride(0), num_tiles, matrices.factor,
        count // len(inputs), *(activation or (None, 0.0, 0.0)), kind, matrices.block, matrices.span,
        *((0, 0) if matrices.scales is None else matrices.scales.stride()[:2]), inputs.stride(0),
        *matrices.values.shape[1:], inputs.shape[1], tile_size, launch.outputs, launch.depth,
        num_warps=launch.warps, num_stages=2 if inputs.dtype == torch.float32 else launch.stages,
    )  # fmt: skip
    return outputs


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, shared_logits: Tensor | None) -> Tensor:
    (num_tokens, top_k), width = weights.shape, outputs.shape[1]
    total = outputs.new_empty((num_tokens, width))
    _combine[(num_tokens, -(-width // 1024))](
        outputs, weights, shared, shared_logits, total, 0 if shared_logits is None else shared_logits.stride(0),
        top_k, width, 1024,
    )  # fmt: skip
    return total


@triton.jit
def _best_groups(merits, experts, BY_TWO: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr):
    """The merits, with those outside the best groups ruled out. A group counts by its best one or two."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    by_group = tl.where(experts[None, :] // SIZE == groups[:, None], merits[None, :], -float("inf"))
    group_merits, best = tl.max(by_group, 1, return_indices=True)
    if BY_TWO:
        group_merits += tl.max(tl.where(experts[None, :] == best[:, None], -float("inf"), by_group), 1)
    is_open = experts < 0
    for _ in range(TOP):
        group = tl.argmax(group_merits, 0)
        is_open |= experts // SIZE == group
        group_merits = tl.where(groups == group, -float("inf"), group_merits)
    return tl.where(is_open, merits, -float("inf"))


@triton.jit
def _route(
    logits_ptr, choice_bias_ptr, expert_scales_ptr, weights_ptr, pairs_ptr, counters_ptr, factor,
    STRIDE: tl.constexpr, EXPERTS: tl.constexpr, FIRST_OWN: tl.constexpr, END_OWN: tl.constexpr, TOP_K: tl.constexpr,
    BY_SIGMOID: tl.constexpr, NORMALIZES: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    exists = experts < EXPERTS
    logits = tl.load(logits_ptr + token.to(tl.int64) * STRIDE + experts, exists, 0.0)
    logits = tl.where(exists, tl.where(tl.abs(logits) < float("inf"), logits, 0.0), -float("inf"))
    if BY_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = scores
    if choice_bias_ptr is not None:
        merits += tl.load(choice_bias_ptr + experts, exists, 0.0)
    merits = tl.where(exists, merits, -float("inf"))
    if TOP_GROUPS < GROUPS:
        merits = _best_groups(merits, experts, BY_SIGMOID, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    choices = tl.full(experts.shape, -1, tl.int32)
    for choice in range(TOP_K):
        is_best = experts == tl.argmax(merits, 0)
        choices, merits = tl.where(is_best, choice, choices), tl.where(is_best, -float("inf"), merits)
    is_chosen = choices >= 0
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_scales_ptr is not None:
        scores *= tl.load(expert_scales_ptr + experts, exists, 0.0)
    is_own = is_chosen & (experts >= FIRST_OWN) & (experts < END_OWN)
    tl.store(weights_ptr + token * TOP_K + choices, tl.where(is_own, scores * factor, 0.0), is_chosen)
    # The order of an expert's pairs varies from run to run, but no pair's result depends on it.
    places = tl.atomic_add(counters_ptr + (experts - FIRST_OWN) * _COUNTER_STRIDE, 1, is_own, sem="relaxed")
    tl.store(pairs_ptr + (experts - FIRST_OWN) * tl.num_programs(0) + places, token * TOP_K + choices, is_own)


@triton.jit(do_not_specialize=["num_tiles", "tile_size"])
def _cut_tiles(counters_ptr, tiles_ptr, usage_ptr, num_tiles, tile_size, EXPERTS: tl.constexpr):
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(counters_ptr + experts * _COUNTER_STRIDE, experts < EXPERTS, 0)
    own_tiles = tl.cdiv(counts, tile_size)
    starts = tl.cumsum(own_tiles, 0) - own_tiles
    for nth in range(tl.max(own_tiles)):
        tile_ptr, exists = tiles_ptr + (starts + nth) * 3, nth < own_tiles
        tl.store(tile_ptr, experts, exists)
        tl.store(tile_ptr + 1, nth * tile_size, exists)
        tl.store(tile_ptr + 2, tl.minimum(counts - nth * tile_size, tile_size), exists)
    for first in range(tl.sum(own_tiles), num_tiles, 256):
        spare = first + tl.arange(0, 256)
        tl.store(tiles_ptr + spare * 3 + 2, 0, spare < num_tiles)
    tl.atomic_add(usage_ptr, tl.sum((counts > 0).to(tl.int64)), sem="relaxed")
    tl.atomic_add(usage_ptr + 1, EXPERTS, sem="relaxed")
    tl.debug_barrier()
    tl.store(counters_ptr + experts * _COUNTER_STRIDE, 0, experts < EXPERTS)


@triton.constexpr_function
def _widening_ptx(place):
    """What `_widen` does, for two words at once."""
    bits = f"shl.b32 a, $1, {3 * place}; and.b32 a, a, 0x81C081C0;"
    if place == 3:
        bits = """shl.b32 a, $1, 1; and.b32 a, a, 0x80008000;
            shr.u32 b, $1, 5; and.b32 b, b, 0x01000100; or.b32 a, a, b;
            shr.u32 b, $1, 4; and.b32 b, b, 0x00C000C0; or.b32 a, a, b;"""
    return "{ .reg .b32 a, b; " + bits + " mov.b32 b, 0x80008000; fma.rn.bf16x2 $0, a, $2, b; }"


@triton.jit
def _widen(words, exponents, PLACE: tl.constexpr, DTYPE: tl.constexpr):
    """The block of MXFP4 weights at one place in the words."""
    exponents = exponents >> 8 * PLACE & 0xFF
    if DTYPE.is_bf16():
        factors = tl.broadcast_to((exponents << 7).to(tl.int16)[:, None], words.shape)
        weights = tl.inline_asm_elementwise(_widening_ptx(PLACE), "=r,r,r", [words, factors], tl.bfloat16, True, 2)
    else:
        bits = words.to(tl.int32)
        bits = (bits << 1 & 0x8000 | bits >> 5 & 0x100 | bits >> 4 & 0xC0) if PLACE == 3 else bits << 3 * PLACE & 0x81C0
        weights = (bits << 16).to(tl.float32, bitcast=True) * (exponents << 23).to(tl.float32, bitcast=True)[:, None]
    return weights.to(DTYPE)


@triton.jit
def _load_columns(rows_ptr, first, COUNT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr):
    columns = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows_ptr + columns, columns < WIDTH, 0.0) if WIDTH % STEP else tl.load(rows_ptr + columns)


@triton.jit(do_not_specialize=["num_places", "num_tiles"])
def _multiply(
    inputs_ptr, input_scales_ptr, weights_ptr, scales_ptr, bias_ptr, outputs_ptr, pairs_ptr, tiles_ptr,
    num_places, num_tiles, factor,
    PAIRS_PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    KIND: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
    SCALES_EXPERT_STRIDE: tl.constexpr, SCALES_BLOCK_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr, STORED_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Eight tiles go through the outputs together, so that both their inputs and their weights stay in the L2 cache.
    PER_BAND: tl.constexpr = 8 * ((HEIGHT + OUTPUTS - 1) // OUTPUTS)
    first_tile, index = tl.program_id(0) // PER_BAND * 8, tl.program_id(0) % PER_BAND
    band = tl.minimum(num_tiles - first_tile, 8)
    tile, first_output = first_tile + index % band, index // band * OUTPUTS
    if tiles_ptr is None:
        expert, first, count = 0, tile * TILE, tl.minimum(num_places - tile * TILE, TILE)
    else:
        expert, first = tl.load(tiles_ptr + tile * 3).to(tl.int64), tl.load(tiles_ptr + tile * 3 + 1)
        count = tl.load(tiles_ptr + tile * 3 + 2)
        pairs_ptr += expert * num_places
    # An expert's last tile is seldom full, and large ones are bound by arithmetic, so each takes the least size it can.
    SIZES: tl.constexpr = 1 if tiles_ptr is None or TILE < 64 else TILE // 64 + 1
    for nth in tl.static_range(SIZES):
        if (count > (TILE >> nth + 1 if nth + 1 < SIZES else 0)) & (count <= TILE >> nth):
            _multiply_tile(
                inputs_ptr, input_scales_ptr, weights_ptr, scales_ptr, bias_ptr, outputs_ptr, pairs_ptr,
                expert, first, count, first_output, factor, PAIRS_PER_INPUT, ACTIVATION, ALPHA, LIMIT, KIND, BLOCK,
                SPAN, SCALES_EXPERT_STRIDE, SCALES_BLOCK_STRIDE, INPUT_STRIDE, HEIGHT, STORED_WIDTH, WIDTH,
                TILE >> nth, OUTPUTS, DEPTH,
            )  # fmt: skip


@triton.jit
def _multiply_tile(
    inputs_ptr, input_scales_ptr, weights_ptr, scales_ptr, bias_ptr, outputs_ptr, pairs_ptr,
    expert, first, count, first_output, factor,
    PAIRS_PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    KIND: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
    SCALES_EXPERT_STRIDE: tl.constexpr, SCALES_BLOCK_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr, STORED_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    places = tl.arange(0, TILE)
    pairs = first + tl.minimum(places, count - 1)
    if pairs_ptr is not None:
        pairs = tl.load(pairs_ptr + pairs)
    sources = (pairs // PAIRS_PER_INPUT).to(tl.int64)
    outputs = tl.minimum(first_output + tl.arange(0, OUTPUTS), HEIGHT - 1)
    inputs_ptr += sources[:, None] * INPUT_STRIDE
    weights_ptr += (expert * HEIGHT + outputs[:, None].to(tl.int64)) * STORED_WIDTH
    if scales_ptr is not None:
        scales_ptr += expert * SCALES_EXPERT_STRIDE + (outputs if SPAN == 2 else outputs // SPAN * 2 + outputs % 2)

    products, units = tl.zeros((OUTPUTS, TILE), tl.float32), tl.full((OUTPUTS,), 1.0, tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if KIND == "mxfp4":
            words = tl.load(weights_ptr + tl.multiple_of(start // 4, 32) + tl.arange(0, 32)[None, :])
            exponents = tl.load(scales_ptr + start // DEPTH * SCALES_BLOCK_STRIDE)
            for place in tl.static_range(4):
                inputs = _load_columns(inputs_ptr, start + 32 * place, 32, WIDTH, DEPTH)
                weights = _widen(words, exponents, place, inputs.dtype)
                products = tl.dot(weights, tl.trans(inputs), products, input_precision="ieee")
        else:
            weights = _load_columns(weights_ptr, start, DEPTH, WIDTH, DEPTH)
            inputs = tl.trans(_load_columns(inputs_ptr, start, DEPTH, WIDTH, DEPTH))
            if KIND == "blocks":  # the sum is kept in units of the present block's scale, so it needs no second one
                scales = tl.maximum(tl.load(scales_ptr + start // BLOCK * SCALES_BLOCK_STRIDE), 1e-20)
                products, units = products * (units / scales)[:, None], scales
            products = tl.dot(weights, inputs, products, input_precision="ieee")

    if KIND == "plain" and scales_ptr is not None:
        units = tl.load(scales_ptr)
    products *= (units * factor)[:, None]
    if input_scales_ptr is not None:
        products *= tl.load(input_scales_ptr + sources)[None, :]
    if bias_ptr is not None:
        products += tl.load(bias_ptr + expert * HEIGHT + outputs)[:, None]
    results = tl.trans(products.to(outputs_ptr.dtype.element_ty))
    SHRINK: tl.constexpr = 1 if ACTIVATION is None else 2
    if ACTIVATION is not None:
        gates, ups = tl.split(tl.reshape(results, (TILE, OUTPUTS // 2, 2)))
        results = activate(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION, ALPHA, LIMIT)
    columns = tl.multiple_of(first_output // SHRINK, OUTPUTS // SHRINK) + tl.arange(0, OUTPUTS // SHRINK)[None, :]
    inside = (places[:, None] < count) & (columns < HEIGHT // SHRINK)
    tl.store(outputs_ptr + pairs[:, None].to(tl.int64) * (HEIGHT // SHRINK) + columns, results, inside)


@triton.jit
def _combine(
    outputs_ptr, weights_ptr, shared_ptr, shared_logits_ptr, total_ptr,
    LOGITS_STRIDE: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * WIDTH + columns, inside, 0.0)
        if shared_logits_ptr is not None:
            total *= tl.sigmoid(tl.load(shared_logits_ptr + token * LOGITS_STRIDE))
    for choice in tl.static_range(TOP_K):
        weight = tl.load(weights_ptr + token * TOP_K + choice)
        is_made = columns < tl.where(weight != 0, WIDTH, 0)
        total += weight * tl.load(outputs_ptr + (token * TOP_K + choice) * WIDTH + columns, is_made, 0.0)
    tl.store(total_ptr + token * WIDTH + columns, total, inside)
