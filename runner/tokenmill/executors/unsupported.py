"""An option that a backend cannot honour is refused before the model loads, never ignored."""

from collections.abc import Mapping

from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup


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
        f"{key}.{name}": f"it is for {' or '.join(backends)}"
        for key, section in (("engine", setup.engine), ("sampling", setup.sampling))
        for name in type(section).model_fields
        if (backends := section.backends_of(name)) and setup.engine.backend not in backends
    }
    if setup.engine.mode == "orchestrator" and setup.engine.backend != "tensorrt":
        reasons["engine.mode"] = "only TensorRT engine folders have an orchestrator"
    refuse(setup, reasons)


def _is_used(setup: Setup, key: str) -> bool:
    section, name = key.split(".")
    return (setup.sampling if section == "sampling" else setup.engine).uses(name)
