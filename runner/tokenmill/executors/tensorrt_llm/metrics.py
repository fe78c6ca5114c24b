"""TensorRT-LLM's measurements, under our names."""

from collections import Counter
from typing import Any

from tokenmill.executors.protocol import ExecutorStats


class IterationTotals:
    """Adds up iteration statistics, in the JSON form that both APIs give."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.scheduled_requests = 0
        self._gauges: dict[str, float] = {}
        self._steps = 0

    def add(self, iteration: dict[str, Any]) -> None:
        self._steps += 1
        self.counters.update(iterations=1, iteration_seconds=iteration["iterLatencyMS"] / 1000)
        if batch := iteration.get("inflightBatchingStats"):
            self.scheduled_requests = batch["numScheduledRequests"]
            self.counters.update(prefill_tokens=batch["numCtxTokens"], preemptions=batch["numPausedRequests"])
        if cache := iteration.get("kvCacheStats"):  # these are running totals already
            self.counters["kv_reused_blocks"] = cache["reusedBlocks"]
            self.counters["kv_missed_blocks"] = cache["missedBlocks"]
            self._gauges["kv_used_fraction"] = cache["usedNumBlocks"] / max(cache["maxNumBlocks"], 1)
            self._gauges["kv_tokens"] = cache["maxNumBlocks"] * cache["tokensPerBlock"]

    def add_drafts(self, num_drafted: int, num_accepted: int) -> None:
        if num_drafted:
            self.counters.update(draft_tokens=num_drafted, accepted_draft_tokens=num_accepted)

    def stats(self, running_sequences: int) -> ExecutorStats:
        counters: dict[str, float] = dict(self.counters)
        return ExecutorStats(self._steps, 0, running_sequences, 0, counters, dict(self._gauges))


def timings(metrics: Any) -> dict[str, float]:
    """From a `RequestPerfMetrics`. Its clock is the worker's, and a time not yet reached is zero."""
    if metrics is None:
        return {}
    times = metrics.timing_metrics
    ends = {"first_token_seconds": times.first_token_time, "latency_seconds": times.last_token_time}
    seconds = {name: (end - times.first_scheduled_time).total_seconds() for name, end in ends.items()}
    return {name: value for name, value in seconds.items() if value >= 0}
