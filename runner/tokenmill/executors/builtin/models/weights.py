"""Where a model's parameters come from. Only the part that is asked for is read."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.kernels.operands import FP8

ALL = slice(None)


@dataclass(frozen=True)
class Weight:
    values: Tensor
    scales: Tensor | None = None
    """Where `values` is in FP8: the float32 [row, 1] that it is to be multiplied by."""

    def to_float(self) -> Tensor:
        return self.values.float() if self.scales is None else self.values.float() * self.scales


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = (ALL,)) -> Weight: ...


class CheckpointWeights:
    """A folder of safetensors, in a float type or in FP8 with a scale for each tensor or each row."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._files: dict[str, Any] = {}
        indexed = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
        for path in [folder / name for name in indexed] or sorted(folder.glob("*.safetensors")):
            try:
                file: Any = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise InvalidJob(f"{path} cannot be read: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = (ALL,)) -> Weight:
        stored = self._file_with(name).get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise InvalidJob(f"{self._folder}: {name} is {stored.get_shape()}, but config.json implies {list(shape)}")
        if stored.get_dtype() not in ("F64", "F32", "F16", "BF16", "F8_E4M3"):
            raise InvalidJob(f"{self._folder}: {name} is in {stored.get_dtype()}, which builtin cannot read")
        values = stored[part].to(self._device, copy=True)  # a view would keep the whole file mapped
        if values.dtype != FP8:
            return Weight(values)
        scales = self._file_with(f"{name}_scale").get_tensor(f"{name}_scale")
        if scales.shape not in ((), (1,), (1, 1), shape[:1], (shape[0], 1)):
            raise InvalidJob(f"{self._folder}: {name}_scale has neither one value nor one for each output channel")
        return Weight(values, scales.float().reshape(-1, 1).expand(shape[0], 1)[part[0]].to(self._device))

    def _file_with(self, name: str) -> Any:
        if name not in self._files:
            raise InvalidJob(f"{self._folder} has no weight {name}, which its config.json calls for")
        return self._files[name]


class RandomWeights:
    """As transformers initialises them, and the same however they are sharded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = (ALL,)) -> Weight:
        if "norm" in name:
            return Weight(torch.ones(shape, device=self._device)[part])
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return Weight(torch.empty(shape, device=self._device).normal_(std=0.02, generator=generator)[part])
