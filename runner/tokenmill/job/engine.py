"""Which model runs, and on what."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tokenmill.job.sampling import TokenId
from tokenmill.job.section import Effect, OneOrMore, Only, Section

Paths = tuple[Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)], ...]


def _check_tree(paths: Paths) -> Paths:
    nodes = {(), *paths}
    if len(nodes) <= len(paths):
        raise ValueError("a path is listed twice")
    for path in paths:
        if path[:-1] not in nodes:
            raise ValueError(f"this is no tree: {list(path)} is listed, but its parent {list(path[:-1])} is not")
    return paths


DraftTree = Annotated[Paths, Field(min_length=1), AfterValidator(_check_tree)]


class Eagle(Section):
    """The draft tree of an Eagle engine: a fixed one, or one grown at each step."""

    choices: DraftTree | None = None
    """A fixed tree, written like `medusa_choices`. By default, TensorRT-LLM's."""
    dynamic_top_k: PositiveInt | None = None
    """Grow the tree from this many of the likeliest drafts of each node."""

    @model_validator(mode="after")
    def _refuse_both(self) -> "Eagle":
        if self.choices and self.dynamic_top_k:
            raise ValueError("give choices or dynamic_top_k, not both")
        return self


class Lookahead(Section):
    """How far a Lookahead engine guesses."""

    window_size: PositiveInt
    """Positions guessed at each step."""
    ngram_size: PositiveInt
    """The length of a guessed run of tokens."""
    verification_set_size: NonNegativeInt
    """Guessed runs checked at each step."""

    @property
    def num_draft_tokens(self) -> int:
        """What `trtllm-build --max_draft_len` must be at least."""
        return (self.ngram_size > 1) * (self.ngram_size - 2) + (self.window_size - 1 + self.verification_set_size) * (
            self.ngram_size - 1
        )

    @model_validator(mode="after")
    def _refuse_guesses_of_no_length(self) -> "Lookahead":
        if self.ngram_size == 1 and (self.window_size, self.verification_set_size) != (1, 0):
            raise ValueError("ngram_size: 1 needs window_size: 1 and verification_set_size: 0")
        return self


