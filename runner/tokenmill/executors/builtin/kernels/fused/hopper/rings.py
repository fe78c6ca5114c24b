"""How the warps of one program hand each other blocks of values, in Gluon."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    """Buffers in shared memory that are filled and read in turn, with a barrier for each buffer and direction."""

    buffers: Any
    filled: Any
    emptied: Any


@gluon.jit
def make(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    WRITERS: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    return around(gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], LAYOUT), WRITERS, READERS)


@gluon.jit
def around(buffers, WRITERS: gl.constexpr, READERS: gl.constexpr):
    COUNT: gl.constexpr = buffers.shape[0]
    filled = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for nth in gl.static_range(COUNT):
        mbarrier.init(filled.index(nth), WRITERS)
        mbarrier.init(emptied.index(nth), READERS)
    return Ring(buffers, filled, emptied)


@gluon.jit
def of_turn(items, turn):
    return items.index(turn % items.shape[0])


@gluon.jit
def claim(ring, turn):
    """The buffer to fill, once its readers have let go of it."""
    mbarrier.wait(of_turn(ring.emptied, turn), turn // ring.buffers.shape[0] & 1 ^ 1)
    return of_turn(ring.buffers, turn)


@gluon.jit
def show_to_products():
    """Wait until the tensor cores can see what all warps of the group have stored in shared memory."""
    hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def publish(ring, turn):
    show_to_products()
    mbarrier.arrive(of_turn(ring.filled, turn))  # one thread reports for all


@gluon.jit
def expect(ring, turn, BYTES: gl.constexpr):
    """In place of `publish`: the barrier for the copy engine to report so many bytes to."""
    mbarrier.expect(of_turn(ring.filled, turn), BYTES)
    return of_turn(ring.filled, turn)


@gluon.jit
def take(ring, turn):
    """The buffer to read, once it is filled."""
    mbarrier.wait(of_turn(ring.filled, turn), turn // ring.buffers.shape[0] & 1)
    return of_turn(ring.buffers, turn)


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(of_turn(ring.emptied, turn))
