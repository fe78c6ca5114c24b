"""A request as it runs: one sampled sequence, or a group of beams."""

import json
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np

from tensorrt_llm._simulation.llama import log_softmax
from tensorrt_llm.bindings.results import (
    FinishReason,
    KvCacheMetrics,
    RequestPerfMetrics,
    Result,
    SpeculativeDecodingMetrics,
    TimingMetrics,
)


def now():
    return timedelta(seconds=time.monotonic())


class Running:
    """What sequences and beams share."""

    def __init__(self, request_id, request, max_tokens, engine):
        self.request_id, self.request, self.max_tokens, self.engine = request_id, request, max_tokens, engine
        self.end_id = -1 if request.end_id is None else request.end_id
        self.reason = FinishReason.NOT_FINISHED
        self.num_steps = self.num_sent = self.num_drafted = self.num_accepted = self.num_reused_blocks = 0
        self.admitted_at, self.first_token_at = now(), timedelta()
        self.prompt_logprobs = self.first_in_batch = None

    @property
    def is_finished(self):
        return self.reason != FinishReason.NOT_FINISHED

    def prefill(self):
        hidden, cache = self.engine.model.forward(self.request.input_token_ids, None)
        if self.engine.is_llm and self.request.output_config.return_context_logits:
            self.prompt_logprobs = log_softmax(self.engine.model.logits(hidden))
        return hidden[-1], cache

    def _result(self, **fields):
        timing = TimingMetrics(
            self.admitted_at, self.admitted_at, self.first_token_at, now() if self.is_finished else timedelta()
        )
        drafts = SpeculativeDecodingMetrics(self.num_accepted, self.num_drafted)
        metrics = RequestPerfMetrics(timing, KvCacheMetrics(self.num_reused_blocks), drafts)
        output = self.request.output_config
        if not (self.request.streaming or output.exclude_input_from_output):
            fields["output_token_ids"] = [self.request.input_token_ids + ids for ids in fields["output_token_ids"]]
        if not output.return_log_probs:
            fields |= {"log_probs": None, "cum_log_probs": None}
        return Result(
            is_final=self.is_finished,
            is_sequence_final=self.is_finished,
            decoding_iter=self.num_steps,
            request_perf_metrics=metrics if output.return_perf_metrics else None,
            context_logits=self.prompt_logprobs,
            **fields,
        )


class Sequence(Running):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ids, self.logprobs, self.total = [], [], 0.0
        self.generator = np.random.default_rng(self.request.sampling_config.seed or 0)
        self.matcher = self.cache = None

    def step(self):
        """A speculative engine drafts the last token again. That is right often enough to give steps of two."""
        if self.matcher is None and self.request.guided_decoding_params:
            self.matcher = self._compile(self.request.guided_decoding_params)
        draft = self.ids[-1] if self.engine.max_draft_len and self.ids else None
        self._advance()
        self.num_drafted += draft is not None
        if draft is not None and self.ids[-1] == draft and not self.is_finished:
            self.num_accepted += 1
            self._advance()

    def _advance(self):
        if self.cache is None:
            hidden, self.cache = self.prefill()
        else:
            (hidden,), self.cache = self.engine.model.forward(self.ids[-1:], self.cache)
        logits = self.engine.model.logits(hidden)
        if self.matcher:
            logits = np.where(np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) > 0, logits, -np.inf)
        token, logprobs = self.engine.sampler(logits, self)
        if self.matcher:
            self.matcher.consume_token(token)
        self.total += float(logprobs[token])
        if token != self.end_id or self.engine.has_torch_sampler:
            self.ids.append(token)
            self.logprobs.append(logprobs if self.engine.is_llm else float(logprobs[token]))
        text = self.request.input_token_ids + self.ids  # so a stop word may begin in the prompt
        is_full = len(self.ids) >= self.max_tokens
        if token == self.end_id:
            self.reason = FinishReason.END_ID
        elif any(text[-len(word) :] == word for word in self.request.stop_words or ()):
            self.reason = FinishReason.LENGTH if is_full and self.engine.has_torch_sampler else FinishReason.STOP_WORDS
        elif is_full:
            self.reason = FinishReason.LENGTH

    def _compile(self, guided):
        """llguidance plays xgrammar. A bad guide fails the whole forward pass, as it does upstream."""
        import llguidance

        kind = {"JSON_SCHEMA": "json_schema", "REGEX": "regex", "EBNF_GRAMMAR": "gbnf"}[guided.guide_type.name]
        config = self.engine.guided_decoding_config
        vocabulary = json.loads(config.tokenizer_str)["model"]["vocab"]
        assert all(config.encoded_vocab[index] == token for token, index in vocabulary.items())
        size = self.engine.model.config["vocab_size"]
        tokenizer = llguidance.LLTokenizer(config.tokenizer_str, n_vocab=size, eos_token=config.stop_token_ids[0])
        matcher = llguidance.LLMatcher(tokenizer, llguidance.grammar_from(kind, guided.guide), log_level=0)
        if matcher.is_error():
            raise RuntimeError(matcher.get_error())
        return matcher

    def result(self):
        new, self.num_sent = self.ids[self.num_sent :], len(self.ids)
        return self._result(
            output_token_ids=[new],
            log_probs=[self.logprobs[:]],
            cum_log_probs=[self.total],
            finish_reasons=[self.reason],
        )


@dataclass
class Beam:
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    total: float = 0.0
    score: float = 0.0
    cache: list | None = None


class Beams(Running):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.config = self.request.sampling_config
        self.live, self.ended = [Beam()], []

    def step(self):
        width, distributions = self.config.beam_width, []
        for beam in self.live:
            if beam.ids:
                (hidden,), beam.cache = self.engine.model.forward(beam.ids[-1:], beam.cache)
            else:
                hidden, beam.cache = self.prefill()
            distributions.append(log_softmax(self.engine.model.logits(hidden)))
        totals = np.array(distributions) + [[beam.total] for beam in self.live]
        length, parents, self.live = len(self.live[0].ids) + 1, self.live, []
        ends = [[self.end_id], *(self.request.stop_words or ())]
        for place, index in enumerate(np.argsort(-totals, axis=None)[: (len(ends) + 1) * width]):
            origin, token = divmod(int(index), totals.shape[1])
            parent, logprobs, total = parents[origin], distributions[origin], float(totals[origin, token])
            child = replace(parent, total=total, score=total / length ** (self.config.length_penalty or 0))
            if token != self.end_id or self.engine.has_torch_sampler:
                child.ids = [*parent.ids, token]
                child.logprobs = [*parent.logprobs, logprobs if self.engine.is_llm else float(logprobs[token])]
            if [token] in ends:
                self.ended += [child] * (place < width)
            elif len(self.live) < width:
                self.live.append(child)
        self.ended = sorted(self.ended, key=lambda beam: -beam.score)[:width]
        stops_early = self.config.early_stopping in (None, 1)
        if length == self.max_tokens:
            self.reason = FinishReason.LENGTH
        elif len(self.ended) == width and (stops_early or self.ended[-1].score >= self.live[0].score):
            self.reason, self.live = FinishReason.END_ID, []

    def result(self):
        """All beams whole. The reasons are those of the search, and do not follow the ranking."""
        beams = sorted(self.ended + self.live, key=lambda beam: -beam.score)
        beams = beams[: self.config.num_return_sequences or self.config.beam_width]
        return self._result(
            output_token_ids=[beam.ids[:] for beam in beams],
            log_probs=[beam.logprobs[:] for beam in beams],
            cum_log_probs=[beam.total for beam in beams],
            finish_reasons=[self.reason] * len(beams),
        )
