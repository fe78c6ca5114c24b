"""`LLM`, as used from an event loop."""

import asyncio
import itertools
import os
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Client
from typing import Any

import numpy as np

from tensorrt_llm._simulation.releases import RELEASE
from tensorrt_llm._simulation.scheduler import forward_in_thread, run_in_thread
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from tensorrt_llm.llmapi.workers import leader_address, load_checkpoint, uses_cpp_sampler

_REASONS = {"END_ID": "stop", "STOP_WORDS": "stop", "LENGTH": "length", "CANCELLED": "cancelled"}


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int


@dataclass(slots=True)
class CompletionOutput:
    index: int
    token_ids: list = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    request_perf_metrics: Any = None


class _Inbox:
    """Belongs to the loop that ran when it was made. What comes while that loop stands still wakes nobody."""

    def __init__(self):
        self.loop, self.queue = asyncio.get_running_loop(), asyncio.Queue()

    def put(self, item):
        if self.loop.is_running():
            self.loop.call_soon_threadsafe(self.queue.put_nowait, item)


class RequestOutput:
    """It changes only as its responses are consumed."""

    __slots__ = (
        "_inbox",
        "_llm",
        "_params",
        "cached_tokens",
        "decoding_iter",
        "finished",
        "outputs",
        "prompt_token_ids",
        "request_id",
    )

    def __init__(self, llm, request_id, prompt, params):
        self._llm, self._params, self._inbox = llm, params, _Inbox()
        self.request_id, self.prompt_token_ids, self.finished, self.cached_tokens = request_id, prompt, False, 0
        self.outputs = [CompletionOutput(index) for index in range(params.n)]

    def abort(self):
        self._llm._post(("cancel", self.request_id))

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._inbox.queue.get()
        if response.has_error():
            raise RequestError(response.error_msg)
        self.finished, self.decoding_iter = response.result.is_final, response.result.decoding_iter
        for output in self.outputs[: len(response.result.output_token_ids)]:
            self._update(output, response.result)
        return self

    def _update(self, output, result):
        params, beam = self._params, output.index
        output.token_ids = ([] if params.use_beam_search else output.token_ids) + result.output_token_ids[beam]
        if result.log_probs is not None:
            is_cpp_decoder = uses_cpp_sampler(self._llm.args)
            if is_cpp_decoder and not output.token_ids:  # it dropped the end id, so its storage has no beam yet
                raise IndexError("list index out of range")
            count = 0 if is_cpp_decoder else params.logprobs
            has_chosen = RELEASE.has_logprobs_mode or is_cpp_decoder
            entries = _entries(result.log_probs[beam], output.token_ids, count, has_chosen)
            # Only the new places are added, even where the beams have changed rank since the last response.
            output.logprobs = (output.logprobs + entries[len(output.logprobs) :])[: len(output.token_ids)]
            output.cumulative_logprob = result.cum_log_probs[beam]
        if metrics := result.request_perf_metrics:
            output.request_perf_metrics = metrics
            self.cached_tokens = metrics.kv_cache_metrics.num_reused_blocks * 32
        if result.context_logits is not None:
            if self.cached_tokens:
                raise RequestError("prompt logprobs need context logits for all tokens")
            targets = self.prompt_token_ids[1:] + output.token_ids[:1]
            has_chosen = not RELEASE.has_cpp_sampler
            output.prompt_logprobs = _entries(result.context_logits, targets, params.prompt_logprobs, has_chosen)
        if self.finished:
            output.finish_reason = _REASONS[result.finish_reasons[beam].name]
            if result.finish_reasons[beam].name == "STOP_WORDS" and not params.include_stop_str_in_output:
                output.token_ids = output.token_ids[:-1]


def _entries(distributions, ids, count, has_chosen):
    entries = []
    for logprobs, chosen in zip(distributions, ids, strict=True):
        tokens = np.argsort(-logprobs)[:count].tolist() + [chosen] * has_chosen
        entries.append(
            {each: Logprob(float(logprobs[each]), int((logprobs >= logprobs[each]).sum())) for each in tokens}
        )
    return entries


class IterationResult:
    """Once it has timed out it stays empty until the next request."""

    def __init__(self):
        self.inbox, self.timeout, self.is_done = _Inbox(), 2, False

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.is_done:
            try:
                return await asyncio.wait_for(self.inbox.queue.get(), self.timeout)
            except asyncio.TimeoutError:
                self.is_done = True
        raise StopAsyncIteration


class LLM:
    __slots__ = ("_ids", "_is_dead", "_outputs", "_post", "_stats", "_stopped", "args")

    def __init__(self, model, **kwargs):
        for key in kwargs.keys() - TorchLlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = args = TorchLlmArgs(model=model, **kwargs)
        if args.guided_decoding_backend and args.skip_tokenizer_init:
            raise ValueError("guided decoding needs a tokenizer")
        if RELEASE.reports_usage and os.environ.get("TRTLLM_NO_USAGE_STATS") != "1":
            raise NotImplementedError("upstream would report its usage to NVIDIA here, and the stand-in does not")
        self._ids, self._outputs, self._stats, self._stopped = itertools.count(1), {}, None, threading.Event()
        self._is_dead = False
        size = args.tensor_parallel_size * args.pipeline_parallel_size
        if size == 1 and os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1":
            self._post = run_in_thread(load_checkpoint(args), self._deliver)
        elif os.environ.get("TLLM_SPAWN_PROXY_PROCESS") == "1" and size == int(os.environ["tllm_mpi_size"]):  # noqa: SIM112
            self._connect(leader_address())
        else:
            raise NotImplementedError("upstream would spawn its workers here, and the stand-in does not")

    def _connect(self, address):
        while not os.path.exists(address):
            time.sleep(0.01)
        leader = Client(address, "AF_UNIX")
        leader.send(self.args)
        leader.recv()
        self._post = leader.send
        forward_in_thread(leader.recv, self._deliver)

    def _deliver(self, kind, payload):
        if kind == "response":
            self._outputs[payload.request_id]._inbox.put(payload)
        elif kind == "stats" and self.args.enable_iter_perf_stats:
            self._stats.inbox.put(payload)
        elif kind == "died":
            self._is_dead = True
        elif kind == "stopped":
            self._stopped.set()

    def generate_async(
        self, inputs, sampling_params=None, lora_request=None, prompt_adapter_request=None, streaming=False
    ):
        if self._stopped.is_set():
            raise RuntimeError("LLM is shutting down")
        if sampling_params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:
            raise (ValueError if RELEASE.has_engines else RequestError)(
                f"The sum of prompt length ({len(inputs)}) should not exceed max_num_tokens"
            )
        try:
            request = sampling_params._to_request(inputs, streaming)
            assert not self._is_dead, "PyExecutor has already been shutdown."
        except Exception as error:
            raise RequestError(str(error)) from error
        self._stats = self._stats or IterationResult()
        self._stats.is_done = False
        output = RequestOutput(self, next(self._ids), inputs, sampling_params)
        self._outputs[output.request_id] = output
        self._post(("request", output.request_id, request))
        return output

    def get_stats_async(self, timeout=2):
        stats = self._stats or IterationResult()
        stats.timeout = timeout
        return stats

    def shutdown(self):
        if not self._stopped.is_set():
            self._post(("shutdown",))
            self._stopped.wait()
