"""What a PEFT adapter changes, and whether it is a LoRA that can be merged into the weights."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_UNMERGEABLE = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "target_parameters",
    "trainable_token_indices", "alora_invocation_tokens", "arrow_config",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # so the adapter alone is not the difference
_OTHER_TOWERS = re.compile(r"\b(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")
_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")
_MEETS_THE_RESIDUAL = re.compile(r"\.(q|k|v|o|qkv|gate|up|gate_up|down)_proj\.weight$")


class Change(NamedTuple):
    """To one weight."""

    shape: tuple[int, ...]
    keys: tuple[str, ...]
    """In the adapter's file: those of a LoRA's A and B, or that of a replacement, as `modules_to_save` makes."""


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


def read_changes(folder: Path) -> dict[str, Change]:
    """By the name of the language model's weight."""
    from safetensors import SafetensorError, safe_open

    is_transposed = read_adapter_config(folder).get("fan_in_fan_out")
    try:
        with safe_open(folder / WEIGHTS_FILE, "np") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118 (no mapping)
    except (OSError, SafetensorError) as error:
        raise InvalidJob(f"engine.adapter: {folder / WEIGHTS_FILE} cannot be read: {error}") from None
    changes = {}
    for key in (key for key in shapes if not _OTHER_TOWERS.search(key)):
        module, _, kind = key.partition(".lora_")
        name, (down, up) = module.removeprefix("base_model.model."), (f"{module}.lora_{x}.weight" for x in "AB")
        if not kind:
            changes[name.replace(".base_layer.", ".")] = Change(shapes[key], (key,))
        elif key in (down, up) and down in shapes and up in shapes:
            shape = shapes[up][:1] + shapes[down][1:]
            changes[f"{name}.weight"] = Change(shape[::-1] if is_transposed else shape, (down, up))
        else:
            raise cannot_merge(f"{name}.lora_{kind} is not half of a linear layer's LoRA")
    if not changes:
        raise cannot_merge("it holds nothing for the language model")
    return changes


def check_adapter(folder: Path, model_config: dict[str, Any]) -> None:
    """As far as the model's config tells, since its weights may not have been fetched."""
    width = model_config.get("hidden_size")
    num_layers = model_config.get("num_hidden_layers") or model_config.get("n_layer")
    for name, (shape, _) in read_changes(folder).items():
        if num_layers and (layer := _LAYER.search(name)) and int(layer[1]) >= num_layers:
            raise _made_for_another_model(name, shape, f"has only {num_layers} layers")
        if width and _MEETS_THE_RESIDUAL.search(name) and width not in shape:
            raise _made_for_another_model(name, shape, f"has a width of {width}")


def _made_for_another_model(name: str, shape: tuple[int, ...], difference: str) -> InvalidJob:
    return InvalidJob(
        f"engine.adapter changes {name} of {list(shape)}, but engine.model {difference}. "
        f"Name the model that it was trained on, which its {CONFIG_FILE} has as base_model_name_or_path"
    )


def cannot_merge(reason: str) -> InvalidJob:
    return InvalidJob(
        f"engine.adapter cannot be merged, as {reason}. Merge it with PEFT's merge_and_unload, and name the result"
    )