class Engine(Section):
    """The model and its backend. A limit left unset is chosen by the backend."""

    model: Annotated[str, Effect.RESOLVED] = Field(min_length=1)
    """A hub id, a checkpoint folder or a TensorRT engine folder."""
    revision: Annotated[str | None, Effect.RESOLVED] = None
    """The hub branch, tag or commit."""
    adapter: Annotated[str | None, Effect.RESOLVED, Only("builtin")] = None
    """A hub id or folder with a PEFT LoRA, which is merged into the weights at load."""
    tokenizer: Annotated[str | None, Effect.RESOLVED] = None
    """A hub id or folder with the tokenizer and the EOS ids, where the model has none of its own."""
    eos_ids: Annotated[OneOrMore[TokenId] | None, Effect.RESOLVED] = None
    """The ids that end an answer, in place of the model's."""
    backend: Annotated[str, Effect.RESOLVED] = Field(
        "auto", pattern=r"^(auto|builtin|tensorrt|trtllm|vllm|[\w.]+:\w+)$"
    )
    """`auto`, `builtin`, `tensorrt`, `trtllm`, `vllm`, or `module:Class` for an executor of your own."""
    device: Annotated[Literal["auto", "cuda", "cpu"], Effect.CACHE] = "auto"
    """`auto` takes GPUs where there are any."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Effect.RESOLVED] = "auto"
    """`auto` is float32 on the CPU, and on a GPU the checkpoint's 16-bit type."""
    quantization: Literal["auto", "fp8"] = "auto"
    """`fp8` quantises weights at load and activations as they pass. `auto` follows the checkpoint."""
    kv_dtype: Literal["auto", "fp8", "model"] = "auto"
    """`fp8` halves the KV cache, and `model` keeps it in `dtype`: 16 bits on a GPU. `auto` follows the checkpoint."""
    weights: Annotated[Literal["checkpoint", "random"], Only("builtin", "trtllm", "vllm")] = "checkpoint"
    """`random` builds the model from its config alone, for timing. The output is marked as such."""
    trust_remote_code: Annotated[bool, Effect.NONE] = False
    """Run Python code that comes with the model."""
    tensor_parallel: Annotated[PositiveInt, Effect.CACHE] = 1
    """GPUs that share each layer. A TensorRT engine folder states its own."""
    pipeline_parallel: Annotated[PositiveInt, Effect.CACHE, Only("tensorrt", "trtllm", "vllm")] = 1
    """Pipeline stages."""
    expert_parallel: Annotated[PositiveInt, Effect.CACHE, Only("builtin", "trtllm", "vllm")] = 1
    """Of the `tensor_parallel` GPUs, how many divide the experts."""
    mode: Annotated[Literal["auto", "orchestrator", "leader"], Effect.NONE] = "auto"
    """How a TensorRT engine's workers start. `auto` is orchestrator for a sharded engine within a node."""
    executor_worker: Annotated[Path | None, Effect.NONE, Only("tensorrt")] = None
    """The program that orchestrator mode starts for each GPU. By default, TensorRT-LLM's own `executorWorker`."""
    max_batch_size: Annotated[PositiveInt | None, Effect.CACHE] = None
    """The most sequences that generate at once."""
    max_batch_tokens: Annotated[PositiveInt | None, Effect.CACHE] = None
    """The most tokens in one forward pass."""
    max_sequence_tokens: Annotated[int | None, Effect.BOUND] = Field(None, ge=2)
    """The context: prompt and answer together. By default, the model's."""
    kv_fraction: Annotated[float | None, Effect.CACHE] = Field(None, gt=0, lt=1)
    """The share of the GPU memory left after loading that holds the KV cache."""
    kv_tokens: Annotated[PositiveInt | None, Effect.CACHE] = None
    """A cap on the tokens in the KV cache."""
    gpu_memory_gb: Annotated[PositiveFloat | None, Effect.CACHE, Only("builtin", "vllm")] = None
    """A cap on all that the engine takes of each GPU, in GiB."""
    prefix_reuse: Annotated[bool | None, Effect.NONE] = None
    """Compute a prefix that rows share only once. By default on, where the engine allows."""
    chunked_prefill: Annotated[bool | None, Effect.CACHE] = None
    """Spread a long prompt over several forward passes. By default on, where the engine allows."""
    scheduler_policy: Annotated[Literal["max_utilization", "guaranteed_no_evict"] | None, Effect.NONE] = None
    """Admit rows hopefully and preempt when the cache fills, or only when `max_tokens` is sure to fit."""
    multi_block_mode: Annotated[bool | None, Effect.NONE, Only("tensorrt")] = None
    """Split attention over long contexts among more of the GPU."""
    cuda_graphs: Annotated[bool | None, Effect.NONE] = None
    """Replay forward passes as CUDA graphs."""
    # Drafts only guess ahead what decoding would choose anyway.
    speculation: Annotated[Literal["auto", "none", "ngram", "medusa", "mtp"], Effect.NONE, Only("builtin")] = "auto"
    """Where drafts come from, which a step verifies beside its own token. `auto` drafts only while that pays."""
    medusa_heads: Annotated[str | None, Effect.NONE, Only("builtin")] = None
    """A hub id or folder with Medusa heads for the model."""
    medusa_choices: Annotated[DraftTree | None, Effect.NONE, Only("builtin", "tensorrt")] = None
    """Medusa's draft tree: `[0, 2]` is the first head's best token, then the second head's third best."""
    eagle: Annotated[Eagle | None, Effect.NONE, Only("tensorrt")] = None
    """Settings for an Eagle engine."""
    lookahead: Annotated[Lookahead | None, Effect.NONE, Only("tensorrt")] = None
    """Settings for a Lookahead engine."""
    options: Annotated[dict[str, Any], Effect.RESOLVED, Only("trtllm", "vllm")] = Field(default_factory=dict)
    """Further arguments for `tensorrt_llm.LLM` or `vllm.LLM`, or for an executor of your own."""
    load_seconds: Annotated[PositiveFloat, Effect.NONE] = 1800
    """An engine that has not loaded by then is given up."""
    stall_seconds: Annotated[PositiveFloat, Effect.NONE] = 300
    """An engine or rank that has work and makes no progress for this long is taken to be stuck."""
