"""Calls to `tensorrt_llm.LLM`, each followed by an asyncio task."""

import asyncio
import queue
import re
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Literal

from tokenmill.errors import InvalidJob
from tokenmill.executors.calls.call import Call
from tokenmill.executors.calls.logprobs import logprob_columns
from tokenmill.executors.calls.runtime import Reply
from tokenmill.executors.protocol import ExecutorStats, Setup
from tokenmill.executors.tensorrt_llm.installation import import_upstream
from tokenmill.executors.tensorrt_llm.llm_api.arguments import choose_sampler, llm_arguments
from tokenmill.executors.tensorrt_llm.metrics import IterationTotals, timings
from tokenmill.executors.tensorrt_llm.samplers import (
    Sampler,
    end_id,
    is_tempered,
    sampler_arguments,
    stop_ids,
    values_out_of_range,
)
from tokenmill.job.sampling import Sampling

# A failed forward pass and a dead executor are a RequestError too, and only the words tell them from a bad request.
ROWS_FAULT = re.compile("should not exceed|default_max_tokens|MaxNewTokens|Token ID out of range|Guided decoding error")
STATS_SECONDS = 0.05


class LlmRuntime:
    """Every call streams: the statistics can fall silent, and then replies are the only sign of progress."""

    has_min_tokens = False  # its own holds back just one id, and in the PyTorch sampler for a step too long

    def __init__(self, setup: Setup) -> None:
        self._api = import_upstream("tensorrt_llm.llmapi")
        self._setup = setup
        self._sampler = choose_sampler(setup)
        # To the older samplers, asking for none of the likeliest tokens means asking for no log-probabilities at all.
        self._num_top = max(setup.sampling.top_logprobs, 0 if self._sampler is Sampler.TORCH else 1)
        self._llm = self._load()
        self._replies: queue.SimpleQueue[Reply | BaseException] = queue.SimpleQueue()
        self._tasks: dict[int, Future[None]] = {}
        self._running: set[int] = set()
        self._totals = IterationTotals()
        self._stats_task: Future[None] | None = None
        # TensorRT-LLM's threads deliver responses only to a loop that is running at that moment.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def values_out_of_range(self, sampling: Sampling) -> dict[str, str]:
        return values_out_of_range(sampling, self._sampler)

    def start(self, call: Call) -> None:
        self._tasks[call.id] = self._schedule(self._follow(call))
        self._stats_task = self._stats_task or self._schedule(self._follow_stats())

    def wait(self, timeout_seconds: float) -> list[Reply]:
        try:
            first = self._replies.get(timeout=timeout_seconds)
        except queue.Empty:
            return []
        replies = []
        for reply in (first, *(self._replies.get() for _ in range(self._replies.qsize()))):
            if isinstance(reply, BaseException):
                raise reply
            if reply.finish_reason is not None or reply.error is not None:
                self._forget(reply.call_id)
            elif reply.call_id in self._tasks:
                self._running.add(reply.call_id)
            replies.append(reply)
        return replies

    def cancel(self, call_id: int) -> None:
        if task := self._forget(call_id):
            task.cancel()

    def stats(self) -> ExecutorStats:
        return self._totals.stats(len(self._running))

    def close(self) -> None:
        self._schedule(_cancel_other_tasks()).result()
        self._llm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _load(self) -> Any:
        arguments = llm_arguments(self._setup, self._sampler)
        llm_args = import_upstream("tensorrt_llm.llmapi.llm_args")
        if unknown := arguments.keys() - llm_args.TorchLlmArgs.model_fields.keys():
            raise InvalidJob(f"engine.options: tensorrt_llm.LLM has no argument {', '.join(sorted(unknown))}")
        # As for trtllm-serve's options file: sections such as speculative_config become upstream's classes.
        return self._api.LLM(**llm_args.update_llm_args_with_extra_dict({}, arguments))

    def _schedule(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        def report(task: Future[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._replies.put(error)

        task = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        task.add_done_callback(report)
        return task

    def _forget(self, call_id: int) -> Future[None] | None:
        self._running.discard(call_id)
        return self._tasks.pop(call_id, None)

    async def _follow(self, call: Call) -> None:
        try:
            output = self._llm.generate_async(call.prompt, self._sampling_params(call), streaming=True)
        except (ValueError, self._api.RequestError) as error:
            return self._replies.put(_error_reply(call, error))
        num_seen = 0
        try:
            async for _ in output:
                if output.finished:
                    self._replies.put(_last_reply(call, output, num_seen, self._num_top))
                elif call.request.sampling.beam_width > 1:
                    self._replies.put(Reply(call.id))
                    for completion in output.outputs:  # or these would stay with a rank that another beam takes
                        completion.logprobs.clear()
                else:
                    self._replies.put(Reply(call.id, _answers(call, output, num_seen, self._num_top)))
                    num_seen = len(output.outputs[0].token_ids)
        except self._api.RequestError as error:
            self._replies.put(_error_reply(call, error))
        except asyncio.CancelledError:
            output.abort()
            raise

    async def _follow_stats(self) -> None:
        # After a time-out, a worker in this process is silent until the next call. Asking a remote one blocks.
        is_here = self._setup.engine.tensor_parallel * self._setup.engine.pipeline_parallel == 1
        while True:
            async for iteration in self._llm.get_stats_async(timeout=24 * 3600 if is_here else STATS_SECONDS):
                self._totals.add(iteration)
                if drafts := iteration.get("specDecodingStats"):
                    self._totals.add_drafts(drafts["numDraftTokens"], drafts["numAcceptedTokens"])
            await asyncio.sleep(STATS_SECONDS)

    def _sampling_params(self, call: Call) -> Any:
        sampling, arguments = call.request.sampling, sampler_arguments(call)
        if sampling.beam_width > 1:
            arguments |= {"use_beam_search": True, "best_of": sampling.beam_width, "n": sampling.num_samples}
        if sampling.logprobs or sampling.top_logprobs or sampling.beam_width > 1:
            arguments["logprobs"] = self._num_top
            if self._sampler is Sampler.TORCH and sampling.tempered_logprobs and is_tempered(sampling):
                arguments["logprobs_mode"] = "processed"
        if sampling.prompt_logprobs and not call.opening:
            arguments["prompt_logprobs"] = sampling.top_logprobs
        if constraint := call.guide:
            arguments["guided_decoding"] = self._api.GuidedDecodingParams(**dict([constraint]))
        return self._api.SamplingParams(
            max_tokens=max(call.max_tokens, 1),
            end_id=end_id(call),
            stop_token_ids=stop_ids(call),
            bad_token_ids=list(call.banned_ids),
            include_stop_str_in_output=True,
            detokenize=False,
            return_perf_metrics=True,
            **arguments,
        )


async def _cancel_other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:  # again, as a timed wait can swallow a cancellation
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=STATS_SECONDS)


def _error_reply(call: Call, error: Exception) -> Reply:
    is_rows_fault = isinstance(error, ValueError) or bool(ROWS_FAULT.search(str(error)))
    return Reply(call.id, error=str(error), is_rows_fault=is_rows_fault)


def _last_reply(call: Call, output: Any, num_seen: int, num_top: int) -> Reply:
    reasons = {completion.finish_reason for completion in output.outputs}
    if not reasons <= {"stop", "length"}:  # as when it shuts itself down
        return Reply(call.id, error=f"TensorRT-LLM broke the request off: {reasons}")
    reason: Literal["stop", "length"] = "length" if "length" in reasons else "stop"
    return Reply(call.id, _answers(call, output, num_seen, num_top), reason, output.decoding_iter)


def _answers(call: Call, output: Any, num_seen: int, num_top: int) -> list[dict[str, Any]]:
    """What is new after the first `num_seen` tokens."""
    request, sampling = call.request, call.request.sampling
    answers = []
    for completion in output.outputs:
        ids = completion.token_ids[num_seen:]
        answer = {"output_ids": ids, "num_reused_tokens": output.cached_tokens}
        answer |= timings(completion.request_perf_metrics)
        if sampling.logprobs or sampling.top_logprobs:
            answer |= logprob_columns(ids, completion.logprobs[num_seen:], num_top)
        if sampling.beam_width > 1:
            answer["cumulative_logprob"] = completion.cumulative_logprob
        if sampling.prompt_logprobs and not (call.opening or num_seen):  # entry i scores token i + 1
            ids = request.input_ids[1:].tolist()
            scores = logprob_columns(ids, completion.prompt_logprobs, sampling.top_logprobs)
            answer |= {f"prompt_{name}": [None, *values] for name, values in scores.items()}
        answers.append(answer)
    return answers
