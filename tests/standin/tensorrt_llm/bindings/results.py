"""What an executor gives back. `executor` exports these."""

import enum
import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

record = dataclass(frozen=True, slots=True)
FinishReason = enum.Enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED")


@record
class TimingMetrics:
    arrival_time: timedelta
    first_scheduled_time: timedelta
    first_token_time: timedelta
    last_token_time: timedelta


@record
class KvCacheMetrics:
    num_reused_blocks: int


@record
class SpeculativeDecodingMetrics:
    total_accepted_draft_tokens: int
    total_draft_tokens: int


@record
class RequestPerfMetrics:
    timing_metrics: TimingMetrics
    kv_cache_metrics: KvCacheMetrics
    speculative_decoding: SpeculativeDecodingMetrics


@record
class Result:
    is_final: bool
    is_sequence_final: bool
    output_token_ids: list
    log_probs: list | None
    cum_log_probs: list | None
    finish_reasons: list
    decoding_iter: int
    request_perf_metrics: RequestPerfMetrics | None
    context_logits: Any
    sequence_index: int = 0


@record
class Response:
    request_id: int
    client_id: int | None
    _error: str | None
    _result: Result | None = None

    def has_error(self):
        return self._error is not None

    @property
    def error_msg(self):
        if self._error is None:
            raise RuntimeError("Cannot get the error message for a response without error")
        return self._error

    @property
    def result(self):
        if self._error is not None:
            raise RuntimeError(f"Cannot get the result for a response with an error: {self._error}")
        return self._result


@record
class IterationStats:
    _json: dict

    def to_json_str(self):
        return json.dumps(self._json)
