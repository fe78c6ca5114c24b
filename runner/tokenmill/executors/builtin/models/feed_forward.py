"""A gated MLP, and a mixture of them. Each returns this rank's part of a sum."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import Activation, ExpertsSpec, MlpSpec
from tokenmill.executors.builtin.kernels import mxfp4
from tokenmill.executors.builtin.kernels.operands import FP8, PER_TOKEN, PLAIN, Join, Matrices, Routes, Scaled
from tokenmill.executors.builtin.models.linear import make_matrices
from tokenmill.executors.builtin.models.loader import Loader, scaled
from tokenmill.executors.builtin.models.weights import ALL, Weight, concatenate

_LOADED_AT_ONCE = 2**26  # weights, which are in float32 while they are rounded


class Mlp:
    def __init__(self, spec: MlpSpec, loader: Loader) -> None:
        own, self._activation = loader.shard.part(spec.width), spec.activation
        self._gate_up = loader.linear(*_read_gate_and_up(spec, loader, own))
        self._down = loader.linear(loader.columns("down_proj", spec.width, own, spec.bias))
        self.form = self._gate_up.form

    def __call__(self, x: Scaled) -> Scaled:
        return self._down(self._gate_up.gated(x, self._activation, self._down.form))


class Experts:
    """Every rank sees every token. It has some of the experts, and of each some of the width."""

    form = PLAIN  # the router's input is never rounded

    def __init__(self, spec: ExpertsSpec, layer: Loader, usage: Tensor) -> None:
        loader, width = layer.under("mlp"), layer.model.width
        self._spec, self._usage = spec, usage
        self._own, self._gate_up, self._down = _load_experts(spec, loader.under("experts"))
        self._shared = None
        self._router_bias = loader.vector("gate.bias", spec.count) if spec.expert.bias else None
        self._choice_bias = (
            loader.vector("gate.e_score_correction_bias", spec.count) if spec.routing.by_sigmoid else None
        )
        self._expert_scales = None
        if spec.sharing == "normed apart":
            router = (
                layer.rows("router.proj", spec.count).to_float() * layer.vector("router.scale", width) * width**-0.5
            )
            self._expert_scales = layer.vector("router.per_expert_scale", spec.count)
        else:
            router = loader.rows("gate", spec.count).to_float()
            self._shared = spec.shared and Mlp(spec.shared, loader.under("shared_experts"))
        if spec.sharing == "gated":  # 8 rows, as cuBLAS is slow for an odd number
            router = torch.cat([router, loader.rows("shared_expert_gate", 1).to_float().expand(8, -1)])
        self._router = router.to(loader.dtype).T

    def __call__(self, x: Scaled, router_input: Tensor | None = None) -> Scaled:
        spec, logits = self._spec, _in_float32(x.values if router_input is None else router_input, self._router)
        if self._router_bias is not None:
            logits += self._router_bias
        routes = kernels.route(
            logits[:, : spec.count], spec.routing, self._choice_bias, self._expert_scales, self._own, self._usage
        )
        inputs = kernels.quantize(x.values, PER_TOKEN) if self._gate_up.values.dtype == FP8 else x
        gated = _multiply(inputs, self._gate_up, x.values.dtype, routes, spec.expert.activation)
        outputs = _multiply(Scaled(gated), self._down, x.values.dtype, routes)
        shared = self._shared(inputs if self._shared.form == PER_TOKEN else x) if self._shared else None
        shared_logits = logits[:, spec.count] if spec.sharing == "gated" else None
        return Scaled(kernels.combine(outputs, routes.weights, shared and shared.applied(), shared_logits))


class MlpBesideExperts:
    """Gemma 4's: the two have norms of their own, before and after. Its input has had a norm with no weight."""

    form = PLAIN

    def __init__(self, spec: ExpertsSpec, layer: Loader, usage: Tensor) -> None:
        assert spec.shared
        self._mlp, self._experts = Mlp(spec.shared, layer.under("mlp")), Experts(spec, layer, usage)
        names = (
            "pre_feedforward_layernorm",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        )
        self._norms = [layer.norm(name, layer.model.width) for name in names]
        self._shard, self._eps = layer.shard, layer.model.eps

    def __call__(self, x: Scaled) -> Scaled:
        mlp_input, experts_input = (Scaled((x.values * weight).to(x.values.dtype)) for weight in self._norms[:2])
        total = torch.zeros_like(x.values)
        for update, norm in zip(
            (self._mlp(mlp_input), self._experts(experts_input, x.values)), self._norms[2:], strict=True
        ):
            join = Join(norm, update_factor=1 / self._shard.size)  # every rank has the whole of it
            kernels.add_norm(total, Scaled(self._shard.sum(update.applied())), join, None, self._eps)
        return Scaled(total)


