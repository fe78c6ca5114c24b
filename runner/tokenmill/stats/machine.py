"""The software, hardware and memory of the machine that a replica runs on."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil

from tokenmill import __version__
from tokenmill.cluster.gpus import read_gpu

_PACKAGES = ("tensorrt_llm", "vllm", "torch", "triton", "transformers", "tokenizers", "pyarrow", "numpy", "mpi4py")


def software_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"tokenmill": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def host_memory_bytes() -> int:
    """Resident in this process and all below it, which include the engine."""
    this = psutil.Process()
    total = 0
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def gpu_memory_bytes(uuids: list[str]) -> int | None:
    """In use on the fullest of these GPUs."""
    return max((gpu.used_bytes for gpu in map(read_gpu, uuids) if gpu), default=None)


def describe_hardware(uuids: list[str]) -> dict[str, Any]:
    gpu = read_gpu(uuids[0]) if uuids else None
    return {
        "system": platform.platform(),
        "cpus": psutil.cpu_count(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu and gpu.model,
        "gpu_memory_bytes": gpu and gpu.total_bytes,
        "gpu_driver": gpu and gpu.driver,
    }
