"""A dense MLP's first product with its activation, so that gates and ups are never written to memory.

Nor are 16-bit results, where the next product wants FP8. A token's scale is known only once all its tiles are, so each
tile takes the layer's usual scale if that suits it, and otherwise one of its own. The few that then differ from their
token's are rescaled. Scales are powers of 2, so that rounds nothing again but the tiniest values.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.executors.builtin.description import Activation
from tokenmill.executors.builtin.kernels.fused.layer import (
    activate,
    ceil_power_of_2,
    count_multiprocessors,
    is_hopper,
    quantize,
    warps_for,
)
from tokenmill.executors.builtin.kernels.operands import FP8, FP8_MAX, PER_TOKEN, Form, Scaled

_TILE = 128  # tokens, outputs and bytes of input at a time
_BAND = 16  # tiles of tokens that go through the outputs together, and stay in the L2 cache meanwhile
_LEAST_WAVES = 6  # with fewer tiles for each multiprocessor, cuBLAS's choice of their size gains more
# A peak over its scale. Above the least, FP8 keeps all the bits of values 256 times smaller.
_LEAST_PEAK, _USUAL_PEAK, _MOST_PEAK = tl.constexpr(4.0), tl.constexpr(32.0), tl.constexpr(FP8_MAX)


class GatedProduct:
    """`weight` is [gates then ups, input], with no scale, one, or one for each of its rows."""

    def __init__(self, weight: Tensor, weight_scales: Tensor | None, dtype: torch.dtype) -> None:
        self._weight, self._weight_scales, self._dtype = weight, weight_scales, dtype
        self._usual_scale = weight.new_ones(1, dtype=torch.float32)  # it follows the latest call's peaks

    def suits(self, inputs: Tensor) -> bool:
        """The copy engine takes only rows that start at multiples of 16 bytes."""
        height, width = len(self._weight) // 2, self._weight.shape[1]
        if not is_hopper(inputs.device) or inputs.dtype != self._weight.dtype or height % 16 or width % 16:
            return False
        return len(inputs) // _TILE * (height // _TILE) >= _LEAST_WAVES * count_multiprocessors(inputs.device)

    def __call__(self, inputs: Scaled, activation: Activation, form: Form) -> Scaled:
        (values, scales), halves = inputs, self._weight.unflatten(0, (2, -1))
        (_, height, width), depth = halves.shape, _TILE // halves.itemsize
        num_tokens, across, in_fp8 = len(values), -(-height // _TILE), form == PER_TOKEN
        outputs = values.new_empty((num_tokens, height), dtype=FP8 if in_fp8 else self._dtype)
        ranges = self._usual_scale.new_empty((num_tokens, across, 2)) if in_fp8 else None  # tiles' scales and peaks
        _gated_product[(count_multiprocessors(values.device),)](
            TensorDescriptor.from_tensor(values, [_TILE, depth]),
            TensorDescriptor.from_tensor(halves, [2, _TILE, depth]),
            TensorDescriptor.from_tensor(outputs, [_TILE, _TILE]),
            scales, self._weight_scales, self._usual_scale, ranges, num_tokens,
            self._weight_scales is not None and self._weight_scales.numel() > 1, *activation,
            height, width, _TILE, depth, _BAND, num_warps=8, num_stages=4 if in_fp8 else 3,
        )  # fmt: skip
        if not in_fp8:
            return quantize(outputs, form)
        bounds, block = self._usual_scale.new_empty((num_tokens, 1)), ceil_power_of_2(across)
        _unify_scales[(num_tokens,)](
            outputs, ranges, bounds, self._usual_scale, height, _TILE, block, num_warps=warps_for(block, 1)
        )
        return Scaled(outputs, bounds)


@triton.jit
def _power_of_2_above(values):
    return tl.exp2(tl.ceil(tl.log2(values)))


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_product(
    inputs, weights, outputs, input_scales_ptr, weight_scales_ptr, usual_scale_ptr, ranges_ptr, num_tokens,
    BY_OUTPUT: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (HEIGHT + TILE - 1) // TILE
    down = tl.cdiv(num_tokens, TILE)
    for number in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        first_in_band, index = number // (BAND * ACROSS) * BAND, number % (BAND * ACROSS)
        band = tl.minimum(down - first_in_band, BAND)
        first_token, first_output = (first_in_band + index % band) * TILE, index // band * TILE
        products = tl.zeros((TILE, 2 * TILE), tl.float32)
        for start in range(0, WIDTH, DEPTH):
            rows = weights.load([0, first_output, start]).reshape(2 * TILE, DEPTH)
            products = tl.dot(inputs.load([first_token, start]), rows.T, products)

        factors = tl.full((TILE,), 1.0, tl.float32)
        if input_scales_ptr is not None:
            factors = tl.load(input_scales_ptr + tl.minimum(first_token + tl.arange(0, TILE), num_tokens - 1))
        if BY_OUTPUT:
            places = tl.arange(0, 2 * TILE)
            scales_ptr = weight_scales_ptr + places // TILE * HEIGHT
            products *= tl.load(scales_ptr + tl.minimum(first_output + places % TILE, HEIGHT - 1))[None, :]
        elif weight_scales_ptr is not None:
            factors *= tl.load(weight_scales_ptr)
        gates, ups = (products * factors[:, None]).reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        gated = activate(gates, ups, ACTIVATION, ALPHA, LIMIT, ROUGH=True)  # the tensor cores wait meanwhile
        if ranges_ptr is not None:
            peaks, usual = tl.maximum(tl.max(tl.abs(gated), 1), 1e-12), tl.load(usual_scale_ptr)
            is_usual = (peaks >= _LEAST_PEAK * usual) & (peaks <= _MOST_PEAK * usual)
            scales = tl.where(is_usual, usual, _power_of_2_above(peaks / _MOST_PEAK))
            gated *= (1 / scales)[:, None]
            tokens = first_token + tl.arange(0, TILE)
            places = 2 * (tokens * ACROSS + first_output // TILE)
            tl.store(ranges_ptr + places, scales, tokens < num_tokens)
            tl.store(ranges_ptr + places + 1, peaks, tokens < num_tokens)
        outputs.store([first_token, first_output], gated.to(outputs.dtype))


@triton.jit
def _unify_scales(
    values_ptr, ranges_ptr, bounds_ptr, usual_scale_ptr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr
):
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token, nths = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ranges_ptr += 2 * (token * ACROSS + tl.minimum(nths, ACROSS - 1))
    scales = tl.load(ranges_ptr)
    scale = tl.max(scales)
    tl.store(bounds_ptr + token, scale * _MOST_PEAK)
    if tl.min(scales) < scale:
        columns = nths[:, None] * TILE + tl.arange(0, TILE)
        differs = (scales < scale)[:, None] & (columns < WIDTH)
        values = tl.load(values_ptr + token * WIDTH + columns, differs).to(tl.float32)
        tl.store(values_ptr + token * WIDTH + columns, values * (scales / scale)[:, None], differs)
    if token == tl.num_programs(0) // 2:
        typical_peak = tl.exp2(tl.sum(tl.log2(tl.load(ranges_ptr + 1, nths < ACROSS, 1.0))) / ACROSS)
        tl.store(usual_scale_ptr, _power_of_2_above(typical_peak / _USUAL_PEAK))
