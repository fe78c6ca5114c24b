"""A PEFT LoRA, as what it adds to each of the model's weights."""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from tokenmill.checkpoint.adapter import WEIGHTS_FILE, cannot_merge, read_adapter_config, read_changes
from tokenmill.executors.builtin.models.families import common_name


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._config, changes = read_adapter_config(folder), read_changes(folder)
        self._shapes = {common_name(name): change.shape for name, change in changes.items()}
        self.names = self._shapes.keys()
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        self._replacements: dict[str, Tensor] = {}
        tensors = load_file(folder / WEIGHTS_FILE)
        for name, change in changes.items():
            if len(change.keys) == 1:
                self._replacements[common_name(name)] = tensors[change.keys[0]]
                continue
            down, up = (tensors[key].float() for key in change.keys)
            up = up * self._scaling(name.removesuffix(".weight"), len(down))
            self._factors[common_name(name)] = (down.T, up.T) if self._config.get("fan_in_fan_out") else (up, down)

    def check(self, shape_of: Callable[[str], tuple[int, ...] | None]) -> None:
        """No part of it may go unused."""
        for name, shape in self._shapes.items():
            if shape_of(name) != shape:
                raise cannot_merge(
                    f"it changes {name} of {list(shape)}, and engine.model has no such weight of its own"
                )

    def merged(self, name: str, values: Tensor, part: tuple[slice, ...] = (slice(None), slice(None))) -> Tensor:
        """What becomes of that part of a weight, in float32."""
        if name in self._replacements:
            values = self._replacements[name][part[: values.dim()]].to(values)
        if name in self._factors:
            left, right = self._factors[name]
            values = values.addmm(left[part[0]].to(values), right[:, part[1]].to(values))
        return values

    def _scaling(self, module: str, rank: int) -> float:
        alphas = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in alphas if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(
            next(own, self._config.get("lora_alpha", 8)) / (rank**0.5 if self._config.get("use_rslora") else rank)
        )
