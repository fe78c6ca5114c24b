"""A dense MLP's first product with its activation, so that gates and ups are never written to memory."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenmill.executors.builtin.description import Activation
from tokenmill.executors.builtin.kernels.fused.layer import activate, count_multiprocessors, is_hopper

_TILE = 128  # tokens, outputs and bytes of input at a time
_BAND = 16  # tiles of tokens that go through the outputs together, and stay in the L2 cache meanwhile
_LEAST_WAVES = 6  # with fewer tiles for each multiprocessor, cuBLAS's choice of their size gains more


def suits_gated_product(inputs: Tensor, weight: Tensor) -> bool:
    """The copy engine takes only rows that start at multiples of 16 bytes."""
    if not is_hopper(inputs.device) or inputs.dtype != weight.dtype or any(size % 16 for size in weight.shape):
        return False
    num_tiles = inputs.shape[0] // _TILE * (weight.shape[0] // (2 * _TILE))
    return num_tiles >= _LEAST_WAVES * count_multiprocessors(inputs.device)


def gated_product(
    inputs: Tensor,
    scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    dtype: torch.dtype,
    activation: Activation,
) -> Tensor:
    """`weight` is [gates then ups, input], with no scale, one, or one for each of its rows."""
    halves, depth = weight.unflatten(0, (2, -1)), _TILE // weight.itemsize
    outputs = inputs.new_empty((len(inputs), halves.shape[1]), dtype=dtype)
    _gated_product[(count_multiprocessors(inputs.device),)](
        TensorDescriptor.from_tensor(inputs, [_TILE, depth]), TensorDescriptor.from_tensor(halves, [2, _TILE, depth]),
        TensorDescriptor.from_tensor(outputs, [_TILE, _TILE]), scales, weight_scales, len(inputs),
        weight_scales is not None and weight_scales.numel() > 1, *activation,
        *halves.shape[1:], _TILE, depth, _BAND, num_warps=8, num_stages=3,
    )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_product(
    inputs, weights, outputs, input_scales_ptr, weight_scales_ptr, num_tokens,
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
        outputs.store([first_token, first_output], gated.to(outputs.dtype))
