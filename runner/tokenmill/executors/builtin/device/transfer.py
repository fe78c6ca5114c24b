"""Copies between host and device that never make the host wait for the step in flight."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a second kernel for any pointer that is less aligned


def staging(num_bytes: int, device: torch.device) -> Tensor:
    """Host memory to upload from. torch does not hand out a pinned block again until the copy from it is done."""
    return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")


class Staged:
    """Arrays packed for one copy. Arrays of the same sizes land in the same places."""

    def __init__(self, arrays: Sequence[NDArray[Any]], device: torch.device) -> None:
        *starts, size = accumulate((-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays), initial=0)
        self._placed, self._device, self._bytes = list(zip(arrays, starts, strict=True)), device, staging(size, device)
        memory = self._bytes.numpy()
        for array, start in self._placed:
            np.ndarray(array.shape, array.dtype, memory, start)[...] = array

    def send(self, buffer: Tensor | None = None) -> Tensor:
        if buffer is None:
            return self._bytes.to(self._device, non_blocking=True)
        return buffer[: self._bytes.numel()].copy_(self._bytes, non_blocking=True)

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The arrays, in the buffer that they were sent to."""
        return [
            buffer[start : start + array.nbytes].view(_torch_dtype(array.dtype)).view(array.shape)
            for array, start in self._placed
        ]


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    staged = Staged(arrays, device)
    return staged.views(staged.send())


def upload_aside(array: NDArray[Any], device: torch.device) -> Tensor:
    """A large array, on a stream of its own so that it arrives while the step runs.

    It is fastest from `staging`, where it must stay unchanged until a later `Download` has arrived.
    """
    if device.type != "cuda":
        return torch.from_numpy(array)
    stream, side_stream = torch.cuda.current_stream(device), _side_stream(device)
    with torch.cuda.stream(side_stream):
        arrived = torch.from_numpy(array).to(device, non_blocking=True)
    stream.wait_stream(side_stream)
    arrived.record_stream(stream)
    return arrived


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """numpy takes microseconds to name a type."""
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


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
