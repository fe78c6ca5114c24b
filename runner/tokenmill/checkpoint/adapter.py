"""What a PEFT adapter's config says, and whether it is a LoRA that can be merged into the weights."""

from pathlib import Path
from typing import Any

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_UNMERGEABLE = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters",
    "trainable_token_indices", "alora_invocation_tokens", "arrow_config",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # so the adapter alone is not the difference


def read_adapter_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE)
    if not config:
        raise InvalidJob(f"engine.adapter: {folder} has no {CONFIG_FILE}")
    faults = [
        *([f"its peft_type is {config.get('peft_type')}"] if config.get("peft_type") != "LORA" else []),
        *(f"it sets {key}" for key in _UNMERGEABLE if config.get(key)),
        *(f"it began with {way}" for way in _CHANGES_THE_BASE if str(config.get("init_lora_weights")).startswith(way)),
    ]
    if faults:
        raise cannot_merge(faults[0])
    if not (folder / WEIGHTS_FILE).is_file():
        raise InvalidJob(f"engine.adapter: {folder} has no {WEIGHTS_FILE}. Pickled weights are never loaded")
    return config


def cannot_merge(reason: str) -> InvalidJob:
    return InvalidJob(
        f"engine.adapter cannot be merged, as {reason}. Merge it with PEFT's merge_and_unload, and name the result"
    )
