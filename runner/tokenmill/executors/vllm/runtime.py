"""Calls to the engine of `vllm.LLM`, and its outputs."""

import json
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import vllm
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tokenmill.errors import ErrorCode, InvalidJob
from tokenmill.executors.calls.call import Call
from tokenmill.executors.calls.logprobs import logprob_columns
from tokenmill.executors.calls.runtime import Reply
from tokenmill.executors.grammars import Grammars, grammar_of
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import ExecutorStats, Setup
from tokenmill.executors.vllm.arguments import llm_arguments, sampler_arguments, values_out_of_range

_POLL_SECONDS = 0.002
_INVALID = (ValueError, VLLMValidationError)  # in later releases the second is no ValueError


def load_llm(setup: Setup) -> Any:
    on_cpu, device = current_platform.is_cpu(), setup.engine.device
    if current_platform.is_unspecified() or device == ("cuda" if on_cpu else "cpu"):
        found = "is built for the CPU" if on_cpu else "runs only on a GPU"
        raise InvalidJob(f"engine.backend: the vLLM that is installed {found} (engine.device is {device})")
    try:
        return vllm.LLM(**llm_arguments(setup))
    except (*_INVALID, TypeError) as error:  # from its arguments; a failure of its core is a RuntimeError
        raise InvalidJob(f"vLLM {vllm.__version__} refuses the job's engine: {error}") from error


@dataclass
class _Started:
    call: Call
    grammar: str | None
    num_seen: int = 0


class _Totals:
    """Takes the place of vLLM's own loggers, whose histograms cost time for every token."""

    def __init__(self) -> None:
        self.steps = self.generated_tokens = self.running = 0
        self.counters: Counter[str] = Counter()
        self.gauges: dict[str, float] = {}

    def record(self, scheduler_stats: Any, iteration_stats: Any, **_: Any) -> None:
        self.running = scheduler_stats.num_running_reqs
        self.gauges["kv_used_fraction"] = scheduler_stats.kv_cache_usage
        if drafts := scheduler_stats.spec_decoding_stats:
            self.counters.update(draft_tokens=drafts.num_draft_tokens, accepted_draft_tokens=drafts.num_accepted_tokens)
        if iteration_stats:
            self.generated_tokens += iteration_stats.num_generation_tokens
            self.counters["prefill_tokens"] += iteration_stats.prompt_token_stats.computed
        for stats in (scheduler_stats, iteration_stats):  # later releases count them in the first
            self.counters["preemptions"] += getattr(stats, "num_preempted_reqs", 0)

    def log(self) -> None:
        pass


