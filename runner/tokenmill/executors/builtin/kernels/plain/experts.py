"""A mixture of experts: choosing them, their products, and the sum."""

import torch
from torch import Tensor

from tokenmill.executors.builtin.description import Activation, Routing
from tokenmill.executors.builtin.kernels import mxfp4
from tokenmill.executors.builtin.kernels.operands import Matrices, Routes
from tokenmill.executors.builtin.kernels.plain.layer import activate


def route(
    logits: Tensor,
    routing: Routing,
    choice_bias: Tensor | None,
    expert_scales: Tensor | None,
    own: range,
    usage: Tensor,
) -> Routes:
    """Choose each token's experts from float32 logits, and list the pairs of the `own` ones, numbered from 0.

    `usage` gains the number of own experts that got a token, and the number that there are.
    """
    logits = logits.nan_to_num(0, 0, 0)  # padding tokens hold garbage
    scores = logits.sigmoid() if routing.by_sigmoid else logits.softmax(1)
    merits = scores if choice_bias is None else scores + choice_bias
    if routing.top_groups < routing.num_groups:
        groups = merits.view(len(merits), routing.num_groups, -1)
        group_merits = groups.topk(2 if routing.by_sigmoid else 1)[0].sum(2)
        is_shut = torch.ones_like(group_merits).bool().scatter_(1, group_merits.topk(routing.top_groups)[1], False)
        merits = groups.masked_fill(is_shut[:, :, None], -torch.inf).flatten(1)
    chosen = merits.topk(routing.top_k)[1]
    weights = scores.gather(1, chosen)
    if routing.normalizes:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.factor if expert_scales is None else routing.factor * expert_scales[chosen]

    is_its = chosen.view(1, -1) == torch.arange(own.start, own.stop, device=logits.device)[:, None]
    counts = is_its.sum(1)
    tiles = torch.stack([torch.arange(len(own), device=logits.device), 0 * counts, counts], 1)[counts > 0]
    usage += torch.tensor([len(tiles), len(own)], device=usage.device)
    pairs = is_its.byte().argsort(dim=1, descending=True, stable=True)
    return Routes(weights * is_its.any(0).view(chosen.shape), pairs, tiles, len(logits))


def multiply(
    inputs: Tensor,
    scales: Tensor | None,
    matrices: Matrices,
    dtype: torch.dtype,
    routes: Routes | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Each pair's product with its expert's matrix, or without routes each input's with the only one.

    There is an input, with its scale, for each token or for each pair. With an activation, even outputs gate odd ones.
    The pairs of other ranks' experts get garbage.
    """
    count = len(inputs) if routes is None else routes.weights.numel()
    outputs = inputs.new_empty((count, matrices.values.shape[1] // (2 if activation else 1)), dtype=dtype)
    widened = inputs.float()
    for expert, first, size in [(0, 0, count)] if routes is None else routes.tiles[routes.tiles[:, 2] > 0].tolist():
        pairs = torch.arange(count) if routes is None else routes.pairs[expert, first : first + size].long()
        sources = pairs // (count // len(inputs))
        products = widened[sources] @ _widen(matrices, expert)[:, : inputs.shape[1]].T
        if scales is not None or matrices.factor != 1:
            products *= matrices.factor if scales is None else matrices.factor * scales[sources]
        if matrices.bias is not None:
            products += matrices.bias[expert]
        outputs[pairs] = (activate(products[:, ::2], products[:, 1::2], activation) if activation else products).to(
            dtype
        )
    return outputs


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, shared_logits: Tensor | None) -> Tensor:
    """For each token, the weighted sum of its pairs' outputs, plus `shared` times the sigmoid of its logit."""
    weights = weights[:, :, None]
    total = torch.where(weights != 0, outputs.view(*weights.shape[:2], -1) * weights, 0).sum(1)
    if shared is not None:
        total += shared if shared_logits is None else shared * shared_logits.sigmoid()[:, None]
    return total.to(outputs.dtype)


def _widen(matrices: Matrices, expert: int) -> Tensor:
    values = matrices.values[expert]
    if matrices.scales is None:
        return values.float()
    if values.dtype == torch.int16:
        return mxfp4.unpack(values, matrices.scales[expert])
    outputs = torch.arange(len(values), device=values.device)
    scales = matrices.scales[expert].T[outputs // matrices.span * 2 + outputs % 2]
    return values.float() * scales.repeat_interleave(matrices.block or 1, 1)[:, : values.shape[1]]
