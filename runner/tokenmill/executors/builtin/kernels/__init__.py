"""The operations of a forward pass, but for the products that torch does best.

`fused` has them as Triton kernels. `plain` has the same functions in torch: the CPU path, and the kernels' oracle.
Each name here calls the one that suits the device of its first argument.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from torch import Tensor

from tokenmill.executors.builtin.kernels.plain import attention, delta_net, experts, layer, sampling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _by_device(
    plain: Callable[Concatenate[Tensor, Arguments], Result],
) -> Callable[Concatenate[Tensor, Arguments], Result]:
    @functools.cache
    def fused() -> Callable[Concatenate[Tensor, Arguments], Result]:
        module = importlib.import_module(plain.__module__.replace(".plain.", ".fused."))  # Triton is slow to import
        return getattr(module, plain.__name__)  # type: ignore[no-any-return]

    def call(first: Tensor, /, *others: Arguments.args, **named: Arguments.kwargs) -> Result:
        return (fused() if uses_triton(first) else plain)(first, *others, **named)

    return call


add_norm = _by_device(layer.add_norm)
gate = _by_device(layer.gate)
quantize = _by_device(layer.quantize)
rotate_and_cache = _by_device(layer.rotate_and_cache)

attend = _by_device(attention.attend)
tile_tokens = _by_device(attention.tile_tokens)

route = _by_device(experts.route)
multiply = _by_device(experts.multiply)
combine = _by_device(experts.combine)

convolve = _by_device(delta_net.convolve)
delta_rule = _by_device(delta_net.delta_rule)
gated_norm = _by_device(delta_net.gated_norm)

draw = _by_device(sampling.draw)
penalize = _by_device(sampling.penalize)
rule_out = _by_device(sampling.rule_out)
