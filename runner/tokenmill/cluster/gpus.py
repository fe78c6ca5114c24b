"""The GPUs that this process can see, found without CUDA. Only this module talks to NVML."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pynvml

from tokenmill.errors import InvalidJob


@dataclass(frozen=True)
class Gpu:
    """One device, as one process sees it."""

    name: str
    """What CUDA_VISIBLE_DEVICES calls it there. Under cgroups, several GPUs of a node may each be called 0."""
    uuid: str | None = None
    """None where there is no driver to ask."""
    capability: tuple[int, int] = (9, 0)
    """Its compute capability. A GPU that cannot be asked, such as one that Slurm has yet to give, counts as recent."""
    memory_gb: int = 0
    """In GiB. 0 where it cannot be asked."""

    @property
    def identity(self) -> str:
        return self.uuid or self.name


@dataclass(frozen=True)
class GpuReading:
    model: str
    driver: str
    total_bytes: int
    used_bytes: int


def read_gpu(uuid: str) -> GpuReading | None:
    """None where NVML cannot say."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()  # only the first call costs anything, as NVML is never shut down
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        model, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
        return GpuReading(model, driver, int(memory.total), int(memory.used))
    return None


def visible_gpus(device: str = "auto") -> tuple[Gpu, ...]:
    """The GPUs for a job with this `engine.device`."""
    if device == "cpu":
        return ()
    gpus = select_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), _installed_uuids())
    if device == "cuda" and not any(gpu.uuid for gpu in gpus):
        raise InvalidJob("engine.device is cuda, but no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return tuple(map(_described, gpus))


def count_real_gpus(device: str = "auto") -> int:
    """The visible GPUs that a driver knows."""
    return 0 if device == "cpu" else sum(gpu.uuid is not None for gpu in visible_gpus())


def select_gpus(selection: str | None, uuids: Sequence[str] | None) -> tuple[Gpu, ...]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: indices or UUIDs, up to the first entry that names no device.

    With no driver (`uuids` is None), the entries are taken on trust.
    """
    if selection is None:
        return tuple(Gpu(str(index), uuid) for index, uuid in enumerate(uuids or ()))
    gpus: dict[str, Gpu] = {}
    for name in map(str.strip, selection.split(",")):
        gpu = _find_gpu(name, uuids)
        if gpu is None:
            break
        gpus.setdefault(gpu.identity, gpu)
    return tuple(gpus.values())


def _find_gpu(name: str, uuids: Sequence[str] | None) -> Gpu | None:
    if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
        return None
    if uuids is None:
        return Gpu(name)
    if name.startswith("MIG-"):
        return Gpu(name, name)
    if name.isdecimal():
        return Gpu(name, uuids[int(name)]) if int(name) < len(uuids) else None
    matches = [uuid for uuid in uuids if uuid.startswith(name)]
    return Gpu(name, matches[0]) if len(matches) == 1 else None


def _installed_uuids() -> list[str] | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    uuids = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # forbidden by a cgroup, or off the bus: CUDA skips it too
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    return uuids


def _described(gpu: Gpu) -> Gpu:
    if gpu.uuid:
        if reading := read_gpu(gpu.uuid):
            gpu = replace(gpu, memory_gb=round(reading.total_bytes / 2**30))
        with contextlib.suppress(pynvml.NVMLError):  # a MIG slice has none of its own
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
            return replace(gpu, capability=(major, minor))
    return gpu
