"""The execution loop. It speaks in messages, so that it can run in a thread or in another process.

Tests steer it through the environment. STANDIN_STEP_SECONDS slows each step. STANDIN_FAILING_STEPS lists the forward
passes that fail, counting from 0, and with STANDIN_FATAL set, an `LLM`'s executor dies of the first. While the file
STANDIN_GATE exists, an engine takes no more than `GATE_STEP` steps.
"""

import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorrt_llm._simulation.llama import Llama
from tensorrt_llm._simulation.sequences import Beams, Sequence, now
from tensorrt_llm._simulation.world import IDLE_SECONDS, check
from tensorrt_llm.bindings.results import FinishReason, Response

GATE_STEP = 15


@dataclass
class Engine:
    model: Llama
    sampler: Callable
    max_num_sequences: int
    max_beam_width: int
    max_input_len: int
    max_seq_len: int
    reuses_blocks: bool
    kv_tokens: int | None
    guided_decoding_config: Any
    tokens_per_block: int = 32
    max_draft_len: int = 0
    evicts: bool = False
    chunks: bool = True
    has_torch_sampler: bool = False
    is_llm: bool = False
    stream_interval: int = 1

    def __post_init__(self):
        if self.kv_tokens:  # the context shrinks to fit the cache, with only a warning
            self.max_seq_len = min(self.max_seq_len, self.kv_tokens)
            self.max_input_len = min(self.max_input_len, self.max_seq_len - 1)


