"""A job's settings held against what its engine was built for."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Limits, Setup
from tokenmill.executors.tensorrt_llm.engine_api.engine_folder import BuiltEngine, Speculation
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.executors.tensorrt_llm.samplers import Sampler, unhonoured_options
from tokenmill.executors.unsupported import refuse
from tokenmill.job.engine import Eagle, Engine, Paths

MAX_DRAFT_CHOICES = 16  # of a node; TensorRT-LLM packs each into four bits
DEFAULT_EAGLE_PATHS, DEFAULT_EAGLE_DEPTH, DEFAULT_EAGLE_PARENTS = 63, 4, 10


@dataclass(frozen=True)
class RuntimeSettings:
    mode: Literal["orchestrator", "leader"]
    prefix_reuse: bool
    chunked_prefill: bool
    limits: Limits


def resolve_settings(setup: Setup, built: BuiltEngine) -> RuntimeSettings:
    engine = setup.engine
    can_page = built.pages_context and (setup.gpu_capability is None or setup.gpu_capability >= (8, 0))
    obstacles = {}
    if not can_page:
        need = (
            "a GPU of compute capability 8" if built.pages_context else "trtllm-build --use_paged_context_fmha enable"
        )
        obstacles = dict.fromkeys(("prefix_reuse", "chunked_prefill"), f"it needs {need}")
    elif built.returns_context_logits:
        obstacles = {"prefix_reuse": "the engine was built with --gather_context_logits"}
    refuse(setup, {f"engine.{name}": reason for name, reason in obstacles.items() if getattr(engine, name)})
    prefix_reuse = engine.prefix_reuse is not False and "prefix_reuse" not in obstacles
    chunked_prefill = engine.chunked_prefill is not False and can_page

    # Every step reserves room for its drafts, and max_tokens would be lowered for them without a word.
    room = built.max_sequence_tokens - built.max_draft_tokens
    context = min(engine.max_sequence_tokens or room, room)
    unchunked = built.max_input_tokens or engine.max_batch_tokens or built.max_batch_tokens
    max_prompt = context - 1 if chunked_prefill else min(context - 1, unchunked)
    if engine.scheduler_policy == "max_utilization" and max_prompt < context - 1 and needs_stream(setup):
        reason = "without chunked prefill it cannot stream, which stop strings, stop sequences and time-outs also do"
        refuse(setup, {"engine.scheduler_policy": reason})
    batch_size = (engine.max_batch_size or built.max_batch_size) * built.pipeline_parallel
    limits = Limits(built.vocab_size, max_prompt, context, batch_size)
    return RuntimeSettings(_choose_mode(setup, built), prefix_reuse, chunked_prefill, limits)


def needs_stream(setup: Setup) -> bool:
    """Whether tokens must be seen as they come: by the user, or by `CallExecutor` for its stops and its clock."""
    return setup.streaming or any(map(setup.sampling.uses, ("stop", "stop_sequences", "timeout_seconds")))


def _choose_mode(setup: Setup, built: BuiltEngine) -> Literal["orchestrator", "leader"]:
    if setup.num_nodes > 1:
        if setup.engine.mode == "orchestrator":
            refuse(setup, {"engine.mode": f"the engine spans {setup.num_nodes} nodes, and an orchestrator only one"})
        return "leader"
    if setup.engine.mode == "auto":
        return "orchestrator" if built.world_size > 1 else "leader"
    return setup.engine.mode


def check_job(setup: Setup, built: BuiltEngine) -> None:
    check_has_engines()
    is_speculative = built.speculation not in (Speculation.NONE, Speculation.EXTERNAL_DRAFT)
    reasons = sampling_faults(setup, is_speculative=is_speculative)
    if setup.sampling.beam_width > built.max_beam_width:
        reasons["sampling.beam_width"] = f"the engine was built with --max_beam_width {built.max_beam_width}"
    refuse(setup, reasons | _contradictions(setup.engine, built))
    _check_speculation(setup, built)


def sampling_faults(setup: Setup, *, is_speculative: bool) -> dict[str, str]:
    evicts = setup.engine.scheduler_policy == "max_utilization"
    return unhonoured_options(setup.sampling, Sampler.CPP, is_speculative=is_speculative, evicts=evicts)


def check_has_engines() -> None:
    if (installation := find_installation()) and not installation.has_engines:
        raise InvalidJob(
            f"TensorRT-LLM {installation.release} has no engines: 1.3.0rc15 is the last release with them. "
            "Install one that has, or run the Hugging Face checkpoint itself, on the trtllm backend"
        )


def _contradictions(engine: Engine, built: BuiltEngine) -> dict[str, str]:
    """A setting that agrees with the engine is welcome, so that profiles can be shared among backends."""
    facts = {
        "dtype": (engine.dtype == built.dtype, built.dtype),
        "quantization": ("FP8" in built.quantization, built.quantization),
        "kv_dtype": (built.kv_quantization == "FP8" and engine.kv_dtype == "fp8", built.kv_quantization),
        "tensor_parallel": (engine.tensor_parallel == built.tensor_parallel, built.tensor_parallel),
        "pipeline_parallel": (engine.pipeline_parallel == built.pipeline_parallel, built.pipeline_parallel),
    }
    for name in ("max_batch_size", "max_batch_tokens", "max_sequence_tokens"):
        facts[name] = ((getattr(engine, name) or 0) <= getattr(built, name), f"at most {getattr(built, name)}")
    reasons = {
        f"engine.{name}": f"the engine was built for {fact}: remove the setting, or build again"
        for name, (agrees, fact) in facts.items()
        if not agrees
    }
    if engine.device == "cpu":
        reasons["engine.device"] = "engines run only on GPUs"
    if (engine.max_batch_tokens or built.tokens_per_block) < built.tokens_per_block:
        reasons["engine.max_batch_tokens"] = f"a pass must hold one block of {built.tokens_per_block} tokens"
    return reasons


def _check_speculation(setup: Setup, built: BuiltEngine) -> None:
    """TensorRT-LLM would drop the settings of another mode with only a warning."""
    engine = setup.engine
    modes = {"medusa_choices": Speculation.MEDUSA, "eagle": Speculation.EAGLE, "lookahead": Speculation.LOOKAHEAD}
    for name, mode in modes.items():
        if mode is not built.speculation:
            reason = f"the engine was not built with --speculative_decoding_mode for {mode.name.title()}"
            refuse(setup, {f"engine.{name}": reason})
        elif getattr(engine, name) is None and mode is not Speculation.EAGLE:
            raise InvalidJob(f"engine.{name} is needed: {setup.model.folder} is a {mode.name.title()} engine")
    if engine.medusa_choices:
        _check_tree("engine.medusa_choices", engine.medusa_choices, built)
    if built.speculation is Speculation.EAGLE:
        _check_eagle(engine.eagle or Eagle(), built)
    if engine.lookahead and engine.lookahead.num_draft_tokens > built.max_draft_tokens:
        raise InvalidJob(
            f"engine.lookahead drafts {engine.lookahead.num_draft_tokens} tokens, "
            f"but the engine was built with --max_draft_len {built.max_draft_tokens}"
        )


def _check_eagle(eagle: Eagle, built: BuiltEngine) -> None:
    """With a fixed tree of the wrong shape the engine would load, and then fail every forward pass."""
    depth, max_parents = built.max_draft_depth, built.max_draft_parents
    if eagle.dynamic_top_k:
        if eagle.dynamic_top_k > (most := min(max_parents, built.max_draft_tokens)):
            raise InvalidJob(f"engine.eagle.dynamic_top_k: the engine was built for at most {most}")
    elif eagle.choices:
        key = "engine.eagle.choices"
        _check_tree(key, eagle.choices, built)
        parents_by_layer = Counter(len(parent) for parent in {path[:-1] for path in eagle.choices})
        if len(parents_by_layer) != depth:
            raise InvalidJob(f"{key}: the tree has a depth of {len(parents_by_layer)}, and needs exactly {depth}")
        if (most := max(parents_by_layer.values())) > max_parents:
            raise InvalidJob(f"{key}: {most} nodes of one layer have children, and the engine allows {max_parents}")
    elif (
        depth != DEFAULT_EAGLE_DEPTH
        or built.max_draft_tokens < DEFAULT_EAGLE_PATHS
        or max_parents < DEFAULT_EAGLE_PARENTS
    ):
        raise InvalidJob(
            "engine.eagle is needed, with choices or dynamic_top_k: TensorRT-LLM's own tree does not fit an engine "
            f"of {depth} layers, {built.max_draft_tokens} draft tokens and {max_parents} non-leaves a layer"
        )


def _check_tree(key: str, paths: Paths, built: BuiltEngine) -> None:
    if len(paths) > built.max_draft_tokens:
        raise InvalidJob(f"{key} has {len(paths)} paths, but the engine drafts {built.max_draft_tokens} tokens")
    for path in paths:
        if built.max_draft_depth and len(path) > built.max_draft_depth:
            raise InvalidJob(f"{key}: {list(path)} is deeper than the engine's {built.max_draft_depth} draft heads")
        if max(path) >= MAX_DRAFT_CHOICES:
            raise InvalidJob(f"{key}: {list(path)} goes beyond a head's best {MAX_DRAFT_CHOICES} tokens")


def find_executor_worker(engine: Engine) -> Path:
    """Spawning a program that is not there would abort the MPI world, with no exception to catch."""
    installation = find_installation()
    assert installation is not None
    path = engine.executor_worker or installation.executor_worker
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise InvalidJob(
            f"orchestrator mode starts {path}, which is not an executable file. "
            "Set engine.executor_worker to TensorRT-LLM's executorWorker, or engine.mode: leader, which needs none"
        )
    return path
