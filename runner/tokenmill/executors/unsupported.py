"""An option that a backend cannot honour is refused before the model loads, never ignored."""

from collections.abc import Mapping

from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup

# TensorRT-LLM's `LLM` and vLLM's have the same names for these.
_RESERVED_ON_BOTH = {
    "model": "engine.model",
    "tokenizer": "engine.tokenizer",
    "dtype": "engine.dtype",
    "trust_remote_code": "engine.trust_remote_code",
    "load_format": "engine.weights",
    "tensor_parallel_size": "engine.tensor_parallel",
    "pipeline_parallel_size": "engine.pipeline_parallel",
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


def other_backends_settings(setup: Setup) -> dict[str, str]:
    """Reasons for `refuse`."""
    reasons = {
        f"{key}.{name}": f"it is for {' or '.join(backends)}"
        for key, section in (("engine", setup.engine), ("sampling", setup.sampling))
        for name in type(section).model_fields
        if (backends := section.backends_of(name)) and setup.engine.backend not in backends
    }
    if setup.engine.mode == "orchestrator" and setup.engine.backend != "tensorrt":
        reasons["engine.mode"] = "only TensorRT engine folders have an orchestrator"
    return reasons


def refuse_reserved_options(setup: Setup, reserved: Mapping[str, str | None]) -> None:
    """`reserved` has the library's arguments that `engine.options` must not hold, and our setting for each, if any."""
    reserved = {**_RESERVED_ON_BOTH, **reserved}
    for option in setup.engine.options.keys() & reserved.keys():
        remedy = f"set {reserved[option]} instead" if reserved[option] else "tokenmill sets it"
        raise InvalidJob(f"engine.options.{option}: {remedy}")


def require_tokenizers_eos(setup: Setup) -> None:
    """For a library whose grammars know only the tokenizer's own EOS."""
    if setup.sampling.is_constrained and (eos_id := load_tokenizer(setup.model).eos_id) not in setup.model.eos_ids:
        ending = f"on {setup.engine.backend} a constrained answer ends with the tokenizer's EOS, {eos_id}"
        raise InvalidJob(f"engine.eos_ids: {ending}: add it")


def _is_used(setup: Setup, key: str) -> bool:
    section, name = key.split(".")
    return (setup.sampling if section == "sampling" else setup.engine).uses(name)
