"""The content of stats.json. Counts come from the parts, and times from what attempts and replicas recorded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from tokenmill.stats.history import AttemptHistory, read_history, seconds_between
from tokenmill.stats.recorder import Gauge, ReplicaRecord
from tokenmill.stats.timeline import timeline
from tokenmill.store.claim import live_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.histogram import Histogram
from tokenmill.store.manifest import Manifest
from tokenmill.store.scan import Contribution, PartScan

Stats = dict[str, Any]
_COUNTS = ("rows", "error_rows", "prompt_tokens", "output_tokens")
_NUM_BINS = 20


def compile_stats(out: OutputFolder, manifest: Manifest, scan: PartScan) -> Stats:
    history = read_history(out, scan)
    live = out.attempt_numbers()[-1] if live_owner(out) else None
    attempts = [_attempt_stats(attempt, is_live=attempt.number == live) for attempt in history]
    timed = [attempt for attempt in attempts if attempt["generation_seconds"]]
    on_gpus = [attempt for attempt in timed if attempt["gpus"]]
    replicas = [replica for attempt in history for replica in attempt.replicas]
    tally, measures, engine = scan.tally, scan.measures, manifest.job["engine"]
    return {
        "complete": scan.is_complete,
        "total_rows": manifest.num_rows,
        **{name: getattr(tally, name) for name in _COUNTS},
        "samples": tally.samples,
        "truncated_rows": measures.truncated_rows,
        "reused_tokens": measures.reused_tokens,
        "output_tokens_per_second": _ratio(_sum(timed, "output_tokens"), _sum(timed, "generation_seconds")),
        "rows_per_second": _ratio(_sum(timed, "rows"), _sum(timed, "generation_seconds")),
        "output_tokens_per_second_per_gpu": _ratio(
            _sum(on_gpus, "output_tokens"), sum(each["generation_seconds"] * each["gpus"] for each in on_gpus)
        ),
        **{
            name: _sum(attempts, name)
            for name in ("wall_seconds", "startup_seconds", "generation_seconds", "idle_tail_seconds", "gpu_hours")
        },
        **{name: _sum(attempts, name) for name in ("repeated_rows", "repeated_tokens", "engine_failures")},
        "model": engine["model"],
        "backend": manifest.backend,
        "random_weights": engine["weights"] == "random",
        "parts": len(scan.sound),
        "data_bytes": scan.file_bytes,
        "finish_reasons": dict(sorted(tally.finish_reasons.items())),
        "errors": {code: dict(cause) for code, cause in sorted(tally.errors.items(), key=lambda item: -item[1].rows)},
        "latency_seconds": _distribution(measures.latency_seconds),
        "first_token_seconds": _distribution(measures.first_token_seconds),
        "seconds_per_token": _distribution(measures.seconds_per_token),
        "prompt_length": _length_distribution(tally.prompt_lengths),
        "output_length": _length_distribution(tally.output_lengths),
        **_engine_stats(replicas),
        "versions": replicas[-1].versions if replicas else None,
        "hardware": replicas[-1].hardware if replicas else None,
        "attempts": attempts,
        "timeline": timeline(history),
    }


def _attempt_stats(attempt: AttemptHistory, is_live: bool) -> Stats:
    record = attempt.record
    is_running = is_live and not (record and record.outcome)
    replicas = [_replica_stats(replica, attempt, is_running) for replica in attempt.replicas]
    counts = {name: sum(getattr(each, name) for each in attempt.contributions.values()) for name in _COUNTS}
    idle_tails = [each["idle_tail_seconds"] for each in replicas if each["idle_tail_seconds"] is not None]
    return {
        "attempt": attempt.number,
        "outcome": record and (record.outcome or ("running" if is_running else "killed")),
        "failure": record and record.failure,
        "started_at": record and datetime.fromtimestamp(record.started_at, timezone.utc).isoformat("T", "seconds"),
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
        **{name: _sum(replicas, name) for name in ("repeated_rows", "repeated_tokens", "engine_failures")},
        "replicas": replicas,
    }


def _replica_stats(replica: ReplicaRecord, attempt: AttemptHistory, is_running: bool) -> Stats:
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
        **{name: getattr(committed, name) for name in _COUNTS},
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


def _engine_stats(replicas: list[ReplicaRecord]) -> Stats:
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


def _distribution(histogram: Histogram) -> Stats | None:
    if not histogram.count:
        return None
    percentiles = {f"p{percent}": histogram.quantile(percent / 100) for percent in (50, 90, 99)}
    return {"mean": histogram.total / histogram.count, "min": histogram.least, "max": histogram.most, **percentiles}


def _length_distribution(histogram: Histogram) -> Stats | None:
    if not (figures := _distribution(histogram)):
        return None
    width = int(histogram.most) // _NUM_BINS + 1
    whole = {name: round(value) for name, value in figures.items() if name != "mean"}
    return figures | whole | {"bin_width": width, "bins": histogram.bins(width, _NUM_BINS)}


def _sum(entries: Iterable[Stats], name: str) -> float | None:
    known = [entry[name] for entry in entries if entry[name] is not None]
    return sum(known) if known else None


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None
