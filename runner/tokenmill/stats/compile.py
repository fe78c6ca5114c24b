"""The content of stats.json. Counts come from the parts, and times from what attempts and replicas recorded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from typing import TypeVar

from tokenmill.job.sampling import CONSTRAINTS
from tokenmill.stats.history import AttemptHistory, read_history, seconds_between
from tokenmill.stats.recorder import Gauge, ReplicaRecord
from tokenmill.stats.repeats import count_repeats
from tokenmill.stats.schema import (
    AttemptStats,
    Counts,
    Distribution,
    EngineStats,
    ErrorStats,
    LengthDistribution,
    ReplicaStats,
    Rework,
    Stats,
)
from tokenmill.stats.timeline import timeline
from tokenmill.store.claim import live_owner
from tokenmill.store.counts import ResultCounts
from tokenmill.store.folder import OutputFolder
from tokenmill.store.histogram import Histogram
from tokenmill.store.manifest import Manifest
from tokenmill.store.scan import Contribution, PartScan

Number = TypeVar("Number", int, float)
_NUM_BINS = 20


def compile_stats(out: OutputFolder, manifest: Manifest, scan: PartScan) -> Stats:
    history = read_history(out, scan)
    live = out.attempt_numbers()[-1] if live_owner(out) else None
    attempts = [_attempt_stats(attempt, is_live=attempt.number == live) for attempt in history]
    timed = [(attempt, seconds) for attempt in attempts if (seconds := attempt["generation_seconds"])]
    on_gpus = [(attempt, seconds * gpus) for attempt, seconds in timed if (gpus := attempt["gpus"])]
    replicas = [replica for attempt in history for replica in attempt.replicas]
    counts, metrics, engine = scan.counts, scan.metrics, manifest.job["engine"]
    sampling = manifest.job["sampling"]
    is_scoring = bool(manifest.job["input"].get("answer")) or not (sampling["max_tokens"] or counts.output_tokens)
    return {
        "complete": scan.is_complete,
        "total_rows": manifest.num_rows,
        **_counts([counts]),
        "samples": counts.samples,
        "truncated_rows": metrics.truncated_rows,
        "dropped_rows": counts.finish_reasons.get("dropped", 0),
        "identical_answers": None if is_scoring or manifest.job.get("rollout") else count_repeats(sorted(scan.sound)),
        "reused_tokens": metrics.reused_tokens,
        "output_tokens_per_second": _rate((each["output_tokens"], seconds) for each, seconds in timed),
        "prompt_tokens_per_second": _rate((each["prompt_tokens"], seconds) for each, seconds in timed),
        "rows_per_second": _rate((each["rows"], seconds) for each, seconds in timed),
        "output_tokens_per_second_per_gpu": _rate((each["output_tokens"], seconds) for each, seconds in on_gpus),
        "wall_seconds": _sum(each["wall_seconds"] for each in attempts),
        "startup_seconds": _sum(each["startup_seconds"] for each in attempts),
        "generation_seconds": _sum(each["generation_seconds"] for each in attempts),
        "idle_tail_seconds": _sum(each["idle_tail_seconds"] for each in attempts),
        "gpu_hours": _sum(each["gpu_hours"] for each in attempts),
        **_rework(attempts),
        "model": engine["model"],
        "backend": manifest.backend,
        "random_weights": engine["weights"] == "random",
        "scoring": is_scoring,
        "constrained": any(sampling[option] or option in sampling["columns"] for option in CONSTRAINTS),
        "parts": len(scan.sound),
        "data_bytes": scan.file_bytes,
        "finish_reasons": dict(sorted(counts.finish_reasons.items())),
        "errors": {
            code: ErrorStats(rows=cause.rows, first_row=cause.first_row, first_message=cause.first_message)
            for code, cause in sorted(counts.errors.items(), key=lambda item: -item[1].rows)
        },
        "latency_seconds": _distribution(metrics.latency_seconds),
        "first_token_seconds": _distribution(metrics.first_token_seconds),
        "seconds_per_token": _distribution(metrics.seconds_per_token),
        "prompt_length": _length_distribution(counts.prompt_lengths),
        "output_length": _length_distribution(counts.output_lengths),
        **_engine_stats(replicas),
        "versions": replicas[-1].versions if replicas else None,
        "hardware": replicas[-1].hardware if replicas else None,
        "attempts": attempts,
        "timeline": timeline(history),
    }


def _attempt_stats(attempt: AttemptHistory, is_live: bool) -> AttemptStats:
    record = attempt.record
    is_running = is_live and not (record and record.outcome)
    replicas = [_replica_stats(replica, attempt, is_running) for replica in attempt.replicas]
    counts = _counts(list(attempt.contributions.values()))
    idle_tails = [each["idle_tail_seconds"] for each in replicas if each["idle_tail_seconds"] is not None]
    return {
        "attempt": attempt.number,
        "outcome": record.outcome or ("running" if is_running else "killed") if record else None,
        "failure": record.failure if record else None,
        "started_at": datetime.fromtimestamp(record.started_at, timezone.utc).isoformat("T", "seconds")
        if record
        else None,
        **counts,
        "output_tokens_per_second": _ratio(counts["output_tokens"], attempt.generation_seconds),
        "wall_seconds": attempt.wall_seconds,
        "startup_seconds": attempt.startup_seconds,
        "generation_seconds": attempt.generation_seconds,
        "idle_tail_seconds": _ratio(sum(idle_tails), len(idle_tails)),
        "gpus": attempt.num_gpus if replicas else None,
        "gpu_hours": attempt.wall_seconds * attempt.num_gpus / 3600
        if attempt.wall_seconds and attempt.num_gpus
        else None,
        **_rework(replicas),
        "replicas": replicas,
    }


def _replica_stats(replica: ReplicaRecord, attempt: AttemptHistory, is_running: bool) -> ReplicaStats:
    committed = attempt.contributions.get(replica.rank, Contribution())
    last_commit_at = committed.last_commit_at or None
    generation_seconds = seconds_between(replica.began_at, last_commit_at)
    # What went into the engine and is in none of its parts has to run again, or already has.
    repeated_rows = max(0, replica.submitted_rows - committed.executed_rows)
    surplus_tokens = max(0, int(replica.counters.get("generated_tokens", 0)) - committed.generated_tokens)
    return {
        "replica": replica.replica,
        "node": replica.node,
        "gpus": replica.num_gpus,
        "gpu": replica.hardware.get("gpu"),
        **_counts([committed]),
        "output_tokens_per_second": _ratio(committed.output_tokens, generation_seconds),
        "load_seconds": seconds_between(replica.started_at, replica.ready_at),
        "generation_seconds": generation_seconds,
        "idle_tail_seconds": seconds_between(last_commit_at, attempt.last_commit_at),
        "repeated_rows": None if is_running else repeated_rows,
        "repeated_tokens": None if is_running else surplus_tokens if repeated_rows else 0,
        "engine_starts": replica.engine_starts,
        "engine_failures": replica.engine_failures,
        "last_failure": replica.last_failure,
        **_engine_stats([replica]),
    }


def _engine_stats(replicas: list[ReplicaRecord]) -> EngineStats:
    counters: Counter[str] = Counter()
    gauges: dict[str, Gauge] = defaultdict(Gauge)
    for replica in replicas:
        counters.update(replica.counters)
        for name, gauge in replica.gauges.items():
            gauges[name] += gauge
    readings = [reading for replica in replicas for reading in replica.readings]
    return {
        "peak_host_memory_bytes": max((reading.host_bytes for reading in readings), default=None),
        "peak_gpu_memory_bytes": max(filter(None, (reading.gpu_bytes for reading in readings)), default=None),
        "counters": {name: int(value) if value == int(value) else value for name, value in counters.items()},
        "gauges": {name: {"mean": gauge.total / gauge.readings, "max": gauge.most} for name, gauge in gauges.items()},
    }


def _counts(sources: Sequence[ResultCounts | Contribution]) -> Counts:
    return {
        "rows": sum(each.rows for each in sources),
        "error_rows": sum(each.error_rows for each in sources),
        "prompt_tokens": sum(each.prompt_tokens for each in sources),
        "output_tokens": sum(each.output_tokens for each in sources),
    }


def _rework(entries: Sequence[Rework]) -> Rework:
    return {
        "repeated_rows": _sum(each["repeated_rows"] for each in entries),
        "repeated_tokens": _sum(each["repeated_tokens"] for each in entries),
        "engine_failures": _sum(each["engine_failures"] for each in entries),
    }


def _distribution(histogram: Histogram, rounded: Callable[[float], float] = float) -> Distribution | None:
    if not histogram.count:
        return None
    least, most, p50, p90, p99 = map(
        rounded, (histogram.least, histogram.most, *map(histogram.quantile, (0.5, 0.9, 0.99)))
    )
    return {"mean": histogram.total / histogram.count, "min": least, "max": most, "p50": p50, "p90": p90, "p99": p99}


def _length_distribution(histogram: Histogram) -> LengthDistribution | None:
    if not (distribution := _distribution(histogram, round)):
        return None
    width = int(histogram.most) // _NUM_BINS + 1
    return {**distribution, "bin_width": width, "bins": histogram.bins(width, _NUM_BINS)}


def _sum(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _rate(amounts_and_seconds: Iterable[tuple[int, float]]) -> float | None:
    pairs = list(amounts_and_seconds)
    return _ratio(sum(amount for amount, _ in pairs), sum(seconds for _, seconds in pairs))


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None
