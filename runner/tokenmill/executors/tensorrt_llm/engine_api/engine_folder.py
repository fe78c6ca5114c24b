"""What an engine's config.json says of it."""

import enum
from dataclasses import dataclass

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.errors import InvalidJob


class Speculation(enum.Enum):
    """The values of `speculative_decoding_mode`."""

    NONE = 1
    EXTERNAL_DRAFT = 2
    MEDUSA = 4
    LOOKAHEAD = 8
    EXPLICIT_DRAFT = 16
    EAGLE = 32


@dataclass(frozen=True)
class BuiltEngine:
    """What was fixed when the engine was built."""

    release: str
    dtype: str
    quantization: str
    kv_quantization: str
    vocab_size: int
    tensor_parallel: int
    pipeline_parallel: int
    context_parallel: int
    gpus_per_node: int
    max_batch_size: int
    max_beam_width: int
    max_sequence_tokens: int
    max_batch_tokens: int
    max_input_tokens: int | None
    """None where prompts are packed, so that `max_input_len` does not bind and `max_batch_tokens` does."""
    pages_context: bool
    """Whether it has the paged context attention that prefix reuse and chunked prefill need."""
    returns_context_logits: bool
    tokens_per_block: int
    speculation: Speculation
    max_draft_tokens: int
    max_draft_depth: int | None
    max_draft_parents: int
    """Eagle's limit on the nodes with children in one layer of its tree."""

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel


def read_engine_folder(model: ModelFiles) -> BuiltEngine:
    try:
        built = _parse(model)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidJob(
            f"engine.model: {model.folder / 'config.json'} is not as trtllm-build writes it ({error!r}): build again"
        ) from error
    names = (f"rank{rank}.engine" for rank in range(built.world_size))
    if missing := [name for name in names if not (model.folder / name).is_file()]:
        raise InvalidJob(
            f"engine.model: {model.folder} is an engine for {built.world_size} GPU(s) but lacks {', '.join(missing)}. "
            "Copy all of trtllm-build's output folder, or build it again"
        )
    return built


def check_is_engine(model: ModelFiles) -> None:
    if "builder_config" in model.config:
        raise InvalidJob(
            f"engine.model: {model.folder} is an engine in the layout of 2023, which no current TensorRT-LLM loads. "
            "Build it again from its checkpoint with trtllm-build"
        )
    if "build_config" in model.config:
        return
    if model.is_tensorrt:
        raise InvalidJob(
            f"engine.model: {model.folder} is a converted checkpoint, not an engine. Build one from it with "
            f"trtllm-build --checkpoint_dir {model.folder} --output_dir ENGINE, and name that folder"
        )
    raise InvalidJob(
        f"engine.model: {model.folder} is a Hugging Face checkpoint, and the tensorrt backend loads engine folders. "
        "Make one with tokenmill build"
    )


def _parse(model: ModelFiles) -> BuiltEngine:
    network, build = model.config["pretrained_config"], model.config["build_config"]
    mapping, quantization, plugins = network["mapping"], network["quantization"], build["plugin_config"]
    if not (plugins["paged_kv_cache"] and plugins["remove_input_padding"]):
        raise InvalidJob(
            f"engine.model: {model.folder} cannot batch in flight. "
            "Build it again with --kv_cache_type paged --remove_input_padding enable"
        )
    speculation = Speculation(build.get("speculative_decoding_mode") or 1)
    return BuiltEngine(
        release=model.config["version"],
        dtype=network["dtype"],
        quantization=quantization["quant_algo"] or "none",
        kv_quantization=quantization["kv_cache_quant_algo"] or "none",
        vocab_size=network["vocab_size"],
        tensor_parallel=mapping["tp_size"],
        pipeline_parallel=mapping.get("pp_size", 1),
        context_parallel=mapping.get("cp_size", 1),
        gpus_per_node=mapping.get("gpus_per_node", 8),
        max_batch_size=build["max_batch_size"],
        max_beam_width=build["max_beam_width"],
        max_sequence_tokens=int(build["max_seq_len"]),
        max_batch_tokens=build["max_num_tokens"] or build["max_batch_size"] * build["max_input_len"],
        max_input_tokens=None if plugins["context_fmha"] else build["max_input_len"],
        pages_context=plugins["use_paged_context_fmha"],
        returns_context_logits=build.get("gather_context_logits", False),
        tokens_per_block=plugins["tokens_per_block"],
        speculation=speculation,
        max_draft_tokens=(network if speculation is Speculation.MEDUSA else build).get("max_draft_len", 0),
        max_draft_depth=network.get("num_medusa_heads") or network.get("num_eagle_layers"),
        max_draft_parents=network["max_non_leaves_per_layer"] if speculation is Speculation.EAGLE else 0,
    )
