"""Matrix products, in the fastest form for each device and precision."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import FP8_MAX, to_fp8
from tokenmill.executors.builtin.models.weights import Weight

_HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


class Linear(Protocol):
    input_scale: float | None
    """Where set, the input is in FP8 and stands for its values times this."""

    def __call__(self, inputs: Tensor) -> Tensor: ...


def make_linear(weight: Weight, bias: Tensor | None, dtype: torch.dtype, input_bound: float | None = None) -> Linear:
    """With a bound on the magnitude of its inputs, the product runs in FP8."""
    if input_bound is None:
        return FloatLinear(weight.to_float().to(dtype), bias)
    if weight.scales is None:
        scale = weight.values.abs().max().float().clamp(min=1e-12) / FP8_MAX
        weight = Weight(to_fp8(weight.values, scale), scale.expand(len(weight.values), 1))
    kind = Fp8Linear if weight.values.is_cuda else EmulatedFp8Linear
    return kind(weight, bias, dtype, input_bound / FP8_MAX)


class FloatLinear:
    input_scale: float | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight.contiguous(), bias
        self._is_packed = weight.is_cpu and weight.dtype == torch.float32 and _HAS_ONEDNN
        if self._is_packed:  # oneDNN would otherwise rearrange the weights in every product
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 64)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._is_packed:
            return F.linear(inputs, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return product


class Fp8Linear:
    def __init__(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype, input_scale: float) -> None:
        assert weight.scales is not None
        self.input_scale: float | None = input_scale
        self._weight, self._bias, self._dtype = weight.values.contiguous().T, bias, dtype
        scales = weight.scales.T * input_scale
        # One scale for the whole product is the faster case.
        self._scales = scales[0, 0].clone() if bool((scales == scales[0, 0]).all()) else scales.contiguous()
        self._one = scales.new_ones(())

    def __call__(self, inputs: Tensor) -> Tensor:
        ones = self._one.repeat(len(inputs), 1) if self._scales.dim() else self._one
        return torch._scaled_mm(
            inputs, self._weight, ones, self._scales, self._bias, out_dtype=self._dtype, use_fast_accum=True
        )


class EmulatedFp8Linear:
    """The counterpart of `Fp8Linear`: the same rounded operands, multiplied in float32."""

    def __init__(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype, input_scale: float) -> None:
        self.input_scale: float | None = input_scale
        self._product = FloatLinear(weight.to_float() * input_scale, None if bias is None else bias.float())
        self._dtype = dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs.float()).to(self._dtype)
