"""An option that a backend cannot honour is refused before the model loads, never ignored."""

from collections.abc import Mapping

from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine

# The engine settings that only some backends have.
SETTING_BACKENDS = {
    "weights": ("builtin", "trtllm"),
    "gpu_memory_gb": ("builtin",),
    "pipeline_parallel": ("tensorrt", "trtllm"),
    "expert_parallel": ("trtllm",),
    "options": ("trtllm",),
    "multi_block_mode": ("tensorrt",),
    "executor_worker": ("tensorrt",),
    "medusa_choices": ("tensorrt",),
    "eagle": ("tensorrt",),
    "lookahead": ("tensorrt",),
}


def refuse(setup: Setup, reasons: Mapping[str, str]) -> None:
    """Raise `InvalidJob` if the job uses any of these keys, such as `sampling.top_logprobs` or `engine.dtype`.

    A key is used when it differs from its default or comes from a column. Its reason says why not, or what to do.
    """
    faults = [
        f"{key}: the {setup.engine.backend} backend cannot honour this; {reason}"
        for key, reason in reasons.items()
        if _is_used(setup, key)
    ]
    if faults:
        raise InvalidJob("\n".join(faults))


def refuse_other_backends_settings(setup: Setup) -> None:
    reasons = {
        f"engine.{setting}": f"remove it, or set engine.backend to {' or '.join(backends)}"
        for setting, backends in SETTING_BACKENDS.items()
        if setup.engine.backend not in backends
    }
    if setup.engine.mode == "orchestrator" and setup.engine.backend != "tensorrt":
        reasons["engine.mode"] = "only TensorRT engine folders have an orchestrator"
    refuse(setup, reasons)


def _is_used(setup: Setup, key: str) -> bool:
    section, name = key.split(".")
    if section == "sampling":
        return setup.sampling.uses(name)
    return bool(getattr(setup.engine, name) != Engine.model_fields[name].get_default(call_default_factory=True))