def _in_float32(inputs: Tensor, matrix: Tensor) -> Tensor:
    """In 16 bits, experts' logits would often tie."""
    if inputs.is_cuda and inputs.dtype != torch.float32:
        return torch.mm(inputs, matrix, out_dtype=torch.float32)
    return inputs.float() @ matrix.float()


def _multiply(
    inputs: Scaled, matrices: Matrices, dtype: torch.dtype, routes: Routes, activation: Activation | None = None
) -> Tensor:
    if matrices.values.dtype == FP8 != inputs.values.dtype:
        inputs = kernels.quantize(inputs.values, PER_TOKEN)
    return kernels.multiply(inputs.values, inputs.scales, matrices, dtype, routes, activation)


def _read_gate_and_up(spec: MlpSpec, loader: Loader, own: slice) -> list[Weight]:
    if loader.has("gate_up_proj.weight"):
        return [loader.rows("gate_up_proj", 2 * spec.width, scaled(own, 1, start)) for start in (0, spec.width)]
    return [loader.rows(name, spec.width, own, spec.bias) for name in ("gate_proj", "up_proj")]


def _load_experts(spec: ExpertsSpec, loader: Loader) -> tuple[range, Matrices, Matrices]:
    """This rank's experts; their gate and up projections, with rows that alternate; and their down projections."""
    by_expert, by_width = loader.shard.split(loader.expert_parallel)
    experts, own = by_expert.heads(spec.count), by_width.part(spec.expert.width)
    count, inner, width = spec.count, spec.expert.width, loader.model.width

    def stack(read: Callable[[slice], Weight]) -> Matrices:
        step = max(1, _LOADED_AT_ONCE // (2 * inner * width))
        pieces = (
            read(slice(first, min(first + step, experts.stop))) for first in range(experts.start, experts.stop, step)
        )
        return make_matrices(concatenate([loader.in_precision(piece, (1, 0)) for piece in pieces], -3), PER_TOKEN)

    if loader.precision.mxfp4_experts:
        blocks = slice(own.start // mxfp4.BLOCK, own.stop // mxfp4.BLOCK)
        gate_up = _read_mxfp4(loader, "gate_up_proj", (count, 2 * inner, width), experts, scaled(own, 2), ALL)
        down = _read_mxfp4(loader, "down_proj", (count, width, inner), experts, ALL, blocks)
    elif spec.expert.bias:  # gpt-oss stores them transposed, and alternating already
        gate_up = stack(
            lambda some: Weight(
                loader.read("gate_up_proj", (count, width, 2 * inner), some, ALL, scaled(own, 2)).to_float().mT
            )
        )
        down = stack(lambda some: Weight(loader.read("down_proj", (count, inner, width), some, own).to_float().mT))
    else:
        gate_up = stack(lambda some: _read_experts_gate_up(spec, loader, some, own))
        down = stack(lambda some: _read_experts_down(spec, loader, some, own))
    if spec.expert.bias:
        gate_up = replace(
            gate_up,
            bias=loader.read("gate_up_proj_bias", (count, 2 * inner), experts, scaled(own, 2)).to_float().contiguous(),
        )
        down_bias = loader.read("down_proj_bias", (count, width), experts).to_float()
        down = replace(down, bias=None if by_width.rank else down_bias)
    return range(experts.start, experts.stop), gate_up, down


def _read_experts_gate_up(spec: ExpertsSpec, loader: Loader, experts: slice, own: slice) -> Weight:
    if loader.has("0.down_proj.weight"):
        apart = (
            _read_gate_and_up(spec.expert, loader.under(str(expert)), own)
            for expert in range(experts.start, experts.stop)
        )
        halves = [concatenate([weight.stacked() for weight in half], -3) for half in zip(*apart, strict=True)]
    else:
        shape = (spec.count, 2 * spec.expert.width, loader.model.width)
        halves = [
            loader.read("gate_up_proj", shape, experts, scaled(own, 1, start)) for start in (0, spec.expert.width)
        ]
    rounded = concatenate([loader.in_precision(half, (1, 0)) for half in halves])
    return rounded.take(torch.arange(rounded.values.shape[1]).view(2, -1).T.flatten())


def _read_experts_down(spec: ExpertsSpec, loader: Loader, experts: slice, own: slice) -> Weight:
    if not loader.has("0.down_proj.weight"):
        return loader.read("down_proj", (spec.count, loader.model.width, spec.expert.width), experts, ALL, own)
    apart = (
        loader.columns(f"{expert}.down_proj", spec.expert.width, own) for expert in range(experts.start, experts.stop)
    )
    return concatenate([weight.stacked() for weight in apart], -3)


def _read_mxfp4(loader: Loader, name: str, shape: tuple[int, int, int], *part: slice) -> Matrices:
    blocks = (*shape[:2], shape[2] // mxfp4.BLOCK)
    codes = loader.read(f"{name}_blocks", (*blocks, mxfp4.BLOCK // 2), *part).values
    return mxfp4.pack(codes.flatten(2), loader.read(f"{name}_scales", blocks, *part).values)
