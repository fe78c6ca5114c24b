"""The arguments of `LLM`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, PositiveInt, model_validator

from tensorrt_llm._simulation.releases import RELEASE


class StrictBaseModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(StrictBaseModel):
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = Field(0.9, ge=0, le=1)
    host_cache_size: int | None = None
    dtype: str = "auto"


class CudaGraphConfig(StrictBaseModel):
    batch_sizes: list[int] | None = None
    max_batch_size: int = Field(0, ge=0)
    enable_padding: bool = False

    @model_validator(mode="after")
    def _refuse_both(self):
        if self.batch_sizes and self.max_batch_size:
            raise ValueError("Please don't set both cuda_graph_config.batch_sizes and cuda_graph_config.max_batch_size")
        return self


class SchedulerConfig(StrictBaseModel):
    capacity_scheduler_policy: Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT", "STATIC_BATCH"] = "GUARANTEED_NO_EVICT"


class NGramDecodingConfig(StrictBaseModel):
    decoding_type: Literal["NGram"] = "NGram"
    max_draft_len: PositiveInt
    max_matching_ngram_size: int = 2


class TorchLlmArgs(StrictBaseModel):
    model: str
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"  # accepted, but the model is built in the checkpoint's own
    load_format: Literal["auto", "dummy"] = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    gpus_per_node: int | None = None
    enable_attention_dp: bool = False
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    max_beam_width: int | None = None
    max_num_tokens: int | None = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    speculative_config: InstanceOf[NGramDecodingConfig] | None = None  # 1.2 cannot tell the kind from a dict
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    stream_interval: PositiveInt = 1
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    if RELEASE.has_cpp_sampler:
        sampler_type: Literal["TRTLLMSampler", "TorchSampler", "auto"] = "auto"


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    if "speculative_config" in llm_args_dict:
        llm_args_dict["speculative_config"] = NGramDecodingConfig(**llm_args_dict["speculative_config"])
    return llm_args | llm_args_dict
