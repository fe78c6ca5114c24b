"""Gated DeltaNet: linear attention, whose memory of a sequence is one matrix for each head.

For each token:

    state *= decay
    update = beta * (value - key @ state)
    state += outer(key, update)
    output = query @ state
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import PLAIN, Batch, DeltaCache, Form, Scaled, States
from tokenmill.executors.builtin.kernels.plain.layer import quantize
from tokenmill.executors.builtin.scheduling.layout import CHUNK_TOKENS, CONV_RING, LOG_ENTRIES, LOG_FLUSH


def convolve(inputs: Tensor, weights: Tensor, batch: Batch, cache: DeltaCache, num_key_heads: int) -> Tensor:
    """The SiLU of a causal convolution of [token, head, dim] inputs, with weights [tap, head, dim].

    The first heads are queries and then keys, and come out with a length of 1.
    """
    (count, _, dim), taps = inputs.shape, len(weights)
    tokens, slots, positions = torch.arange(count), batch.slots.long(), batch.positions.long()
    rings = _items(cache.inputs, batch, slots)
    total = inputs.float() * weights[-1]
    for back in range(1, taps):
        is_here = (tokens >= back) & (slots.roll(back) == slots)
        remembered = _read(cache.inputs, rings + ((positions - back) % CONV_RING * dim)[:, None], dim)
        earlier = torch.where(is_here[:, None, None], inputs.roll(back, 0), remembered)
        total += torch.where((positions >= back)[:, None, None], earlier, 0) * weights[-1 - back]
    is_late = (tokens + CONV_RING >= count) | (slots.roll(-CONV_RING) != slots)
    _write(cache.inputs, (rings + (positions % CONV_RING * dim)[:, None])[is_late], inputs[is_late])

    mixed = F.silu(total)
    keyed = mixed[:, : 2 * num_key_heads]
    keyed *= torch.rsqrt(keyed.square().sum(2, keepdim=True) + 1e-6)
    return mixed.to(inputs.dtype)


def delta_rule(mixed: Tensor, gates: Tensor, rates: Tensor, biases: Tensor, batch: Batch, cache: DeltaCache) -> Tensor:
    """The [token, value head, dim] outputs for what `convolve` gave.

    `gates` is [token, (b, a), value head]: beta is sigmoid(b), and the decay's logarithm is rate * softplus(a + bias).
    """
    (_, num_heads, dim), num_value_heads = mixed.shape, len(rates)
    queries, keys = mixed[:, :-num_value_heads].float().chunk(2, dim=1)
    group = 2 * num_value_heads // (num_heads - num_value_heads)
    queries, keys = queries.repeat_interleave(group, 1) * dim**-0.5, keys.repeat_interleave(group, 1)
    betas, log_decays = gates[:, 0].float().sigmoid(), rates * F.softplus(gates[:, 1].float() + biases)
    operands = (queries, keys, mixed[:, -num_value_heads:].float(), betas[:, :, None], log_decays[:, :, None])
    outputs = torch.zeros_like(queries)
    _decode(operands, outputs, batch, cache)
    for first, count, slot, start, end in batch.runs[batch.runs[:, 1] > 0].tolist():
        matrix, log = (_items(part, batch, torch.tensor([slot]))[0] for part in (cache.matrices, cache.logs))
        state = _read(cache.matrices, matrix, dim * dim).view(-1, dim, dim)
        state = state if start else torch.zeros_like(state)
        for tokens in torch.arange(first, first + count).split(CHUNK_TOKENS):
            chunk_outputs, state = _chunk(state, *(operand[tokens].transpose(0, 1) for operand in operands))
            outputs[tokens] = chunk_outputs.transpose(0, 1)
        _write(cache.matrices, matrix, state.flatten(1))
        _write(cache.logs, log + LOG_ENTRIES * (2 * dim + 1), state.new_full((len(log), 1), end))
    return outputs.to(mixed.dtype)


def gated_norm(values: Tensor, gates: Tensor, weight: Tensor, eps: float, form: Form = PLAIN) -> Scaled:
    """The RMS norm of each of the [token, head, dim] values, times the SiLU of their gates."""
    normed = F.rms_norm(values.float(), weight.shape, weight, eps) * F.silu(gates.float())
    return quantize(normed.flatten(1).to(values.dtype), form)


def _decode(operands: tuple[Tensor, ...], outputs: Tensor, batch: Batch, cache: DeltaCache) -> None:
    firsts, counts, slots, _, ends = batch.decode_tiles[batch.decode_tiles[:, 1] > 0].long().T
    dim = outputs.shape[2]
    if not len(firsts):
        return
    matrices, logs = (_items(part, batch, slots) for part in (cache.matrices, cache.logs))
    states = _read(cache.matrices, matrices, dim * dim).unflatten(2, (dim, dim))
    log = _read(cache.logs, logs, LOG_ENTRIES * (2 * dim + 1) + 1)
    logged_keys, logged_updates = log[:, :, : 2 * LOG_ENTRIES * dim].unflatten(2, (2, LOG_ENTRIES, dim)).unbind(2)
    logged_decays, bases = log[:, :, 2 * LOG_ENTRIES * dim : -1], log[:, :, -1]

    pending = ends - counts - bases[:, 0].long()
    for entry in range(int(pending.max())):
        some = torch.nonzero(entry < pending)[:, 0]
        states[some] = states[some] * logged_decays[some, :, entry, None, None] + _outer(
            logged_keys[some, :, entry], logged_updates[some, :, entry]
        )
    is_due = pending >= LOG_FLUSH
    _write(cache.matrices, matrices[is_due], states[is_due].flatten(2))
    bases += (pending * is_due)[:, None]
    pending *= ~is_due

    for nth in range(int(counts.max())):
        some = torch.nonzero(nth < counts)[:, 0]
        query, key, value, beta, log_decay = (operand[firsts[some] + nth] for operand in operands)
        state = states[some] * log_decay.exp()[..., None]
        update = beta * (value - (key[:, :, None] @ state)[:, :, 0])
        states[some] = state = state + _outer(key, update)
        outputs[firsts[some] + nth] = (query[:, :, None] @ state)[:, :, 0]
        entries = pending[some] + nth
        logged_keys[some, :, entries], logged_updates[some, :, entries] = key, update
        logged_decays[some, :, entries] = log_decay.exp()[:, :, 0]
    _write(cache.logs, logs, log)


def _chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule for [head, token, dim] operands at once: each update depends linearly on the earlier ones."""
    elapsed = log_decays.cumsum(1)
    decays = (elapsed - elapsed.mT).tril().exp().tril()
    surprises = betas * (values - elapsed.exp() * (keys @ state))
    updates = torch.linalg.solve_triangular(
        betas * (keys @ keys.mT) * decays, surprises, upper=False, unitriangular=True
    )
    outputs = elapsed.exp() * (queries @ state) + (queries @ keys.mT * decays) @ updates
    return outputs, elapsed[:, -1:].exp() * state + keys.mT @ (updates * (elapsed[:, -1:] - elapsed).exp())


def _outer(keys: Tensor, updates: Tensor) -> Tensor:
    return keys[..., None] * updates[..., None, :]


def _items(states: States, batch: Batch, slots: Tensor) -> Tensor:
    """[slot, head]: where each item starts among all the pages' elements."""
    return batch.page_table[slots[:, None], states.places[:, 0]].long() * states.pages.stride(0) + states.places[:, 1]


def _read(states: States, starts: Tensor, length: int) -> Tensor:
    return states.pages.view(-1).unfold(0, length, 1).index_select(0, starts.flatten()).view(*starts.shape, length)


def _write(states: States, starts: Tensor, values: Tensor) -> None:
    states.pages.view(-1).unfold(0, values.shape[-1], 1)[starts] = values
