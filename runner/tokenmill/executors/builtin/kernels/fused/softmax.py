"""The online softmax of the attention kernels, in base 2."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, since a mask can hide all of a block from a row


@triton.jit
def cap(scores, scale, SOFTCAP: tl.constexpr):
    """The scores, and the factor that makes exponents of them."""
    factor = scale
    if SOFTCAP > 0:
        factor = SOFTCAP * LOG2_E
        scores = 2 * tl.sigmoid(scores * (2 * scale / factor)) - 1  # tanh
    return scores, factor


@triton.jit
def advance(scores, factor, peak, total):
    """A block's weights, what the earlier ones shrink by, and each row's new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)
