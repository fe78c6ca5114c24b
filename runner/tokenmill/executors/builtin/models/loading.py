"""Chooses the network for a checkpoint, and its precision."""

import torch
import transformers

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.architectures import is_llama
from tokenmill.executors.builtin.models.llama_loader import LlamaLoader
from tokenmill.executors.builtin.models.model import Model
from tokenmill.executors.builtin.models.precision import precision_of
from tokenmill.executors.builtin.models.shard import Shard
from tokenmill.executors.builtin.models.weights import CheckpointWeights, RandomWeights
from tokenmill.executors.protocol import Setup


def load_model(setup: Setup, shard: Shard, context: int) -> Model:
    engine, folder, device = setup.engine, setup.model.folder, shard.device
    dtype, precision = _dtype(setup, device), precision_of(setup)
    if device.type == "cuda" and precision.uses_fp8 and torch.cuda.get_device_capability(device) < (8, 9):
        raise InvalidJob(f"FP8 needs an Ada, Hopper or newer GPU, and this is a {torch.cuda.get_device_name(device)}")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each release has its own kinds for a config that it rejects
        version = transformers.__version__
        raise InvalidJob(f"transformers {version} cannot use {folder / 'config.json'}: {error}") from None
    if not is_llama(setup.model.config):
        from tokenmill.executors.builtin.models.adapted import load_adapted

        return load_adapted(config, None if engine.weights == "random" else folder, dtype, device)
    weights = RandomWeights(device) if engine.weights == "random" else CheckpointWeights(folder, device)
    return LlamaLoader(config, weights, shard, dtype, precision).load(context)


def _dtype(setup: Setup, device: torch.device) -> torch.dtype:
    name: str = setup.engine.dtype
    if name == "auto" and device.type == "cpu":
        name = "float32"
    elif name == "auto":
        stated = setup.model.config.get("dtype") or setup.model.config.get("torch_dtype")
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        name = (
            "float16" if (stated == "float16" and not precision_of(setup).uses_fp8) or not has_bfloat16 else "bfloat16"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype
