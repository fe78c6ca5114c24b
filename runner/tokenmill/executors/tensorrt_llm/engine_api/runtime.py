"""`tensorrt_llm.bindings.executor.Executor`: its configuration, its requests and its responses."""

import json
import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.calls.call import Call
from tokenmill.executors.calls.runtime import Reply
from tokenmill.executors.protocol import ExecutorStats, Setup
from tokenmill.executors.tensorrt_llm.engine_api.engine_folder import BuiltEngine, Speculation
from tokenmill.executors.tensorrt_llm.engine_api.settings import RuntimeSettings, find_executor_worker, needs_stream
from tokenmill.executors.tensorrt_llm.installation import import_upstream
from tokenmill.executors.tensorrt_llm.metrics import IterationTotals, timings
from tokenmill.executors.tensorrt_llm.samplers import Sampler, end_id, sampler_arguments, stop_ids, values_out_of_range
from tokenmill.job.engine import Eagle, Engine, Paths
from tokenmill.job.sampling import Sampling

logger = logging.getLogger(__name__)

ROWS_FAULT = "Encountered an error when fetching new request"
GUIDE_TYPES = {"json": "JSON_SCHEMA", "regex": "REGEX", "grammar": "EBNF_GRAMMAR"}


@dataclass
class _Enqueued:
    call: Call
    num_tokens: int = 0


class TensorrtRuntime:
    has_min_tokens = False  # its own holds back just one id

    def __init__(self, setup: Setup, built: BuiltEngine, settings: RuntimeSettings) -> None:
        if (release := import_upstream("tensorrt_llm").__version__) != built.release:
            logger.warning("TensorRT-LLM %s built this engine, so %s may fail to load it", built.release, release)
        self._api = api = import_upstream("tensorrt_llm.bindings.executor")
        self._tokens_per_block = built.tokens_per_block
        self._streams = needs_stream(setup)
        self._output_config = api.OutputConfig(
            exclude_input_from_output=True,
            return_log_probs=setup.sampling.logprobs or setup.sampling.beam_width > 1,
            return_perf_metrics=True,
        )
        self._enqueued: dict[int, _Enqueued] = {}
        self._request_ids: dict[int, int] = {}
        self._totals = IterationTotals()
        self._executor = api.Executor(
            model_path=str(setup.model.folder),
            model_type=api.ModelType.DECODER_ONLY,
            executor_config=_executor_config(api, setup, built, settings),
        )
        self.is_leader: bool = self._executor.can_enqueue_requests()

    def values_out_of_range(self, sampling: Sampling) -> dict[str, str]:
        return values_out_of_range(sampling, Sampler.CPP)

    def start(self, call: Call) -> None:
        request_id = self._executor.enqueue_request(self._request(call))
        self._enqueued[request_id] = _Enqueued(call)
        self._request_ids[call.id] = request_id

    def wait(self, timeout_seconds: float) -> list[Reply]:
        # A bare number would be taken for a request id.
        responses = self._executor.await_responses(timeout=timedelta(seconds=timeout_seconds))
        return [self._reply(response) for response in responses if response.request_id in self._enqueued]

    def cancel(self, call_id: int) -> None:
        if call_id in self._request_ids:
            self._executor.cancel_request(self._forget(call_id))

    def stats(self) -> ExecutorStats:
        for iteration in self._executor.get_latest_iteration_stats():
            self._totals.add(json.loads(iteration.to_json_str()))
        return self._totals.stats(self._totals.scheduled_requests)

    def close(self) -> None:
        self._executor.shutdown()

    def _request(self, call: Call) -> Any:
        api, sampling, arguments = self._api, call.request.sampling, sampler_arguments(call)
        if sampling.beam_width > 1:
            arguments["num_return_sequences"] = sampling.num_samples
        guided = None
        if constraint := call.guide:
            kind = getattr(api.GuidedDecodingParams.GuideType, GUIDE_TYPES[constraint[0]])
            guided = api.GuidedDecodingParams(guide_type=kind, guide=constraint[1])
        return api.Request(
            input_token_ids=call.prompt,
            max_tokens=call.max_tokens,
            streaming=self._streams,
            sampling_config=api.SamplingConfig(beam_width=sampling.beam_width, **arguments),
            output_config=self._output_config,
            end_id=end_id(call),
            stop_words=[[token] for token in stop_ids(call)] or None,
            bad_words=[[token] for token in call.banned_ids] or None,
            guided_decoding_params=guided,
        )

    def _reply(self, response: Any) -> Reply:
        enqueued = self._enqueued[response.request_id]
        call = enqueued.call
        if response.has_error():
            self._forget(call.id)
            return Reply(call.id, error=response.error_msg, is_rows_fault=response.error_msg.startswith(ROWS_FAULT))
        result = response.result
        if not result.is_final:
            # Streamed beams come whole each time, and only the last ranking counts.
            return Reply(call.id, self._answers(enqueued, result) if call.request.sampling.beam_width == 1 else [])
        self._forget(call.id)
        drafts = result.request_perf_metrics.speculative_decoding
        self._totals.add_drafts(drafts.total_draft_tokens, drafts.total_accepted_draft_tokens)
        is_cut = self._api.FinishReason.LENGTH in result.finish_reasons
        return Reply(call.id, self._answers(enqueued, result), "length" if is_cut else "stop", result.decoding_iter)

    def _answers(self, enqueued: _Enqueued, result: Any) -> list[dict[str, Any]]:
        request, metrics = enqueued.call.request, result.request_perf_metrics
        reused = metrics.kv_cache_metrics.num_reused_blocks * self._tokens_per_block  # the last may be reused in part
        measured = {"num_reused_tokens": min(reused, len(request.input_ids) - 1), **timings(metrics)}
        answers = [{"output_ids": ids, **measured} for ids in result.output_token_ids]
        if request.sampling.logprobs:  # a stream's tokens are the new ones, but its log-probabilities are all so far
            for answer, logprobs in zip(answers, result.log_probs, strict=True):
                answer["logprobs"] = logprobs[enqueued.num_tokens :][: len(answer["output_ids"])]
        if request.sampling.beam_width > 1:
            for answer, total in zip(answers, result.cum_log_probs, strict=True):
                answer["cumulative_logprob"] = total
        enqueued.num_tokens += len(answers[0]["output_ids"])
        return answers

    def _forget(self, call_id: int) -> int:
        request_id = self._request_ids.pop(call_id)
        del self._enqueued[request_id]
        return request_id


