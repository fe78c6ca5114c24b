"""A PEFT LoRA, as what it adds to each of the model's weights."""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokenmill.checkpoint.adapter import WEIGHTS_FILE, cannot_merge, read_adapter_config
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.families import common_name

_OTHER_TOWERS = re.compile(r"\b(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._config = read_adapter_config(folder)
        try:
            tensors = load_file(folder / WEIGHTS_FILE)
        except (OSError, SafetensorError) as error:
            raise InvalidJob(f"engine.adapter: {folder / WEIGHTS_FILE} cannot be read: {error}") from None
        tensors = {
            key.removeprefix("base_model.model."): tensor
            for key, tensor in tensors.items()
            if not _OTHER_TOWERS.search(key)
        }
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        self._replacements: dict[str, Tensor] = {}  # of `modules_to_save`, and trained biases
        for key, tensor in tensors.items():
            module, _, kind = key.partition(".lora_")
            if not kind:
                self._replacements[common_name(key.replace(".base_layer.", "."))] = tensor
            elif kind not in ("A.weight", "B.weight") or any(f"{module}.lora_{x}.weight" not in tensors for x in "AB"):
                raise cannot_merge(f"{key} is not half of a linear layer's LoRA")
            elif kind == "A.weight":
                up = tensors[f"{module}.lora_B.weight"].float() * self._scaling(module, len(tensor))
                factors = (tensor.T.float(), up.T) if self._config.get("fan_in_fan_out") else (up, tensor.float())
                self._factors[common_name(f"{module}.weight")] = factors
        self.names = self._factors.keys() | self._replacements.keys()
        if not self.names:
            raise cannot_merge("it holds nothing for the language model")

    def check(self, shape_of: Callable[[str], tuple[int, ...] | None]) -> None:
        """No part of it may go unused."""
        shapes = {name: (len(left), right.shape[1]) for name, (left, right) in self._factors.items()}
        for name, shape in [*shapes.items(), *((name, tuple(new.shape)) for name, new in self._replacements.items())]:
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