class VllmRuntime:
    has_min_tokens = True
    values_out_of_range = staticmethod(values_out_of_range)

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._engine = engine = load_llm(setup).llm_engine
        config, stated = engine.vllm_config, checkpoint_limits(setup)
        room = config.cache_config.kv_cache_size_tokens or stated.cache_tokens
        if (context := config.model_config.max_model_len) < stated.max_sequence_tokens:  # lowered to fit the cache
            room = context - 1
        self.limits = replace(stated, max_batch_size=config.scheduler_config.max_num_seqs, cache_tokens=room)
        engine.input_processor.generation_config_fields = {}  # or min_tokens would hold back EOS ids that are not ours
        self._totals = engine.logger_manager = _Totals()
        self._grammars = Grammars(setup.model, stated.vocab_size) if setup.sampling.is_constrained else None
        self._started: dict[str, _Started] = {}
        self._replies: list[Reply] = []

    def start(self, call: Call) -> None:
        try:
            grammar = grammar_of(call.request.sampling)
        except ValueError as error:
            return self._replies.append(_fault(call, ErrorCode.BAD_OPTION, str(error)))
        try:
            self._engine.add_request(str(call.id), tokens_input(call.prompt), self._sampling_params(call, grammar))
        except _INVALID as error:
            return self._replies.append(_fault(call, ErrorCode.REJECTED, str(error)))
        self._started[str(call.id)] = _Started(call, grammar)

    def wait(self, timeout_seconds: float) -> list[Reply]:
        """`step` has no time-out, and would wait for ever for a killed core. So it only takes what is there."""
        core, deadline = self._engine.engine_core, time.monotonic() + timeout_seconds
        while not self._replies and core.outputs_queue.empty() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        core.ensure_alive()
        for _ in range(core.outputs_queue.qsize()):
            self._replies.extend(map(self._reply, self._engine.step()))
            self._totals.steps += 1
        replies, self._replies = self._replies, []
        return replies

    def cancel(self, call_id: int) -> None:
        if self._started.pop(str(call_id), None):
            self._engine.abort_request([str(call_id)])

    def stats(self) -> ExecutorStats:
        totals = self._totals
        counters: dict[str, float] = dict(totals.counters)
        return ExecutorStats(totals.steps, totals.generated_tokens, totals.running, 0, counters, dict(totals.gauges))

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _sampling_params(self, call: Call, grammar: str | None) -> Any:
        request, sampling = call.request, call.request.sampling
        is_watched = self._setup.streaming or sampling.stop or sampling.stop_sequences or sampling.timeout_seconds
        is_scored = sampling.prompt_logprobs and request.score_from < len(request.input_ids)
        return vllm.SamplingParams(
            max_tokens=max(request.max_tokens, 1),
            min_tokens=min(sampling.min_tokens, request.max_tokens),
            ignore_eos=True,  # ours are among the stop ids
            stop_token_ids=[token for token in call.ending_ids if token < self.limits.vocab_size],
            seed=call.seed if sampling.effective_temperature else None,
            logprobs=sampling.top_logprobs if sampling.logprobs or sampling.top_logprobs else None,
            prompt_logprobs=sampling.top_logprobs if is_scored else None,
            structured_outputs=_structured_outputs(grammar) if grammar else None,
            output_kind=RequestOutputKind.CUMULATIVE if is_watched else RequestOutputKind.FINAL_ONLY,
            detokenize=False,
            skip_clone=True,
            **sampler_arguments(sampling),
        )

    def _reply(self, output: Any) -> Reply:
        started = self._started.pop(output.request_id) if output.finished else self._started[output.request_id]
        call, (completion,) = started.call, output.outputs
        if completion.finish_reason not in (None, "stop", "length"):
            error = f"vLLM broke the request off ({completion.finish_reason}); the engine's log may say why"
            return _fault(call, ErrorCode.CONSTRAINT_FAILED, error) if started.grammar else Reply(call.id, error=error)
        answer = _answer(call, output, started.num_seen)
        started.num_seen = len(completion.token_ids)
        if output.finished and started.grammar and self._grammars:
            # vLLM ends an answer whose grammar has failed with EOS, as if it were whole.
            matcher = self._grammars.follow(started.grammar, completion.token_ids)
            if matcher.is_error():
                return _fault(call, ErrorCode.CONSTRAINT_FAILED, matcher.get_error().partition("\n")[0])
            if matcher.is_stopped():  # also where no room was left for EOS
                answer["finish_reason"] = "stop"
        return Reply(call.id, [answer], completion.finish_reason)


def _fault(call: Call, code: ErrorCode, message: str) -> Reply:
    return Reply(call.id, error=message, is_rows_fault=True, error_code=code)


def _structured_outputs(grammar: str) -> Any:
    """llguidance gives a Lark grammar as it is, and wraps a schema, with our layout in it, in JSON."""
    if grammar.startswith("{"):
        return StructuredOutputsParams(json=json.dumps(json.loads(grammar)["grammars"][0]["json_schema"]))
    return StructuredOutputsParams(grammar=grammar)


def _answer(call: Call, output: Any, num_seen: int) -> dict[str, Any]:
    """What is new after the first `num_seen` tokens."""
    request, sampling, (completion,), times = call.request, call.request.sampling, output.outputs, output.metrics
    ids = completion.token_ids[num_seen:]
    answer = {"output_ids": ids}
    if output.finished:
        answer["latency_seconds"] = times.last_token_ts - times.scheduled_ts
    if not num_seen:
        answer["first_token_seconds"] = times.first_token_ts - times.scheduled_ts
        answer["num_reused_tokens"] = output.num_cached_tokens
    if sampling.logprobs or sampling.top_logprobs:
        answer |= logprob_columns(ids, completion.logprobs[num_seen:], sampling.top_logprobs)
    if sampling.prompt_logprobs and not num_seen:
        first = max(request.score_from, 1)  # nothing predicts the first token
        entries = (output.prompt_logprobs or [])[first:]
        scores = logprob_columns(request.input_ids[first:].tolist(), entries, sampling.top_logprobs)
        answer |= {f"prompt_{name}": [None] * (first - request.score_from) + each for name, each in scores.items()}
    return answer