class Scheduler:
    def __init__(self, engine, inbox, send):
        """`inbox()` yields the messages that have come, and `send(kind, payload)` answers."""
        self.engine, self.inbox, self.send = engine, inbox, send
        self.queued, self.active, self.cancelled = deque(), [], set()
        self.blocks, self.reused_blocks, self.missed_blocks = set(), 0, 0
        self.step_seconds = float(os.environ.get("STANDIN_STEP_SECONDS", 0))
        self.failing_steps = set(map(int, os.environ.get("STANDIN_FAILING_STEPS", "").split()))

    def run(self):
        """A shutdown cancels nothing: all that was enqueued runs to its end."""
        is_stopping, steps = False, itertools.count()
        while not is_stopping or self.queued or self.active:
            for kind, *payload in self.inbox():
                is_stopping |= kind == "shutdown"
                if kind == "request":
                    self.queued.append(payload)
                elif kind == "cancel":
                    self.cancelled.add(*payload)
            num_context_tokens = self._admit()
            if self.active:
                self._step(next(steps), num_context_tokens)
            time.sleep(self.step_seconds if self.active else IDLE_SECONDS)
        self.engine.model.dismiss_followers()
        self.send("stopped", None)

    def _admit(self):
        num_context_tokens = 0
        while self.queued and len(self.active) < self.engine.max_num_sequences:
            request_id, request = self.queued.popleft()
            try:
                max_tokens = self._validate(request)
            except RuntimeError as error:
                prefix = "" if self.engine.is_llm else "Encountered an error when fetching new request: "
                self.send("response", Response(request_id, request.client_id, prefix + str(error)))
                continue
            kind = Beams if request.sampling_config.beam_width > 1 else Sequence
            self.active.append(running := kind(request_id, request, max_tokens, self.engine))
            running.num_reused_blocks = self._reuse_blocks(request.input_token_ids)
            num_context_tokens += (
                len(request.input_token_ids) - running.num_reused_blocks * self.engine.tokens_per_block
            )
        return num_context_tokens

    def _validate(self, request):
        engine, length, config = self.engine, len(request.input_token_ids), request.sampling_config
        vocab_size = engine.model.config["vocab_size"]
        if engine.is_llm:
            check(max(request.input_token_ids) < vocab_size, "Token ID out of range")
            check(length < engine.max_seq_len, "`default_max_tokens` should be greater than 0")
            check(config.beam_width == engine.max_beam_width, "Request beam width is not equal to max_beam_width")
        else:
            check(-1 <= (request.end_id or 0) < vocab_size, f"EndId ({request.end_id}) is not within acceptable range")
        limit = engine.max_input_len
        check(length <= limit, f"Prompt length ({length}) exceeds maximum input length ({limit}).")
        check(config.beam_width <= engine.max_beam_width, "Requested beam width is larger than configured")
        max_tokens = min(request.max_tokens, engine.max_seq_len - length - engine.max_draft_len)
        if request.streaming and engine.evicts and not engine.chunks:
            check(length + max_tokens - 1 <= limit, "Request sequence length is potentially greater than max input")
        check(not request.guided_decoding_params or engine.guided_decoding_config, "GuidedDecoder is not setup")
        if config.beam_width == 1 and (config.num_return_sequences or 1) > 1:
            raise NotImplementedError("the stand-in does not model child requests")
        return max_tokens

    def _reuse_blocks(self, prompt):
        size = self.engine.tokens_per_block
        prefixes = {tuple(prompt[:end]) for end in range(size, len(prompt), size)}
        reused = len(prefixes & self.blocks)
        self.blocks |= prefixes if self.engine.reuses_blocks else set()
        self.reused_blocks += reused
        self.missed_blocks += len(prefixes) - reused
        return reused

    def _step(self, step, num_context_tokens):
        while step == GATE_STEP and os.path.exists(os.environ.get("STANDIN_GATE", "")):
            time.sleep(0.02)
        started, batch = time.monotonic(), self.active
        drafted, accepted = self._drafts(batch)
        self._evict()
        try:
            check(step not in self.failing_steps, "CUDA runtime error in cudaMallocAsync: out of memory")
            for running in batch:
                running.first_in_batch = batch[0]
                self._advance(running)
        except Exception as error:
            if "STANDIN_FATAL" in os.environ:
                self.send("died", None)
            prefix = "" if self.engine.is_llm else "Encountered an error in forwardAsync function: "
            responses = [Response(each.request_id, each.request.client_id, prefix + str(error)) for each in batch]
            self.active = []
        else:
            responses = [
                Response(each.request_id, each.request.client_id, None, each.result())
                for each in batch
                if self._has_response(each)
            ]
            self.active = [running for running in batch if not running.is_finished]
        drafts = [after - before for after, before in zip(self._drafts(batch), (drafted, accepted), strict=True)]
        self.send("stats", self._stats(step, len(batch), num_context_tokens, time.monotonic() - started, drafts))
        for response in responses:
            self.send("response", response)

    def _evict(self):
        """While the cache is over-full, the newest request is paused, and here resumed at once."""
        held = sum(len(running.request.input_token_ids) + running.num_steps for running in self.active)
        if self.engine.evicts and held > (self.engine.kv_tokens or held):
            self.active[-1].matcher = None  # its tokens become its prompt, so its grammar begins again

    def _advance(self, running):
        allotted = running.request.allotted_time_ms
        if running.request_id in self.cancelled:
            running.reason = FinishReason.CANCELLED
        elif allotted is not None and now() - running.admitted_at > allotted:
            running.reason = FinishReason.TIMED_OUT
        else:
            running.step()
            running.num_steps += 1
            running.first_token_at = running.first_token_at or now()

    def _has_response(self, running):
        is_due = running.num_steps == 1 or running.num_steps % self.engine.stream_interval == 0
        return running.is_finished or (running.request.streaming and is_due)

    @staticmethod
    def _drafts(batch):
        return sum(running.num_drafted for running in batch), sum(running.num_accepted for running in batch)

    def _num_blocks(self):
        engine = self.engine
        return (engine.kv_tokens or engine.max_num_sequences * engine.max_seq_len) // engine.tokens_per_block

    def _stats(self, step, num_scheduled, num_context_tokens, seconds, drafts):
        has_drafts = self.engine.is_llm and self.engine.max_draft_len
        return {
            "iter": step,
            "iterLatencyMS": seconds * 1000,
            "numActiveRequests": len(self.active),
            "numQueuedRequests": len(self.queued),
            "kvCacheStats": {
                "maxNumBlocks": self._num_blocks(),
                "tokensPerBlock": self.engine.tokens_per_block,
                "usedNumBlocks": len(self.active),
                "reusedBlocks": self.reused_blocks,
                "missedBlocks": self.missed_blocks,
            },
            "inflightBatchingStats": {
                "numScheduledRequests": num_scheduled,
                "numPausedRequests": 0,
                "numCtxTokens": num_context_tokens,
            },
            "specDecodingStats": {"numDraftTokens": drafts[0], "numAcceptedTokens": drafts[1]} if has_drafts else None,
        }


def run_in_thread(engine, deliver):
    """Returns the function that posts a message to it."""
    messages = queue.SimpleQueue()
    scheduler = Scheduler(engine, lambda: [messages.get() for _ in range(messages.qsize())], deliver)
    threading.Thread(target=scheduler.run, daemon=True).start()
    return messages.put


def forward_in_thread(receive, deliver):
    """Hand on what a scheduler in another process sends. If it dies, nothing is raised and nothing more comes."""

    def forward():
        kind = None
        while kind != "stopped":
            kind, payload = receive()
            deliver(kind, payload)

    threading.Thread(target=forward, daemon=True).start()
