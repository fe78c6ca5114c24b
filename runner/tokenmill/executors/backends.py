"""The backends, which of them `auto` means, and the checks that they share."""

import importlib
import os
import pkgutil
import sys
from typing import Any, cast

from tokenmill.errors import InvalidJob
from tokenmill.executors import vllm
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import Backend, Blueprint, Executor, Setup
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.executors.unsupported import other_backends_settings, refuse

BACKENDS = {
    "builtin": "builtin",
    "tensorrt": "tensorrt_llm.engine_api",
    "trtllm": "tensorrt_llm.llm_api",
    "vllm": "vllm",
}
"""Each backend's package, under `tokenmill.executors`."""


def choose_backend(setup: Setup) -> tuple[str, str]:
    """The backend's name, and why it was chosen."""
    if setup.engine.backend != "auto":
        return setup.engine.backend, "the job names it"
    if setup.model.is_tensorrt:
        return "tensorrt", "the model is a TensorRT engine folder"
    (first, *others), reason = _candidates(setup)
    if others and (refusal := _refusal(setup, first)):
        for other in others:
            if not _refusal(setup, other):
                keys = ", ".join(line.partition(":")[0] for line in refusal.splitlines())
                return other, f"{first} cannot honour {keys}"
    return first, reason


def _candidates(setup: Setup) -> tuple[list[str], str]:
    """The backends for a checkpoint, best first, and why that one is first."""
    others = ["builtin"] + ["vllm"] * vllm.is_installed()
    if setup.gpu_capability is None:
        return others, "the model is a checkpoint and runs on the CPU"
    if (installation := find_installation()) is None:
        return others, "the model is a checkpoint and TensorRT-LLM is not installed"
    if not any(map(installation.knows, setup.model.config.get("architectures") or ())):
        # It stays a last resort, as it gives a few checkpoints another architecture when it reads their config.
        return [*others, "trtllm"], f"TensorRT-LLM {installation.release} does not know the model's architecture"
    return ["trtllm", *others], "the model is a checkpoint, and TensorRT-LLM and a GPU are present"


def get_backend(name: str) -> Backend:
    if name in BACKENDS:
        return cast(Backend, importlib.import_module(f"tokenmill.executors.{BACKENDS[name]}"))
    return CustomBackend(name)


def inspect_with(setup: Setup, backend: str) -> tuple[Setup, Blueprint]:
    """A refusal ends with the backends that accept the job. No backend names another, as that may refuse it too."""
    try:
        return _inspect(setup, backend)
    except InvalidJob as error:
        ways_out = [_way_out(other) for other in BACKENDS if backend in BACKENDS and _accepts(setup, other)]
        raise InvalidJob("\n".join([str(error), *ways_out])) from None


def _accepts(setup: Setup, backend: str) -> bool:
    lacks_gpu = backend in ("tensorrt", "trtllm") and setup.gpu_capability is None
    return not lacks_gpu and not _refusal(setup, backend)


def _way_out(backend: str) -> str:
    if backend == "builtin":
        return "engine.backend: builtin accepts this job"
    library, is_installed = (
        ("vLLM", vllm.is_installed()) if backend == "vllm" else ("TensorRT-LLM", find_installation())
    )
    needs = f"a {library} that knows the model" + ("" if is_installed else ", and none is installed here")
    return f"engine.backend: {backend} accepts these settings. It needs {needs}"


def _inspect(setup: Setup, backend: str) -> tuple[Setup, Blueprint]:
    setup = with_backend(setup, backend)
    return setup, get_backend(backend).inspect(setup)


def with_backend(setup: Setup, backend: str) -> Setup:
    """Makes the checks that all our backends share. `Backend.inspect` makes the rest."""
    setup = setup.model_copy(update={"engine": setup.engine.model_copy(update={"backend": backend})})
    if backend in BACKENDS:
        _check_model_kind(setup)
        _check_stops(setup)
        refuse(setup, other_backends_settings(setup))
    return setup


def _refusal(setup: Setup, backend: str) -> str | None:
    try:
        _inspect(setup, backend)
    except InvalidJob as error:
        return str(error)
    return None


def _check_model_kind(setup: Setup) -> None:
    if setup.engine.backend == "tensorrt":
        from tokenmill.executors.tensorrt_llm.engine_api.engine_folder import check_is_engine

        check_is_engine(setup.model)
    elif setup.model.is_tensorrt:
        raise InvalidJob(
            f"engine.model: {setup.model.folder} was written by TensorRT-LLM's tools, but the {setup.engine.backend} "
            "backend loads Hugging Face checkpoints. Name the checkpoint"
        )


def _check_stops(setup: Setup) -> None:
    model, sampling = setup.model, setup.sampling
    only_scores = sampling.max_tokens == 0 and "max_tokens" not in sampling.columns
    always_ignores_eos = sampling.ignore_eos and "ignore_eos" not in sampling.columns
    if not (model.eos_ids or only_scores or always_ignores_eos):
        raise InvalidJob(
            f"{model.folder} names no EOS id, so no answer would ever end before max_tokens. Set engine.tokenizer to "
            "the checkpoint that the model came from, or engine.eos_ids, or sampling.ignore_eos: true"
        )
    for option in ("stop", "json_schema", "regex", "choices"):
        if sampling.uses(option) and model.tokenizer_folder is None:
            raise InvalidJob(f"sampling.{option} needs a tokenizer, and {model.folder} has none: set engine.tokenizer")


class CustomBackend:
    """Builds `Class(setup)`. The class may describe itself with a static `inspect(setup) -> Blueprint`."""

    def __init__(self, name: str) -> None:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that a file there shadows no library
        try:
            self._executor_class: Any = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidJob(
                f"engine.backend: cannot import {name} ({error}). Is it in the working directory or on PYTHONPATH?"
            ) from error

    def inspect(self, setup: Setup) -> Blueprint:
        if hasattr(self._executor_class, "inspect"):
            blueprint: Blueprint = self._executor_class.inspect(setup)
            return blueprint
        world_size = setup.engine.tensor_parallel * setup.engine.pipeline_parallel
        return Blueprint(checkpoint_limits(setup), world_size, "leader" if world_size > 1 else "single")

    def load(self, setup: Setup) -> Executor:
        executor: Executor = self._executor_class(setup)
        return executor
