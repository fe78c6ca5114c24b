"""The software, hardware and memory of the machine that a replica runs on."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil
import pynvml

from tokenmill import __version__

_PACKAGES = ("tensorrt_llm", "torch", "triton", "transformers", "tokenizers", "pyarrow", "numpy", "mpi4py")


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


class Gpus:
    """A replica's GPUs on this node, as far as NVML can see them."""

    def __init__(self, names: list[str]) -> None:
        self._handles: list[Any] = []
        if names:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = [_handle(name) for name in names]

    def used_bytes(self) -> int | None:
        """On the fullest."""
        with suppress(pynvml.NVMLError):
            return max((int(pynvml.nvmlDeviceGetMemoryInfo(handle).used) for handle in self._handles), default=None)
        return None

    def hardware(self) -> dict[str, Any]:
        hardware = {
            "system": platform.platform(),
            "cpus": psutil.cpu_count(),
            "host_memory_bytes": psutil.virtual_memory().total,
            "gpu": None,
            "gpu_memory_bytes": None,
            "gpu_driver": None,
        }
        if self._handles:
            with suppress(pynvml.NVMLError):
                hardware["gpu"] = pynvml.nvmlDeviceGetName(self._handles[0])
                hardware["gpu_driver"] = pynvml.nvmlSystemGetDriverVersion()
                hardware["gpu_memory_bytes"] = int(pynvml.nvmlDeviceGetMemoryInfo(self._handles[0]).total)
        return hardware


def _handle(name: str) -> Any:
    return pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
