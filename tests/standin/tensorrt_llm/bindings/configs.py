"""What an executor is given, with upstream's order of arguments and its checks. `executor` exports these."""

import enum
from dataclasses import KW_ONLY, field
from datetime import timedelta
from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tensorrt_llm._simulation.world import check

_STRICT = pydantic.ConfigDict(strict=True, extra="forbid", validate_assignment=True)
binding = pydantic.dataclasses.dataclass(config=_STRICT, slots=True)
read_only = pydantic.dataclasses.dataclass(config=_STRICT, slots=True, frozen=True)

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[Int32, Field(ge=0)]
Uint64 = Annotated[int, Field(ge=0, lt=2**64)]
Lists = list[list[Int32]]

ModelType = enum.Enum("ModelType", "DECODER_ONLY ENCODER_ONLY ENCODER_DECODER")
BatchingType = enum.Enum("BatchingType", "STATIC INFLIGHT")
CommunicationType = enum.Enum("CommunicationType", "MPI")
CommunicationMode = enum.Enum("CommunicationMode", "LEADER ORCHESTRATOR")
CapacitySchedulerPolicy = enum.Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")
_GuideType = enum.Enum("_GuideType", "JSON JSON_SCHEMA REGEX EBNF_GRAMMAR STRUCTURAL_TAG")
_GuidedDecodingBackend = enum.Enum("_GuidedDecodingBackend", "XGRAMMAR LLGUIDANCE")


@read_only
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    context_chunking_policy: None = None
    dynamic_batch_config: None = None


@binding
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: Annotated[Int32, Field(gt=0)] | None = None
    max_attention_window: None = None
    sink_token_length: None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    host_cache_size: None = None
    onboard_blocks: Literal[True] = True


@binding
class OrchestratorConfig:
    is_orchestrator: Literal[True] = True
    worker_executable_path: str = ""
    orch_leader_comm: None = None
    spawn_processes: Literal[True] = True


@binding
class ParallelConfig:
    communication_type: CommunicationType = CommunicationType.MPI
    communication_mode: CommunicationMode = CommunicationMode.LEADER
    device_ids: list[NonNegativeInt] | None = None
    participant_ids: None = None
    orchestrator_config: OrchestratorConfig | None = None
    num_nodes: PositiveInt | None = None


class ExtendedRuntimePerfKnobConfig:
    __slots__ = ("cuda_graph_cache_size", "cuda_graph_mode", "enable_context_fmha_fp32_acc", "multi_block_mode")

    def __init__(self, multi_block_mode=True, enable_context_fmha_fp32_acc=False):
        self.multi_block_mode, self.enable_context_fmha_fp32_acc = multi_block_mode, enable_context_fmha_fp32_acc
        self.cuda_graph_mode, self.cuda_graph_cache_size = False, 0


@read_only
class DecodingMode:
    name: str

    Auto = classmethod(lambda cls: cls("Auto"))
    Medusa = classmethod(lambda cls: cls("Medusa"))
    Lookahead = classmethod(lambda cls: cls("Lookahead"))
    Eagle = classmethod(lambda cls: cls("Eagle"))


@read_only
class LookaheadDecodingConfig:
    max_window_size: PositiveInt
    max_ngram_size: PositiveInt
    max_verification_set_size: NonNegativeInt

    def __post_init__(self):
        sizes = (self.max_window_size, self.max_verification_set_size)
        check(self.max_ngram_size > 1 or sizes == (1, 0), "(W, N, G) is not legal")

    def calculate_speculative_resource(self):
        window, ngram, guesses = self.max_window_size, self.max_ngram_size, self.max_verification_set_size
        num_drafts = max(ngram - 2, 0) + (window - 1 + guesses) * (ngram - 1)
        return num_drafts + 1, ngram, num_drafts, ngram - 1


