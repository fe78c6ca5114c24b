from dataclasses import asdict, dataclass

from tensorrt_llm._simulation.releases import RELEASE
from tensorrt_llm.bindings import configs

_DECODER_FIELDS = (
    *("top_k", "top_p", "min_p", "seed", "temperature", "min_tokens", "length_penalty", "early_stopping"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length"),
)


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | None = None
    regex: str | None = None
    grammar: str | None = None

    def _to_binding(self):
        ((name, guide),) = ((name, guide) for name, guide in asdict(self).items() if guide is not None)
        kind = {"json": "JSON_SCHEMA", "regex": "REGEX", "grammar": "EBNF_GRAMMAR"}[name]
        return configs.GuidedDecodingParams(configs.GuidedDecodingParams.GuideType[kind], guide)


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    bad_token_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    exclude_input_from_output: bool = True
    return_perf_metrics: bool = False
    guided_decoding: GuidedDecodingParams | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    if RELEASE.has_logprobs_mode:
        logprobs_mode: str = "raw"

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        if self.best_of < self.n:
            raise ValueError(f"best_of ({self.best_of}) cannot be less than n ({self.n})")
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        if self.best_of > 1 and not self.use_beam_search and (unset or self.top_k == 1 or self.temperature == 0):
            raise ValueError("Greedy decoding in the LLM API does not allow multiple returns.")
        if not RELEASE.has_cpp_sampler and max(self.logprobs or 0, self.prompt_logprobs or 0) > 100:
            raise ValueError("logprobs must be less than or equal to 100")

    def _to_request(self, prompt, streaming):
        def is_on(count):
            return count is not None if RELEASE.has_logprobs_mode else bool(count)

        return configs.Request(
            prompt,
            self.max_tokens,
            streaming=streaming,
            sampling_config=configs.SamplingConfig(
                self.best_of if self.use_beam_search else 1,
                num_return_sequences=self.n,
                **{name: getattr(self, name) for name in _DECODER_FIELDS},
            ),
            output_config=configs.OutputConfig(
                return_log_probs=is_on(self.logprobs),
                return_context_logits=is_on(self.prompt_logprobs),
                exclude_input_from_output=self.exclude_input_from_output,
                return_perf_metrics=self.return_perf_metrics,
            ),
            end_id=-1 if self.ignore_eos else self.end_id,
            bad_words=[[token] for token in self.bad_token_ids or ()],
            stop_words=[[token] for token in self.stop_token_ids or ()],
            py_logprobs_mode=getattr(self, "logprobs_mode", "raw"),
            guided_decoding_params=self.guided_decoding and self.guided_decoding._to_binding(),
        )
