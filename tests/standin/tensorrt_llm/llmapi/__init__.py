from tensorrt_llm.llmapi.llm import LLM, CompletionOutput, RequestError, RequestOutput
from tensorrt_llm.llmapi.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = ["LLM", "CompletionOutput", "GuidedDecodingParams", "RequestError", "RequestOutput", "SamplingParams"]
