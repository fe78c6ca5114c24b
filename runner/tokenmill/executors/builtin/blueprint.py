"""What can be told, and refused, from a checkpoint's config alone."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidJob
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Blueprint, Setup
from tokenmill.model.files import read_json

_LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Precision:
    quantizes: bool
    """The job asks for FP8 products, whatever the checkpoint holds."""
    fp8_checkpoint: bool
    fp8_kv: bool

    @property
    def uses_fp8(self) -> bool:
        return self.quantizes or self.fp8_checkpoint or self.fp8_kv


def inspect(setup: Setup) -> Blueprint:
    if importlib.util.find_spec("torch") is None:
        raise InvalidJob('the builtin backend needs torch: pip install "tokenmill[builtin]"')
    precision_of(setup)
    size = setup.engine.tensor_parallel
    return Blueprint(checkpoint_limits(setup, MAX_BATCH_SIZE), size, "leader" if size > 1 else "single")


def is_llama(config: dict[str, Any]) -> bool:
    return config.get("model_type") in _LLAMA_FAMILY and config.get("hidden_act", "silu") == "silu"


def precision_of(setup: Setup) -> Precision:
    read_json(setup.model.folder / "hf_quant_config.json")
    return Precision(setup.engine.quantization == "fp8", False, setup.engine.kv_dtype == "fp8")