@read_only
class EagleConfig:
    eagle_choices: Lists | None = None
    greedy_sampling: bool = True
    posterior_threshold: Annotated[float, Field(ge=0, lt=1)] | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: PositiveInt | None = None

    def __post_init__(self):
        check(not (self.use_dynamic_tree and self.eagle_choices), "eagleChoices should not be set with a dynamic tree")


@read_only
class DecodingConfig:
    decoding_mode: DecodingMode | None = None
    lookahead_decoding_config: LookaheadDecodingConfig | None = None
    medusa_choices: Lists | None = None
    eagle_config: EagleConfig | None = None

    def __post_init__(self):
        modes = {"Lookahead": self.lookahead_decoding_config, "Medusa": self.medusa_choices, "Eagle": self.eagle_config}
        for name, setting in modes.items():
            check(setting is None or self.decoding_mode == DecodingMode(name), f"it requires DecodingMode {name}")


@binding
class GuidedDecodingConfig:
    GuidedDecodingBackend: ClassVar = _GuidedDecodingBackend
    backend: Literal[_GuidedDecodingBackend.XGRAMMAR]
    encoded_vocab: list[str]  # upstream misses it only as the executor loads
    tokenizer_str: str | None = None
    stop_token_ids: list[Int32] | None = None


@read_only
class GuidedDecodingParams:
    GuideType: ClassVar = _GuideType
    guide_type: _GuideType
    guide: str | None = None

    def __post_init__(self):
        check(self.guide is not None or self.guide_type is _GuideType.JSON, "The guide string must be provided")


@pydantic.dataclasses.dataclass(config=_STRICT | {"arbitrary_types_allowed": True}, slots=True)
class ExecutorConfig:
    max_beam_width: PositiveInt = 1
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = False
    normalize_log_probs: bool = True
    iter_stats_max_iterations: NonNegativeInt = 1000
    request_stats_max_iterations: Literal[0] = 0
    batching_type: Literal[BatchingType.INFLIGHT] = BatchingType.INFLIGHT
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    parallel_config: ParallelConfig | None = None
    _: KW_ONLY
    decoding_config: DecodingConfig | None = None
    max_queue_size: None = None
    extended_runtime_perf_knob_config: ExtendedRuntimePerfKnobConfig = field(
        default_factory=ExtendedRuntimePerfKnobConfig
    )
    recv_poll_period_ms: NonNegativeInt = 0
    guided_decoding_config: GuidedDecodingConfig | None = None


@binding
class SamplingConfig:
    beam_width: PositiveInt = 1
    _: KW_ONLY
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Uint64 | None = None
    temperature: NonNegativeFloat | None = None
    min_tokens: Count | None = None
    repetition_penalty: PositiveFloat | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: Count | None = None
    length_penalty: NonNegativeFloat | None = None
    early_stopping: Count | None = None
    num_return_sequences: PositiveInt | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None

    def __post_init__(self):
        fits = self.beam_width == 1 or (self.num_return_sequences or 1) <= self.beam_width
        check(fits, "numReturnSequences must not exceed beamWidth")


@binding
class OutputConfig:
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: Literal[False] = False
    exclude_input_from_output: bool = False
    return_encoder_output: Literal[False] = False
    return_perf_metrics: bool = False


@binding
class Request:
    input_token_ids: Annotated[list[Int32], Field(min_length=1)]
    max_tokens: Annotated[Int32, Field(gt=0)]
    _: KW_ONLY
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: Int32 | None = None
    pad_id: Int32 | None = None
    bad_words: Lists | None = None
    stop_words: Lists | None = None
    client_id: Uint64 | None = None
    guided_decoding_params: GuidedDecodingParams | None = None
    allotted_time_ms: timedelta | None = None
    py_logprobs_mode: Literal["raw", "processed"] = "raw"  # upstream's LLM sets it as an attribute

    def __post_init__(self):
        has_beams = self.sampling_config.beam_width > 1
        check(not (has_beams and self.guided_decoding_params), "Guided decoding does not support with beam search")
