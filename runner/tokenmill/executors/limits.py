"""The limits and the dtype of a Hugging Face checkpoint, read from its config."""

import json

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Limits, Setup

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def checkpoint_limits(setup: Setup, default_batch_size: int = 256) -> Limits:
    path = setup.model.folder / "config.json"
    config = setup.model.config.get("text_config", setup.model.config)
    context = setup.engine.max_sequence_tokens or next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    if "vocab_size" not in config:
        raise InvalidJob(f"engine.model: {path} states no vocab_size")
    if context is None:
        raise InvalidJob(f"engine.model: {path} states no context length: set engine.max_sequence_tokens")
    return Limits(config["vocab_size"], context - 1, context, setup.engine.max_batch_size or default_batch_size)


def checkpoint_dtype(setup: Setup) -> str:
    """`engine.dtype`, with `auto` spelt out. bfloat16 needs compute capability 8."""
    if setup.engine.dtype != "auto":
        return setup.engine.dtype
    if setup.gpu_capability is None:
        return "float32"
    return "float16" if stored_dtype(setup.model) == "float16" or setup.gpu_capability < (8, 0) else "bfloat16"


def stored_dtype(model: ModelFiles) -> str | None:
    configs = (model.config, model.config.get("text_config") or {})
    return next(filter(None, (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))), None)


def is_fp8(model: ModelFiles) -> bool:
    modelopt = model.folder / "hf_quant_config.json"
    description = modelopt.read_text() if modelopt.is_file() else json.dumps(model.config.get("quantization_config"))
    return "fp8" in description.lower() or "float-quantized" in description
