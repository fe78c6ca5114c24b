"""From logits to tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.executors.batches import splitmix64
from tokenmill.executors.builtin.kernels.operands import LANES, is_skipped


def draw(logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
    """A token for each line of logits, or -1 where none has a finite one.

    `filters` is [line, (temperature, top_k, top_p, min_p)], with 0, 0, 1, 0 for greedy and unfiltered. All noise comes
    from the line's key, by the Gumbel-max trick, so rounding changes a draw only where two candidates nearly tie.
    """
    peaks, tokens = logits.max(1)
    is_sound = peaks.isfinite()
    if len(lines := torch.nonzero((filters[:, 0] > 0) & is_sound)[:, 0]):
        scaled = (logits[lines].float() - peaks[lines, None]) / filters[lines, :1]
        weights = scaled.exp().masked_fill_(scaled < _floors(scaled, filters[lines]), 0)
        by_lane = F.pad(weights, (0, -weights.shape[1] % LANES)).view(len(lines), -1, LANES)
        lanes = _pick(by_lane.sum(1), keys[lines], 0)
        depths = _pick(by_lane[torch.arange(len(lines)), :, lanes], keys[lines], LANES)
        tokens[lines] = depths * LANES + lanes
    return tokens.where(is_sound, -1).int()


def penalize(
    logits: Tensor,
    penalties: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    history: Tensor,
    skipped: Tensor | None = None,
) -> None:
    """Lower, in place, the logits of tokens that a sequence already holds.

    `penalties` is [line, (repetition, presence, frequency)], `sequences` is [line, (slot, prompt length, length)], and
    `history` holds the token ids by [page, token], as the cache holds their keys. `skipped` is as in `Branches`, for
    the last of each line's tokens.
    """
    for nth, (line, (repetition, presence, frequency), (slot, num_prompt, length)) in enumerate(
        zip(logits, penalties.tolist(), sequences.tolist(), strict=True)
    ):
        tokens = history[page_table[slot, : -(-length // history.shape[1])]].view(-1)[:length]
        if skipped is not None:
            tokens = tokens[~is_skipped(skipped[nth, None], torch.arange(length - 1, -1, -1))]
        seen = line[tokens]
        line[tokens] = torch.where(seen < 0, seen * repetition, seen / repetition)
        generated, counts = torch.unique(tokens[num_prompt:], return_counts=True)
        line[generated] -= presence + frequency * counts


def rule_out(logits: Tensor, allowed: Tensor) -> None:
    """In place, the tokens whose bit is 0 in `allowed`, which is [line, byte]."""
    bits = np.unpackbits(allowed.cpu().numpy(), 1, logits.shape[1], "little")
    logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def _floors(scaled: Tensor, filters: Tensor) -> Tensor:
    """The lowest scaled logit that top-k, then top-p, then min-p leave in each line."""
    _, top_k, top_p, min_p = filters.T[:, :, None]
    floors = torch.log(min_p)
    if bool((top_k > 0).any() or (top_p < 1).any()):
        # NumPy sorts values with vector instructions, many times faster than torch.
        ranked = torch.from_numpy(-np.sort(-scaled.cpu().numpy())).to(scaled.device)
        last = ranked.shape[1] - 1
        kth = ranked.gather(1, (top_k.long() - 1).where(top_k > 0, last).clamp_(max=last))
        mass = ranked.exp().masked_fill_(ranked < kth, 0).cumsum(1)
        pth = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=last))
        floors = floors.maximum(torch.where(top_p < 1, pth, kth))
    return floors


def _pick(weights: Tensor, keys: Tensor, first_counter: int) -> Tensor:
    counters = np.arange(first_counter, first_counter + weights.shape[1], dtype=np.uint64)
    bits = splitmix64(keys.cpu().numpy().view(np.uint64)[:, None] + counters) >> np.uint64(41)
    uniform = (torch.from_numpy(bits.astype(np.float32)).to(weights.device) + 0.5) / 2**23
    return (weights / -uniform.log()).argmax(1)
