"""How many multiprocessors a step's prompts get, while the sequences that decode use the others.

Those wait for memory, and read it nearly as fast from a part of the multiprocessors as from all.
"""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch

# Costs, in units of 128 rows of a prompt attending to one position. A share that is too small costs much and one that
# is too large little, so they err towards the prompts.
_TILE_COST = tl.constexpr(400)  # for starting and ending one


class Decoding(NamedTuple):
    """A kernel for the sequences that decode, as timed on an H100."""

    cost: float
    """For a position."""
    most: float
    """The part of the multiprocessors from which it reads at full speed."""


HOPPER_DECODING = Decoding(0.15, 0.45)
GENERAL_DECODING = {1: Decoding(0.41, 1.0), 2: Decoding(0.3, 0.45)}  # by the bytes of a cached value


def prefill_share(batch: Batch, window: int, decoding: Decoding, parts: int, multiprocessors: int) -> Tensor:
    """The prefill tiles that are no padding, and the multiprocessors for them. In a graph only the device knows these.

    A tile has `parts` times 128 rows.
    """
    if (key := (prefill_share, window, decoding, parts)) not in batch.memo:
        prefill, decode = batch.prefill_tiles, batch.decode_tiles
        batch.memo[key] = prefill.new_empty(2)
        _prefill_share[(1,)](
            batch.memo[key], prefill, len(prefill), decode if len(decode) else prefill, len(decode),
            decoding.cost / parts, 1 - decoding.most, multiprocessors, window,
        )  # fmt: skip
    share: Tensor = batch.memo[key]
    return share


@triton.jit(do_not_specialize=["num_prefill", "num_decode"])
def _prefill_share(
    share_ptr, prefill_ptr, num_prefill, decode_ptr, num_decode, decode_cost, least, multiprocessors,
    WINDOW: tl.constexpr,
):  # fmt: skip
    num_tiles, own = _count(prefill_ptr, num_prefill, WINDOW)
    _, others = _count(decode_ptr, num_decode, WINDOW)
    own += num_tiles * _TILE_COST
    tl.store(share_ptr, num_tiles)
    part = tl.maximum(own / (own + decode_cost * others + 1), least)
    tl.store(share_ptr + 1, tl.maximum(tl.ceil(multiprocessors * part), 1))


@triton.jit
def _count(tiles_ptr, count, WINDOW: tl.constexpr):
    """The tiles that are no padding, and the positions that they attend to."""
    num_tiles, num_positions = 0, 0.0
    for first in range(0, count, 1024):
        nths = first + tl.arange(0, 1024)
        start = tl.load(tiles_ptr + nths * 5 + 3, nths < count, 0)
        end = tl.load(tiles_ptr + nths * 5 + 4, nths < count, 0)
        num_tiles += tl.sum((end > 0).to(tl.int32))
        num_positions += tl.sum((tl.minimum(end, WINDOW) if WINDOW > 0 else end - start).to(tl.float32))
    return num_tiles, num_positions
