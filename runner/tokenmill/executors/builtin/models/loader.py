"""What layers build themselves with: this rank's share of the weights, as products in the job's precision.

FP8 needs no calibration. An RMS norm's output has a known length, which bounds it and, by Cauchy-Schwarz, the keys
and values made from it; attention only averages values. FP8 is a floating format, so a scale set by such a bound costs
no precision unless the bound is very loose. Inputs with no useful bound are scaled token by token.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.executors.builtin.description import Description
from tokenmill.executors.builtin.kernels.operands import FP8_MAX, PER_TOKEN, PLAIN, Form
from tokenmill.executors.builtin.models.linear import Linear, make_linear
from tokenmill.executors.builtin.models.precision import Precision
from tokenmill.executors.builtin.models.shard import Shard
from tokenmill.executors.builtin.models.weights import ALL, Shape, Weight, Weights, concatenate

_UNEVEN_NORM = 32  # its largest weight over its median, beyond which a bound would leave most values subnormal


@dataclass(frozen=True)
class Loader:
    model: Description
    weights: Weights
    shard: Shard
    dtype: torch.dtype
    precision: Precision
    expert_parallel: int = 1
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def after_mixing(self) -> "Loader":
        """What follows the last mixer costs the most accuracy in FP8, and most of a prompt's tokens skip it."""
        if self.precision.fp8_checkpoint or not self.prefix.startswith(f"model.layers.{len(self.model.layers) - 1}."):
            return self
        return replace(self, precision=replace(self.precision, quantizes=False))

    def has(self, name: str) -> bool:
        return self.weights.shape_of(self.prefix + name) is not None

    def read(self, name: str, shape: Shape, *part: slice) -> Weight:
        return self.weights.read(self.prefix + name, shape, part)

    def vector(self, name: str, length: int, own: slice = ALL) -> Tensor:
        return self.read(name, (length,), own).to_float()

    def norm(self, name: str, length: int, own: slice = ALL) -> Tensor:
        return self.vector(f"{name}.weight", length, own) + self.model.norm_offset

    def rows(self, name: str, height: int, own: slice = ALL, bias: bool = False, width: int | None = None) -> Weight:
        """Some outputs of a projection, by default one of the residual."""
        weight = self.read(f"{name}.weight", (height, width or self.model.width), own)
        return replace(weight, bias=self.vector(f"{name}.bias", height, own)) if bias else weight

    def columns(self, name: str, width: int, own: slice, bias: bool = False) -> Weight:
        """Some inputs of a projection to the residual. The ranks' products are summed, so only one adds the bias."""
        weight = self.read(f"{name}.weight", (self.model.width, width), ALL, own)
        stored = self.vector(f"{name}.bias", self.model.width) if bias else None
        return replace(weight, bias=None if self.shard.rank else stored)

    def in_precision(self, weight: Weight, block: tuple[int, int] = (0, 0)) -> Weight:
        """In FP8 if its product is to run in it. A checkpoint's FP8 weights are taken as they are."""
        precision = self.precision
        if weight.scales is None and precision.quantizes:
            return weight.rounded(precision.block or block)
        # The product takes blocks of inputs 32 or more at a time.
        if weight.scales is not None and (precision.quantizes or precision.fp8_checkpoint) and weight.block % 32 == 0:
            return weight
        return Weight(weight.to(self.dtype), bias=weight.bias)

    def linear(self, *projections: Weight, input_bound: float | None = None) -> Linear:
        """Projections of one input as one product."""
        weight = self.in_precision(concatenate(projections))
        rounded = PER_TOKEN if input_bound is None else Form(input_bound / FP8_MAX)
        return make_linear(weight, self.dtype, PLAIN if weight.scales is None else rounded)


def scaled(part: slice, factor: int, offset: int = 0) -> slice:
    """From heads to their dims."""
    return slice(offset + part.start * factor, offset + part.stop * factor)


def norm_bound(norm: Tensor) -> float:
    return max(math.sqrt(len(norm)) * float(norm.abs().max()), 1e-6)


def input_bound(norm: Tensor | None) -> float | None:
    """For the product that follows a norm, where one scale for all tokens will do."""
    is_even = norm is not None and bool(norm.abs().max() <= _UNEVEN_NORM * norm.abs().median())
    return norm_bound(norm) if norm is not None and is_even else None


def output_bound(projection: Weight, norm: Tensor) -> float:
    bounds = (projection.to_float() * norm).norm(dim=1) * math.sqrt(len(norm))
    return max(float((bounds if projection.bias is None else bounds + projection.bias.abs()).max()), 1e-6)
