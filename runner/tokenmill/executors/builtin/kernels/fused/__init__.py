"""Triton kernels. Each function is documented at its counterpart in `plain`."""

from tokenmill.executors.builtin.kernels.fused.attention import attend, tile_rows
from tokenmill.executors.builtin.kernels.fused.layer import add_norm, gate, rotate_and_cache
from tokenmill.executors.builtin.kernels.fused.sampling import draw, penalize

__all__ = ["add_norm", "attend", "draw", "gate", "penalize", "rotate_and_cache", "tile_rows"]
