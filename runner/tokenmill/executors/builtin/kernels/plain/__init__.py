"""Each Triton kernel's counterpart in torch."""

from tokenmill.executors.builtin.kernels.plain.attention import attend, tile_rows
from tokenmill.executors.builtin.kernels.plain.layer import add_norm, gate, rotate_and_cache
from tokenmill.executors.builtin.kernels.plain.sampling import draw, penalize

__all__ = ["add_norm", "attend", "draw", "gate", "penalize", "rotate_and_cache", "tile_rows"]
