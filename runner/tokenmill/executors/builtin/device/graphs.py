"""CUDA graphs for steps so small that launching their kernels would take longer than running them."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin.device.transfer import upload
from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS
from tokenmill.executors.builtin.scheduling.pages import Ints

MAX_GRAPH_TOKENS = 2048
MAX_GRAPHS = 96
_INPUT_BYTES_PER_TOKEN = 128  # up to six int32, and at most five tiles


class Graphs:
    """Steps are padded to a few shapes. A shape runs directly when first met, and is captured when met again."""

    def __init__(
        self, forward: Callable[[list[Tensor], bool], Tensor], device: torch.device, scratch_slot: int
    ) -> None:
        self.num_replays = 0
        self._forward, self._device, self._scratch_slot = forward, device, scratch_slot
        self._inputs = torch.empty(MAX_GRAPH_TOKENS * _INPUT_BYTES_PER_TOKEN, dtype=torch.uint8, device=device)
        self._hidden: Tensor | None = None
        self._memory = torch.cuda.graph_pool_handle()
        self._shapes_met: set[tuple[int, ...]] = set()
        self._graphs: OrderedDict[tuple[int, ...], torch.cuda.CUDAGraph] = OrderedDict()  # least recently used first

    def run(self, by_token: list[Ints], tiles: list[Ints], has_drafts: bool) -> Tensor:
        """Every token's hidden state, valid until the next call.

        `by_token` ends with the slots. Padding is tiles with no tokens, and token 0 at position 0 of the scratch slot.
        """
        num_tokens = _round_tokens(len(by_token[0]), has_drafts)
        lengths = (*[num_tokens] * len(by_token), *(min(_round_tiles(len(kind)), num_tokens) for kind in tiles))
        shape = (*lengths, has_drafts)
        padded = [_pad(array, length) for array, length in zip(by_token + tiles, lengths, strict=True)]
        padded[len(by_token) - 1][len(by_token[0]) :] = self._scratch_slot
        inputs = upload(padded, self._device, self._inputs)
        if self._hidden is None or shape not in self._shapes_met:
            self._shapes_met.add(shape)
            hidden = self._forward(inputs, has_drafts)
            if self._hidden is None:
                self._hidden = hidden.new_empty((MAX_GRAPH_TOKENS, hidden.shape[1]))
            return hidden
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(inputs, has_drafts, self._hidden[:num_tokens])
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(shape)
        self._graphs[shape].replay()
        self.num_replays += 1
        return self._hidden

    def _capture(self, inputs: list[Tensor], has_drafts: bool, hidden: Tensor) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which would first wait for the step in flight.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        hidden.copy_(self._forward(inputs, has_drafts))
        graph.capture_end()
        return graph


def _round_tokens(count: int, has_drafts: bool) -> int:
    if has_drafts:  # their number changes at every step, and each new shape costs a capture
        granule = PRODUCT_TILE_TOKENS * (1 if count <= 4 * PRODUCT_TILE_TOKENS else 2)
        return 32 if count <= 32 else -(-count // granule) * granule
    granule = 8 if count <= 64 else 32 if count <= 2 * PRODUCT_TILE_TOKENS else PRODUCT_TILE_TOKENS
    return -(-count // granule) * granule


def _round_tiles(count: int) -> int:
    return count and int(4 ** max(2, -(-(count - 1).bit_length() // 2)))  # an empty tile costs next to nothing


def _pad(array: Ints, length: int) -> Ints:
    padded = np.zeros((length, *array.shape[1:]), np.int32)
    padded[: len(array)] = array
    return padded