def _executor_config(api: Any, setup: Setup, built: BuiltEngine, settings: RuntimeSettings) -> Any:
    """All goes by keyword into constructors: positions move between releases, and a misspelt attribute is accepted."""
    engine = setup.engine
    policy = getattr(api.CapacitySchedulerPolicy, (engine.scheduler_policy or "guaranteed_no_evict").upper())
    knobs = api.ExtendedRuntimePerfKnobConfig(multi_block_mode=engine.multi_block_mode is not False)
    if engine.cuda_graphs:  # the constructor has no arguments for these
        knobs.cuda_graph_mode = True
        knobs.cuda_graph_cache_size = min(settings.limits.max_batch_size, 128)
    return api.ExecutorConfig(
        max_beam_width=setup.sampling.beam_width,
        max_batch_size=engine.max_batch_size,
        max_num_tokens=engine.max_batch_tokens,
        enable_chunked_context=settings.chunked_prefill,
        normalize_log_probs=False,  # or they are relative to the top k, and 0 when greedy
        recv_poll_period_ms=1,  # or an orchestrator's receiving threads each spin on a core
        scheduler_config=api.SchedulerConfig(capacity_scheduler_policy=policy),
        kv_cache_config=api.KvCacheConfig(
            enable_block_reuse=settings.prefix_reuse,
            max_tokens=engine.kv_tokens,
            free_gpu_memory_fraction=engine.kv_fraction,
        ),
        extended_runtime_perf_knob_config=knobs,
        parallel_config=_parallel_config(api, setup, built, settings),
        decoding_config=_decoding_config(api, engine, built),
        guided_decoding_config=_guided_decoding_config(api, setup),
    )


def _parallel_config(api: Any, setup: Setup, built: BuiltEngine, settings: RuntimeSettings) -> Any:
    gpus_per_node = built.world_size // setup.num_nodes
    if gpus_per_node > built.gpus_per_node:
        raise InvalidJob(
            f"the engine was built for {built.gpus_per_node} GPUs a node, and would get {gpus_per_node}. "
            f"Give it fewer on more nodes, or convert its checkpoint again for {gpus_per_node}"
        )
    # Only this replica's GPUs are visible. Left to count the nodes itself, TensorRT-LLM goes by host names.
    arguments: dict[str, Any] = {"device_ids": list(range(gpus_per_node))}
    if setup.num_nodes > 1:
        arguments["num_nodes"] = setup.num_nodes
    if settings.mode == "leader":
        return api.ParallelConfig(communication_mode=api.CommunicationMode.LEADER, **arguments)
    worker = str(find_executor_worker(setup.engine))
    orchestrator = api.OrchestratorConfig(is_orchestrator=True, worker_executable_path=worker)
    return api.ParallelConfig(
        communication_mode=api.CommunicationMode.ORCHESTRATOR, orchestrator_config=orchestrator, **arguments
    )


def _decoding_config(api: Any, engine: Engine, built: BuiltEngine) -> Any:
    if engine.medusa_choices:
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Medusa(), medusa_choices=_lists(engine.medusa_choices))
    if lookahead := engine.lookahead:
        sizes = api.LookaheadDecodingConfig(
            max_window_size=lookahead.window_size,
            max_ngram_size=lookahead.ngram_size,
            max_verification_set_size=lookahead.verification_set_size,
        )
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Lookahead(), lookahead_decoding_config=sizes)
    if built.speculation is Speculation.EAGLE:
        eagle = engine.eagle or Eagle()
        tree = api.EagleConfig(
            eagle_choices=eagle.choices and _lists(eagle.choices),
            use_dynamic_tree=eagle.dynamic_top_k is not None,
            dynamic_tree_max_topK=eagle.dynamic_top_k,
        )
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Eagle(), eagle_config=tree)
    return None


def _guided_decoding_config(api: Any, setup: Setup) -> Any:
    if not setup.sampling.is_constrained:
        return None
    tokenizer = load_tokenizer(setup.model).backend
    vocabulary = tokenizer.get_vocab()
    return api.GuidedDecodingConfig(
        backend=api.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR,
        encoded_vocab=[tokenizer.id_to_token(token) or "" for token in range(max(vocabulary.values()) + 1)],
        tokenizer_str=tokenizer.to_str(),
        stop_token_ids=list(setup.model.eos_ids),
    )


def _lists(paths: Paths) -> list[list[int]]:
    return [list(path) for path in paths]
