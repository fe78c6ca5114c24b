"""What the engine's GPUs can do, asked of NVML."""

import os

import pynvml


def gpus_page_context() -> bool:
    """Paged context attention needs compute capability 8. With no driver to ask, the engine's build is trusted."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return True
    try:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # an engine's GPUs are all alike
        if not first.isdecimal():  # a UUID, perhaps cut short, or a MIG slice, which only such GPUs have
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            handle = next((each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(first)), None)
        else:
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(first))
        return handle is None or bool(pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0] >= 8)
    finally:
        pynvml.nvmlShutdown()
