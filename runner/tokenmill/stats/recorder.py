"""What a replica notes about itself. It is saved every few seconds, so a killed replica loses only its last ones."""

import math
import platform
import threading
from collections import Counter
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple

import psutil
from pydantic import BaseModel

from tokenmill import __version__
from tokenmill.cluster.gpus import read_gpu
from tokenmill.errors import JobFailed
from tokenmill.executors.protocol import ExecutorStats
from tokenmill.store.redact import redact
from tokenmill.store.staging import Staging

_READING_SECONDS = 1.0
_SAVE_SECONDS = 5.0
_MOST_READINGS = 240
_PACKAGES = ("tensorrt_llm", "vllm", "torch", "triton", "transformers", "tokenizers", "pyarrow", "numpy", "mpi4py")


class Reading(NamedTuple):
    at: float
    generated_tokens: int
    host_bytes: int
    gpu_bytes: int | None


class Gauge(BaseModel):
    readings: int = 0
    total: float = 0
    most: float = 0

    def __add__(self, other: "Gauge") -> "Gauge":
        most = max(self.most, other.most) if self.readings else other.most
        return Gauge(readings=self.readings + other.readings, total=self.total + other.total, most=most)


class ReplicaRecord(BaseModel):
    rank: int
    replica: int
    node: str
    num_gpus: int
    versions: dict[str, str | None] = {}
    hardware: dict[str, Any] = {}
    started_at: float
    ready_at: float | None = None
    first_submit_at: float | None = None
    last_seen_at: float
    engine_starts: int = 0
    engine_failures: int = 0
    last_failure: str | None = None
    submitted_rows: int = 0
    counters: dict[str, float] = {}
    """Over all starts of the engine."""
    gauges: dict[str, Gauge] = {}
    readings: list[Reading] = []

    @property
    def began_at(self) -> float | None:
        """When it first had both an engine and rows."""
        return max(self.ready_at, self.first_submit_at) if self.ready_at and self.first_submit_at else None


class ReplicaRecorder:
    """Its methods are quick and safe from any thread. Reading memory and saving happen on a thread of its own."""

    def __init__(self, staging: Staging, replica: int, node: str, gpus: list[str], num_gpus: int | None = None) -> None:
        assert staging.rank is not None
        now = staging.now()
        self._staging = staging
        self._record = ReplicaRecord(
            rank=staging.rank,
            replica=replica,
            node=node,
            num_gpus=num_gpus or len(gpus),
            started_at=now,
            last_seen_at=now,
        )
        self._earlier_starts: Counter[str] = Counter()
        self._latest: ExecutorStats | None = None
        self._reading_gap = _READING_SECONDS
        self._lock = threading.Lock()
        self._save_now = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._watch, args=(gpus,), name="recorder", daemon=True)
        self._thread.start()

    def engine_starting(self) -> None:
        with self._lock:
            self._record.engine_starts += 1
            self._earlier_starts, self._latest = self._counters(), None

    def engine_ready(self) -> None:
        self._record.ready_at = self._record.ready_at or self._staging.now()
        self._save_now.set()

    def engine_failed(self, reason: str) -> None:
        self._record.engine_failures += 1
        self._record.last_failure = redact(reason[:500])
        self._save_now.set()

    def submitted(self, num_rows: int) -> None:
        self._record.submitted_rows += num_rows
        if self._record.first_submit_at is None:
            self._record.first_submit_at = self._staging.now()
            self._save_now.set()

    def observe(self, stats: ExecutorStats) -> None:
        with self._lock:
            self._latest = stats
            if stats.running_sequences:  # an idle engine's readings say nothing of what limits it
                sequences = {"running_sequences": stats.running_sequences, "waiting_sequences": stats.waiting_sequences}
                gauges = self._record.gauges
                for name, value in (sequences | _finite(stats.gauges)).items():
                    gauges[name] = gauges.get(name, Gauge()) + Gauge(readings=1, total=value, most=value)

    def close(self) -> None:
        self._closed = True
        self._save_now.set()
        self._thread.join()

    def _counters(self) -> Counter[str]:
        counters = self._earlier_starts.copy()
        if stats := self._latest:
            counters.update(
                {"steps": stats.steps, "generated_tokens": stats.generated_tokens, **_finite(stats.counters)}
            )
        return counters

    def _watch(self, gpus: list[str]) -> None:
        self._record.versions, self._record.hardware = _software_versions(), _describe_hardware(gpus)
        path = self._staging.out.attempt(self._staging.attempt) / f"rank-{self._staging.rank}.json"
        saved_at, is_last = 0.0, False
        while not is_last:
            is_asked = self._save_now.wait(_READING_SECONDS if saved_at else 0)
            self._save_now.clear()
            is_last = self._closed
            self._take_reading(_host_memory_bytes(), _gpu_memory_bytes(gpus))
            if is_last or is_asked or self._staging.now() - saved_at >= _SAVE_SECONDS:
                with self._lock:
                    text = self._record.model_dump_json()
                with suppress(JobFailed):  # a fence or a full disk is for the part writer to report
                    self._staging.write(path, text, durable=is_last)
                saved_at = self._staging.now()

    def _take_reading(self, host_bytes: int, gpu_bytes: int | None) -> None:
        record, readings = self._record, self._record.readings
        with self._lock:
            record.last_seen_at = self._staging.now()
            record.counters = dict(self._counters())
            reading = Reading(
                record.last_seen_at, int(record.counters.get("generated_tokens", 0)), host_bytes, gpu_bytes
            )
            if len(readings) > 1 and readings[-1].at - readings[-2].at < self._reading_gap / 2:
                reading = _joined(readings.pop(), reading)
            readings.append(reading)
            if len(readings) > _MOST_READINGS:
                readings[1:] = map(_joined, readings[1::2], readings[2::2])
                self._reading_gap = 2 * (readings[-1].at - readings[0].at) / len(readings)


def _finite(figures: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def _joined(earlier: Reading, later: Reading) -> Reading:
    """Peaks of memory survive the thinning."""
    gpu_bytes = max((each.gpu_bytes for each in (earlier, later) if each.gpu_bytes is not None), default=None)
    return later._replace(host_bytes=max(earlier.host_bytes, later.host_bytes), gpu_bytes=gpu_bytes)


def _software_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"tokenmill": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def _host_memory_bytes() -> int:
    """Resident in this process and all below it, which include the engine."""
    this = psutil.Process()
    total = 0
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _gpu_memory_bytes(uuids: list[str]) -> int | None:
    """In use on the fullest of these GPUs."""
    return max((gpu.used_bytes for gpu in map(read_gpu, uuids) if gpu), default=None)


def _describe_hardware(uuids: list[str]) -> dict[str, Any]:
    gpu = read_gpu(uuids[0]) if uuids else None
    return {
        "system": platform.platform(),
        "cpus": psutil.cpu_count(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu and gpu.model,
        "gpu_memory_bytes": gpu and gpu.total_bytes,
        "gpu_driver": gpu and gpu.driver,
    }
