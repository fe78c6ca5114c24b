import json
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pynvml
import pytest

from support import store
from tokenmill.executors.batches import completion_schema
from tokenmill.executors.protocol import ExecutorStats
from tokenmill.job.sampling import Sampling
from tokenmill.report.finish import finish_attempt
from tokenmill.stats import recorder as recorder_module
from tokenmill.stats.recorder import ReplicaRecord, ReplicaRecorder
from tokenmill.store.histogram import Histogram


class Clock:
    """Stands in for the wall clock, starting at the real time."""

    def __init__(self, monkeypatch):
        self.now = float(int(time.time()))
        monkeypatch.setattr(time, "time", lambda: self.now)


def completions(rows, n=1, **metrics):
    lines = [line | metrics for line in store.result_lines(rows, n)]
    return pa.RecordBatch.from_pylist(lines, completion_schema(Sampling()))


def tokens_of(rows):
    return sum(line["num_output_tokens"] for line in store.result_lines(rows))


def test_histograms_add_up_and_find_quantiles_within_a_percent():
    values = np.random.default_rng(0).lognormal(0, 3, 20_000)
    total = sum(map(Histogram.of, np.array_split(np.sort(values), 7)), Histogram.of([np.nan]))
    assert (total.count, total.least, total.most) == (len(values), values.min(), values.max())
    assert total.buckets == Histogram.of(values).buckets
    for share in (0.01, 0.5, 0.9, 0.99):
        assert total.quantile(share) == pytest.approx(np.quantile(values, share, method="inverted_cdf"), rel=0.01)


def test_answers_that_pile_up_at_a_limit_stay_in_its_bin():
    lengths = Histogram.of([0, 0, 7, 64, 64, 64])
    assert (lengths.bins(4, 17), lengths.quantile(0.9)) == ([2, 1, *[0] * 14, 3], 64)


def test_counts_agree_with_the_parts_over_attempts(tmp_path):
    store.run(tmp_path, 60, n=2, errors={4, 9}, stop_after=25)
    _, stats = store.run(tmp_path, 60, n=2, errors={4, 9})
    lines = store.stored_lines(tmp_path)
    assert json.loads((tmp_path / "stats.json").read_text()) == stats
    assert (stats["rows"], stats["samples"], stats["error_rows"]) == (60, 120, 2)
    assert stats["prompt_tokens"] == sum(line["num_prompt_tokens"] for line in lines if line["sample"] == 0)
    assert stats["output_tokens"] == sum(line["num_output_tokens"] for line in lines)
    assert stats["finish_reasons"] == Counter(line["finish_reason"] for line in lines)
    lengths = Counter(line["num_output_tokens"] for line in lines if not line["error"])
    assert stats["output_length"]["bins"][:5] == [lengths[length] for length in range(5)]
    assert [(each["outcome"], each["rows"]) for each in stats["attempts"]] == [("stopped", 25), ("complete", 35)]


def test_what_was_not_measured_is_null(tmp_path):
    with store.attempt_on(tmp_path, 5) as attempt:
        recorder, writer = ReplicaRecorder(attempt.staging(0), 0, "n1", []), store.writer_for(attempt)
        writer.add(store.results(range(5)), completions(range(5)))
        writer.commit()
        recorder.close()
        stats = finish_attempt(attempt)
    unmeasured = ["reused_tokens", "latency_seconds", "first_token_seconds", "seconds_per_token", "gpu_hours"]
    unmeasured += ["output_tokens_per_second", "output_tokens_per_second_per_gpu", "peak_gpu_memory_bytes"]
    assert {name: stats[name] for name in unmeasured} == dict.fromkeys(unmeasured)
    assert stats["timeline"]["gpu_memory_bytes"] is None and stats["hardware"]["gpu"] is None
    assert stats["peak_host_memory_bytes"] > 1e7 and stats["versions"]["pyarrow"] == pa.__version__


def test_metrics_survive_longer_versions_of_a_part_and_a_retry(tmp_path):
    with store.attempt_on(tmp_path, 3, n=2) as attempt:
        writer = store.writer_for(attempt)
        for row, latency in ((2, 3.0), (1, 5.0)):
            metrics = {"num_reused_tokens": 4, "first_token_seconds": 1.0, "latency_seconds": latency}
            writer.add(store.results([row], n=2), completions([row], n=2, **metrics), truncated_rows=[row])
            writer.commit()
        store.commit(writer, store.results([0], n=2, errors={0}))
    _, stats = store.run(tmp_path, 3, n=2, retry_errors=True)
    assert (stats["reused_tokens"], stats["truncated_rows"], stats["error_rows"]) == (8, 2, 0)
    assert [stats["latency_seconds"][name] for name in ("min", "mean", "max")] == [3, 4, 5]
    assert [stats["seconds_per_token"][name] for name in ("min", "max")] == [1, 4]  # 3 tokens in 2 s, and 2 in 4 s


