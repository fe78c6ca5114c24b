"""Copies between host and device that never make the host wait for the step in flight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a second kernel for any pointer that is less aligned


def upload(arrays: Sequence[NDArray[Any]], device: torch.device, buffer: Tensor | None = None) -> list[Tensor]:
    """One copy for all arrays, into `buffer` if there is one: arrays of the same sizes land in the same places."""
    starts = np.cumsum([0] + [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]).tolist()
    # torch does not hand out a pinned block again until the copy from it is done.
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    for array, start in zip(arrays, starts, strict=False):
        np.ndarray(array.shape, array.dtype, staged.numpy(), start)[...] = array
    if buffer is None:
        buffer = staged.to(device, non_blocking=True)
    else:
        buffer[: len(staged)].copy_(staged, non_blocking=True)
    return [
        buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def wait(self) -> list[NDArray[Any]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
