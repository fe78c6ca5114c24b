"""CUDA graphs for steps so small that launching their kernels would take longer than running them."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin.device.shapes import Shape, Shapes
from tokenmill.executors.builtin.device.transfer import Staged
from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.executors.builtin.scheduling.step import Step

MAX_GRAPHS = 96
_INPUT_BYTES_PER_TOKEN = 128  # up to seven int32, and at most five tiles
_ALIGNMENT_BYTES = 256  # between the arrays, at most


class Graphs:
    """`forward` must have run before, and given `hidden`: libraries cannot set themselves up inside a capture."""

    def __init__(
        self, forward: Callable[[list[Tensor], bool], Tensor], shapes: Shapes, hidden: Tensor, scratch_slot: int
    ) -> None:
        self.max_tokens, self.num_replays = shapes.max_tokens, 0
        self._forward, self._shapes, self._scratch_slot = forward, shapes, scratch_slot
        self._inputs = hidden.new_empty(self.max_tokens * _INPUT_BYTES_PER_TOKEN + _ALIGNMENT_BYTES, dtype=torch.uint8)
        self._hidden = hidden.new_empty((self.max_tokens, hidden.shape[1]))
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: OrderedDict[Shape, torch.cuda.CUDAGraph] = OrderedDict()  # least recently used first

    def run(self, step: Step) -> Tensor:
        """The step's lines, valid until the next call."""
        shape = self._shapes.choose(step, self._graphs)
        inputs = Staged(_pad_step(step, shape, self._scratch_slot), self._inputs.device)
        inputs.send(self._inputs)
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(inputs.views(self._inputs), shape)
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(shape)
        self._graphs[shape].replay()
        self.num_replays += 1
        return self._hidden[: len(step.kept)]

    def _capture(self, inputs: list[Tensor], shape: Shape) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which would first wait for the step in flight.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        self._hidden[: shape.kept].copy_(self._forward(inputs, shape.has_drafts))
        graph.capture_end()
        return graph


def _pad_step(step: Step, shape: Shape, scratch_slot: int) -> list[Ints]:
    """Padding is tiles with no tokens, and token 0 at position 0 of the scratch slot."""
    *by_token, slots = (_pad(array, shape.tokens) for array in step.by_token)
    slots[len(step.slots) :] = scratch_slot
    return [*by_token, slots, *map(_pad, step.tiles, shape.tile_counts), _pad(step.kept, shape.kept)]


def _pad(array: Ints, length: int) -> Ints:
    padded = np.zeros((length, *array.shape[1:]), np.int32)
    padded[: len(array)] = array
    return padded
