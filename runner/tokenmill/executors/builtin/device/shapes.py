"""The few shapes that steps are padded to, each of which takes a CUDA graph of its own."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS
from tokenmill.executors.builtin.scheduling.step import Step

LEAST_GRAPH_TOKENS = 2048  # for any model, steps up to this size run in graphs
_BATCH_TOKENS = 8192
_LAUNCH_BYTES = 2**38  # an H100 multiplies a token by this many bytes of weights while the host launches a layer
_IDLE_KERNEL_TOKENS = 64  # what a launch for tiles that are all empty is taken to cost


class Shape(NamedTuple):
    """The tiles are bounds, as a step has no more of any kind than it has tokens."""

    tokens: int
    shared_tiles: int
    decode_tiles: int
    prefill_tiles: int
    runs: int
    chunks: int
    has_drafts: bool
    has_branches: bool
    kept: int
    """The tokens that go on after the last layer's attention. A small model keeps all, to need fewer graphs."""

    @property
    def tile_counts(self) -> list[int]:
        return [min(bound, self.tokens) for bound in self[1:6]]

    def can_stand_for(self, other: "Shape") -> bool:
        """The number of decode tiles must match, as it decides how their kernel is launched."""
        is_alike = (self.decode_tiles, self.has_branches) == (other.decode_tiles, other.has_branches)
        return is_alike and all(own >= others for own, others in zip(self, other, strict=True))


def gpu_batch_tokens(layer_bytes: int) -> int:
    """The default. A small model gets larger steps, so that the GPU takes longer over one than the host does."""
    return _BATCH_TOKENS * (2 if _BATCH_TOKENS * layer_bytes < _LAUNCH_BYTES else 1)


class Shapes:
    """A capture takes as long as launching a step, which for a small model is many steps' time on the GPU.

    There a step borrows a larger graph, until the padding has cost as much as a capture would. No clock is asked, so
    all ranks choose alike.
    """

    def __init__(self, layer_bytes: int, max_batch_tokens: int) -> None:
        launch_tokens = _LAUNCH_BYTES // max(layer_bytes, 1)
        self.max_tokens = min(max_batch_tokens, max(LEAST_GRAPH_TOKENS, 1 << launch_tokens.bit_length()))
        """Larger steps keep the GPU busy while their kernels are launched."""
        self._capture_tokens = launch_tokens - LEAST_GRAPH_TOKENS  # the padding that costs as much as a capture
        self._wasted_tokens: Counter[Shape] = Counter()

    def choose(self, step: Step, captured: Collection[Shape]) -> Shape:
        tokens = min(_round_tokens(len(step.input_ids), step.has_drafts), self.max_tokens)
        shared, decode, prefill, runs, chunks = (_round_tiles(len(kind)) for kind in step.tiles)
        shape = Shape(tokens, shared, decode, prefill, runs, chunks, step.has_drafts, bool(step.branches), tokens)
        if self._capture_tokens <= 0:
            return shape._replace(kept=round_kept(len(step.kept), tokens))
        if shape in captured:
            return shape
        if not (larger := [other for other in captured if other.can_stand_for(shape)]):
            # Capture a roomy one, which later steps can borrow.
            tokens = min(1 << (tokens - 1).bit_length(), self.max_tokens)
            return shape._replace(tokens=tokens, kept=tokens, shared_tiles=max(shared, decode // 4))
        waste, borrowed = min((_waste(other, shape), other) for other in larger)
        self._wasted_tokens[shape] += waste
        # A shape that has come is likely to come a few more times.
        return borrowed if self._wasted_tokens[shape] + 3 * waste < self._capture_tokens else shape


def round_kept(count: int, num_tokens: int) -> int:
    return min(_round_up(count, 2 * PRODUCT_TILE_TOKENS), num_tokens)


def _waste(borrowed: Shape, shape: Shape) -> int:
    idle_kernels = sum(bool(own) and not needed for own, needed in zip(borrowed, shape, strict=True))
    return borrowed.tokens - shape.tokens + _IDLE_KERNEL_TOKENS * idle_kernels


def _round_tokens(count: int, has_drafts: bool) -> int:
    if count > LEAST_GRAPH_TOKENS:
        granule = 4 * PRODUCT_TILE_TOKENS
    elif has_drafts:  # their number changes at every step
        granule = 32 if count <= 32 else PRODUCT_TILE_TOKENS * (1 if count <= 4 * PRODUCT_TILE_TOKENS else 2)
    else:
        granule = 8 if count <= 64 else 32 if count <= 2 * PRODUCT_TILE_TOKENS else PRODUCT_TILE_TOKENS
    return _round_up(count, granule)


def _round_up(count: int, granule: int) -> int:
    return -(-count // granule) * granule


def _round_tiles(count: int) -> int:
    """To 0, or a power of 4 from 16 on. An empty tile costs next to nothing."""
    return count and int(4 ** max(2, -(-(count - 1).bit_length() // 2)))
