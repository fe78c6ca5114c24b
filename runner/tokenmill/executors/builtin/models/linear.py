"""Matrix products, in the fastest form for each device and precision. Each states the form of its input."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import Activation
from tokenmill.executors.builtin.kernels.operands import FP8, PLAIN, Form, Matrices, Scaled
from tokenmill.executors.builtin.models.weights import Weight

if TYPE_CHECKING:
    from tokenmill.executors.builtin.kernels.fused.hopper.gated_product import GatedProduct

# Private, and much faster for few tokens, as oneDNN otherwise rearranges the weights in every product.
_CAN_PREPACK = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
_HAS_BLOCK_PRODUCT = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
_BLOCK = 128


class Linear(ABC):
    form = PLAIN
    _gated_product: "GatedProduct | None" = None

    def __call__(self, inputs: Scaled) -> Scaled:
        """An input that is not yet in `form` takes one more pass."""
        return self._multiply(inputs if inputs.values.dtype == FP8 else kernels.quantize(inputs.applied(), self.form))

    def gated(self, inputs: Scaled, activation: Activation, form: Form) -> Scaled:
        """The first half of the outputs gates the second."""
        if self._gated_product and self._gated_product.suits(inputs.values):
            return self._gated_product(inputs, activation, form)
        return kernels.gate(*self(inputs), activation, form)

    @abstractmethod
    def _multiply(self, inputs: Scaled) -> Scaled: ...


def make_linear(weight: Weight, dtype: torch.dtype, form: Form = PLAIN) -> Linear:
    """In any form but the plain one, the weight is in FP8 and the product runs in it."""
    if form.scale is None:
        return FloatLinear(weight.to(dtype), weight.bias, dtype)
    if not kernels.uses_triton(weight.values):
        return EmulatedFp8Linear(weight, dtype, form)
    assert weight.scales is not None
    if weight.values.is_cuda and hasattr(torch, "_scaled_mm") and not any(size % 16 for size in weight.values.shape):
        capability, has_bias = torch.cuda.get_device_capability(weight.values.device), weight.bias is not None
        if bool((weight.scales == weight.scales[0, 0]).all()) and not (form.per_token and has_bias):
            return TorchFp8Linear(weight, dtype, form, weight.scales[0, 0])
        # Before Hopper, torch's product with a scale for each row can hang on a side stream.
        if not weight.block and capability >= (9, 0) and dtype == torch.bfloat16:
            return TorchFp8Linear(weight, dtype, form, weight.scales.T)
        if capability == (9, 0) and _HAS_BLOCK_PRODUCT and not has_bias and _is_in_square_blocks(weight):
            return TorchBlockFp8Linear(weight, dtype, form)
    return TritonFp8Linear(weight, dtype, form)


def _make_gated_product(weight: Tensor, scales: Tensor | None, dtype: torch.dtype) -> "GatedProduct":
    from tokenmill.executors.builtin.kernels.fused.hopper.gated_product import GatedProduct  # Triton is slow to import

    return GatedProduct(weight, scales, dtype)


def _is_in_square_blocks(weight: Weight) -> bool:
    """As cuBLAS takes them."""
    (height, width), scales = weight.values.shape, weight.scales
    if scales is None or weight.block != _BLOCK or height % _BLOCK or width % (4 * _BLOCK):
        return False
    return torch.equal(scales, scales[::_BLOCK].repeat_interleave(_BLOCK, 0))


def make_matrices(stack: Weight, form: Form) -> Matrices:
    """Outputs that share their scales store them once."""
    if stack.scales is None:
        return Matrices(stack.values.contiguous(), bias=stack.bias)
    scales, outputs = stack.scales, torch.arange(stack.values.shape[1], device=stack.values.device)
    span = next(
        span for span in (256, 128, 64, 2) if torch.equal(scales, scales[:, outputs // span * span + outputs % 2])
    )
    stored = scales[:, outputs % span < 2].mT.contiguous()
    return Matrices(stack.values.contiguous(), stored, span, stack.block, form.scale or 1.0, stack.bias)


class FloatLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight, self._bias = weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype)
        self._is_packed = weight.is_cpu and dtype == torch.float32 and _CAN_PREPACK
        if self._is_packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 64)
        if weight.is_cuda and bias is None and dtype.itemsize == 2:
            self._gated_product = _make_gated_product(self._weight, None, dtype)

    def _multiply(self, inputs: Scaled) -> Scaled:
        if self._is_packed:
            return Scaled(torch.ops.mkldnn._linear_pointwise(inputs.values, self._weight, self._bias, "none", [], ""))
        return Scaled(F.linear(inputs.values, self._weight, self._bias))


class TorchFp8Linear(Linear):
    """One scale for the whole product is the faster case, so there the tokens' scales are passed on."""

    def __init__(self, weight: Weight, dtype: torch.dtype, form: Form, scales: Tensor) -> None:
        assert form.scale is not None
        self.form, self._dtype = form, dtype
        self._weight, self._bias = weight.values.contiguous().T, None if weight.bias is None else weight.bias.to(dtype)
        self._scales = (scales * form.scale).flatten().view(scales.shape)
        self._one = self._scales.new_ones(())
        if self._bias is None:
            self._gated_product = _make_gated_product(self._weight.T, self._scales, dtype)

    def _multiply(self, inputs: Scaled) -> Scaled:
        own, passed_on = self._one, inputs.scales
        if self._scales.dim():
            own, passed_on = self._one.repeat(len(inputs.values), 1) if inputs.scales is None else inputs.scales, None
        product = torch._scaled_mm(
            inputs.values, self._weight, own, self._scales, self._bias, out_dtype=self._dtype, use_fast_accum=True
        )
        return Scaled(product, passed_on)