def test_times_and_rates_add_up_over_replicas_and_attempts(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    with store.attempt_on(tmp_path, 30) as attempt:
        recorders = [ReplicaRecorder(attempt.staging(rank), rank, "n1", [], num_gpus=2) for rank in (0, 1)]
        for recorder in recorders:
            recorder.engine_starting()
            recorder.submitted(10)
        clock.now += 100
        for recorder in recorders:
            recorder.engine_ready()
        for rank, rows in enumerate((range(10), range(10, 20))):
            clock.now += 10
            writer = store.writer_for(attempt, rank)
            writer.add(store.results(rows), completions(rows))
            writer.commit()
            recorders[rank].close()
    clock.now += 5000  # that attempt never finished, and the job waits in a queue
    with store.attempt_on(tmp_path, 30) as attempt:
        recorder, rows = ReplicaRecorder(attempt.staging(0), 0, "n2", [], num_gpus=1), range(20, 30)
        clock.now += 30
        for tokens in (7, tokens_of(rows)):
            recorder.engine_starting()
            recorder.engine_ready()
            recorder.submitted(10)
            recorder.observe(ExecutorStats(3, tokens, 8, 0, {"preemptions": 2}, {"kv_used_fraction": tokens / 100}))
            clock.now += 15
        recorder.engine_failed("out of memory")
        writer = store.writer_for(attempt)
        writer.add(store.results(rows), completions(rows))
        writer.commit()
        recorder.close()
        stats = finish_attempt(attempt)
    expected = {
        "wall_seconds": 120 + 60,
        "startup_seconds": 100 + 30,
        "generation_seconds": 20 + 30,
        "idle_tail_seconds": (10 + 0) / 2,
        "output_tokens_per_second": tokens_of(range(30)) / 50,
        "output_tokens_per_second_per_gpu": tokens_of(range(30)) / (20 * 4 + 30),
        "gpu_hours": (120 * 4 + 60) / 3600,
        "repeated_rows": 10,
        "repeated_tokens": 7,
        "engine_failures": 1,
    }
    assert {name: stats[name] for name in expected} == pytest.approx(expected)
    assert stats["counters"] == {"steps": 6, "generated_tokens": 27, "preemptions": 4}
    assert stats["gauges"]["kv_used_fraction"] == pytest.approx({"mean": 0.135, "max": 0.2})
    assert [each["outcome"] for each in stats["attempts"]] == ["killed", "complete"]
    assert stats["timeline"]["attempt_starts"] == [0, 120]


def test_a_long_record_is_thinned_and_keeps_the_peak_of_gpu_memory(tmp_path, monkeypatch):
    """NVML is a stand-in here, and each reading of it moves the clock on by a second."""
    clock, used = Clock(monkeypatch), iter([5] * 700 + [9] + [5] * 2300)

    def memory(handle):
        clock.now += 1
        return SimpleNamespace(used=next(used, 4), total=10)

    answers = {"Init": None, "DeviceGetHandleByUUID": 1, "DeviceGetName": "H100", "SystemGetDriverVersion": "580"}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(recorder_module, "_host_memory_bytes", lambda: 1)
    with store.attempt_on(tmp_path, 1) as attempt:
        began, recorder = clock.now, ReplicaRecorder(attempt.staging(0), 0, "n1", ["GPU-a"])
        monkeypatch.setattr(recorder._save_now, "wait", lambda seconds: False)
        while clock.now < began + 3000:
            time.sleep(0.01)
        recorder.close()
        record = ReplicaRecord.model_validate_json((attempt.out.attempt(1) / "rank-0.json").read_text())
        stats = finish_attempt(attempt)
    assert 100 < len(record.readings) <= 240
    assert np.diff([reading.at for reading in record.readings]).max() < 60
    assert (stats["peak_gpu_memory_bytes"], stats["hardware"]["gpu"]) == (9, "H100")
    assert max(stats["timeline"]["gpu_memory_bytes"]) == 9


def test_the_size_of_the_file_does_not_grow_with_the_rows(tmp_path):
    for num_rows in (20, 20_000):
        store.run(tmp_path / str(num_rows), num_rows, errors=range(0, num_rows, 3))
    small, large = ((tmp_path / name / "stats.json").stat().st_size for name in ("20", "20000"))
    assert large < 1.1 * small
