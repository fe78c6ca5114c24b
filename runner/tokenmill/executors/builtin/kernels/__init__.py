"""The operations between the matrix products.

`fused` has them as Triton kernels. `plain` has the same functions in torch: the CPU path, and the kernels' oracle.
"""

from types import ModuleType

import torch


def kernels_for(device: torch.device) -> ModuleType:
    if device.type == "cuda":
        from tokenmill.executors.builtin.kernels import fused

        return fused
    from tokenmill.executors.builtin.kernels import plain

    return plain
