"""The elementwise parts of a decoder layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin.description import Activation
from tokenmill.executors.builtin.kernels.operands import (
    FP8,
    PLAIN,
    Batch,
    Form,
    HeadNorms,
    Join,
    KvCache,
    Scaled,
    to_fp8,
)
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS


def add_norm(
    residual: Tensor, update: Scaled | None, join: Join, weight: Tensor | None, eps: float, form: Form = PLAIN
) -> Scaled:
    """Join `update` to `residual` in place, and return the sum's RMS norm, or without a weight the sum itself."""
    if update is not None:
        addend = update.values if update.scales is None else update.values * update.scales
        if join.norm is not None:
            addend = _norm(addend, join.norm, eps)
        residual.add_(addend, alpha=join.update_factor)
        if join.total_factor != 1:
            residual *= join.total_factor
    return quantize(residual.clone() if weight is None else _norm(residual, weight, eps), form)


def gate(gate_up: Tensor, scales: Tensor | None, activation: Activation, form: Form = PLAIN) -> Scaled:
    """The first half of each token's values gates the second, once they are multiplied by its scale."""
    gates, ups = (gate_up if scales is None else (gate_up * scales).to(gate_up.dtype)).chunk(2, dim=1)
    return quantize(activate(gates, ups, activation), form)


def activate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    if activation.name == "clamped":
        gates, ups = gates.clamp(max=activation.limit), ups.clamp(-activation.limit, activation.limit)
        return gates * torch.sigmoid(activation.alpha * gates) * (ups + 1)
    if activation.name == "silu":
        return F.silu(gates).mul_(ups)
    return F.gelu(gates, approximate="tanh" if activation.name == "gelu_tanh" else "none").mul_(ups)


def quantize(values: Tensor, form: Form) -> Scaled:
    if form.scale is None:
        return Scaled(values)
    if not form.per_token:
        return Scaled(to_fp8(values, form.scale))
    peaks = values.abs().amax(1, keepdim=True).float().clamp_(min=1e-12)
    return Scaled(to_fp8(values, peaks * form.scale), peaks)


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    cache: KvCache,
    rotations: Tensor | None,
    norms: HeadNorms,
) -> None:
    """Norm and rotate [token, head, dim] queries in place, and store keys and values. Those may be overwritten.

    `rotations` is [token, cosines then sines]. Dim `i` turns with dim `dim / 2 + i`, for as many as there are angles.
    """
    for heads, weight in ((queries, norms.query), (keys, norms.key), (values, norms.value)):
        if weight is not None:
            heads.copy_(_norm(heads, weight, norms.eps))
    if rotations is not None:
        cos, sin = rotations[:, None].chunk(2, dim=2)
        for heads in (queries, keys):
            low, high = (half[:, :, : cos.shape[2]] for half in heads.chunk(2, dim=2))
            low_sin = low * sin
            low.mul_(cos).addcmul_(high, sin, value=-1)
            high.mul_(cos).add_(low_sin)
    if cache.keys.dtype == FP8:
        keys, values = to_fp8(keys, cache.key_scale), to_fp8(values, cache.value_scale)

    if ("places", cache.table) not in batch.memo:
        locations = batch.locations(cache.table).long()
        pages, offsets = locations // PAGE_TOKENS, locations % PAGE_TOKENS
        batch.memo["places", cache.table] = pages, offsets, pages[offsets == 0]
    pages, offsets, fresh_pages = batch.memo["places", cache.table]
    for stored, new in ((cache.keys, keys), (cache.values, values)):
        words = stored.view(torch.int32)  # torch indexes few of its float types, and these copy faster
        words.index_fill_(0, fresh_pages, 0)  # `attend` reads whole pages, and no mask hides an earlier row's NaN
        words[pages, :, offsets] = new.view(torch.int32)


def _norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Weights are float32, as 1 + weight is what some models mean."""
    return F.rms_norm(values.float(), weight.shape, weight, eps).to(values.dtype)