class TorchBlockFp8Linear(Linear):
    """It wants a scale for each block of a token's inputs too. In a floating format, one for each token is as good."""

    def __init__(self, weight: Weight, dtype: torch.dtype, form: Form) -> None:
        assert weight.scales is not None and form.scale is not None
        self.form, self._dtype = form, dtype
        self._weight, self._scales = weight.values.contiguous().T, (weight.scales[::_BLOCK] * form.scale).contiguous().T

    def _multiply(self, inputs: Scaled) -> Scaled:
        values, count = inputs.values, len(inputs.values)
        if count % 4:
            values = F.pad(values.view(torch.uint8), (0, 0, 0, -count % 4)).view(FP8)
        own = self._scales.new_empty((len(self._scales), len(values))).T
        own = own.fill_(1) if inputs.scales is None or count % 4 else own.copy_(inputs.scales)
        product = torch._scaled_mm(values, self._weight, own, self._scales, out_dtype=self._dtype)
        return Scaled(product[:count], inputs.scales if count % 4 else None)


class TritonFp8Linear(Linear):
    """The experts' product, with one expert. It takes any scales and any shape."""

    def __init__(self, weight: Weight, dtype: torch.dtype, form: Form) -> None:
        self.form, self._dtype, self._matrices = form, dtype, make_matrices(weight.stacked(), form)

    def _multiply(self, inputs: Scaled) -> Scaled:
        return Scaled(kernels.multiply(inputs.values, inputs.scales, self._matrices, self._dtype))


class EmulatedFp8Linear(Linear):
    """For the CPU: the same rounded operands, multiplied in float32."""

    def __init__(self, weight: Weight, dtype: torch.dtype, form: Form) -> None:
        assert form.scale is not None
        self.form, self._dtype = form, dtype
        self._product = FloatLinear(weight.to_float() * form.scale, weight.bias, torch.float32)

    def _multiply(self, inputs: Scaled) -> Scaled:
        return Scaled(self._product(Scaled(inputs.values.float(), inputs.scales)).values.to(self._dtype))
