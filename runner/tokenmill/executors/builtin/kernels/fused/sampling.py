"""From logits to tokens, with no sort."""

# Triton gives a kernel's annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.executors.builtin.kernels.fused.layer import is_skipped
from tokenmill.executors.builtin.kernels.operands import LANES

_PENALIZING_PROGRAMS = 128  # each has a vocabulary of counters to itself


def draw(logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
    num_lines, vocab_size = logits.shape
    tokens = logits.new_empty(num_lines, dtype=torch.int32)
    depth = triton.next_power_of_2(triton.cdiv(vocab_size, LANES))
    _draw[(num_lines,)](logits, filters, keys, tokens, vocab_size, LANES, depth, num_warps=8)
    return tokens


def penalize(
    logits: Tensor,
    penalties: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    history: Tensor,
    skipped: Tensor | None = None,
) -> None:
    num_lines, vocab_size = logits.shape
    counters = logits.new_zeros((min(num_lines, _PENALIZING_PROGRAMS), vocab_size), dtype=torch.int32)
    _penalize[(len(counters),)](
        logits, penalties, sequences, page_table, history, skipped, counters, num_lines,
        vocab_size, page_table.stride(0), history.shape[1], 1024, num_warps=8,
    )  # fmt: skip


def rule_out(logits: Tensor, allowed: Tensor) -> None:
    num_lines, vocab_size = logits.shape
    _rule_out[(num_lines, triton.cdiv(vocab_size, LANES))](logits, allowed, vocab_size, allowed.stride(0), LANES)


@triton.jit
def _rule_out(logits_ptr, allowed_ptr, VOCAB: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """It rewrites whole rows of eight logits, as a store of some of them would go one by one."""
    line, bits = tl.program_id(0).to(tl.int64), tl.arange(0, 8)[None, :]
    nths = tl.program_id(1) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[:, None]
    allowed = tl.load(allowed_ptr + line * STRIDE + nths, nths * 8 < VOCAB, 255).to(tl.int32)
    logits_ptr += line * VOCAB + nths * 8 + bits
    changes = allowed != 255
    if VOCAB % 8:
        changes &= nths * 8 + bits < VOCAB
    tl.store(logits_ptr, tl.where((allowed >> bits & 1) == 1, tl.load(logits_ptr, changes), -float("inf")), changes)


@triton.jit
def _load_logits(logits_ptr, tokens, VOCAB: tl.constexpr):
    return tl.load(logits_ptr + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _lane_weights(logits_ptr, peak, floor, temperature, VOCAB: tl.constexpr, LANES: tl.constexpr):
    weights = tl.zeros((LANES,), tl.float32)
    for first in range(0, VOCAB, LANES):
        logits = _load_logits(logits_ptr, first + tl.arange(0, LANES), VOCAB)
        weights += tl.where(logits >= floor, tl.exp((logits - peak) * (1 / temperature)), 0.0)
    return weights


@triton.jit
def _find_floor(
    logits_ptr, low, peak, temperature, target, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, LANES: tl.constexpr
):
    """The highest logit at or above which the count, or the mass, of tokens reaches `target`.

    A bisection whose ends snap to logits that occur, so it ends after about ten passes.
    """
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle < high, middle, low)
        amount = tl.zeros((LANES,), tl.float32)
        next_above = tl.full((LANES,), float("inf"), tl.float32)
        next_below = tl.full((LANES,), -float("inf"), tl.float32)
        for first in range(0, VOCAB, LANES):
            logits = _load_logits(logits_ptr, first + tl.arange(0, LANES), VOCAB)
            is_above = logits > middle
            amount += tl.where(is_above, tl.exp((logits - peak) * (1 / temperature)) if BY_MASS else 1.0, 0.0)
            next_above = tl.where(is_above, tl.minimum(next_above, logits), next_above)
            next_below = tl.where(is_above, next_below, tl.maximum(next_below, logits))
        if tl.sum(amount) >= target:
            low = tl.min(next_above)
        else:
            high = tl.max(next_below)
    return low


@triton.jit
def _pick(weights, key, counters):
    state = (key + counters).to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15  # splitmix64
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    uniform = (((state ^ (state >> 31)) >> 41).to(tl.float32) + 0.5) / 8388608
    return tl.argmax(weights / -tl.log(uniform), 0)


@triton.jit
def _draw(logits_ptr, filters_ptr, keys_ptr, tokens_ptr, VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr):
    line = tl.program_id(0).to(tl.int64)
    logits_ptr += line * VOCAB
    filters_ptr += line * 4
    temperature, top_k = tl.load(filters_ptr), tl.load(filters_ptr + 1)
    top_p, min_p = tl.load(filters_ptr + 2), tl.load(filters_ptr + 3)

    lanes = tl.arange(0, LANES)
    highest = tl.full((LANES,), -float("inf"), tl.float32)
    lowest = tl.full((LANES,), float("inf"), tl.float32)
    best_first = tl.zeros((LANES,), tl.int32)
    for first in range(0, VOCAB, LANES):
        logits = _load_logits(logits_ptr, first + lanes, VOCAB)
        best_first = tl.where(logits > highest, first, best_first)
        highest = tl.where(logits > highest, logits, highest)
        lowest = tl.where(logits > -float("inf"), tl.minimum(lowest, logits), lowest)
    peak = tl.max(highest)
    token = tl.min(tl.where(highest == peak, best_first + lanes, VOCAB))

    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        floor = tl.min(lowest)
        if top_k > 0:
            floor = _find_floor(logits_ptr, floor, peak, temperature, top_k, False, VOCAB, LANES)
        if top_p < 1:
            mass = tl.sum(_lane_weights(logits_ptr, peak, floor, temperature, VOCAB, LANES))
            floor = _find_floor(logits_ptr, floor, peak, temperature, top_p * mass, True, VOCAB, LANES)
        if min_p > 0:
            floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
        key = tl.load(keys_ptr + line)
        lane = _pick(_lane_weights(logits_ptr, peak, floor, temperature, VOCAB, LANES), key, lanes)
        depths = tl.arange(0, DEPTH)
        in_lane = _load_logits(logits_ptr, depths * LANES + lane, VOCAB)
        weights = tl.where(in_lane >= floor, tl.exp((in_lane - peak) * (1 / temperature)), 0.0)
        token = (_pick(weights, key, LANES + depths) * LANES + lane).to(tl.int32)
    tl.store(tokens_ptr + line, token)


@triton.jit
def _load_history(pages_ptr, history_ptr, positions, inside, PAGE: tl.constexpr):
    pages = tl.load(pages_ptr + positions // PAGE, inside, 0)
    return tl.load(history_ptr + pages * PAGE + positions % PAGE, inside, 0)


@triton.jit(do_not_specialize=["num_lines"])
def _penalize(
    logits_ptr, penalties_ptr, sequences_ptr, table_ptr, history_ptr, skipped_ptr, counters_ptr, num_lines,
    VOCAB: tl.constexpr, TABLE_STRIDE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A counter holds twice a token's count in the answer, plus 1 if the prompt has it."""
    counters_ptr += tl.program_id(0) * VOCAB
    for line in range(tl.program_id(0), num_lines, tl.num_programs(0)):
        repetition, presence = tl.load(penalties_ptr + line * 3), tl.load(penalties_ptr + line * 3 + 1)
        frequency = tl.load(penalties_ptr + line * 3 + 2)
        num_prompt, length = tl.load(sequences_ptr + line * 3 + 1), tl.load(sequences_ptr + line * 3 + 2)
        pages_ptr = table_ptr + tl.load(sequences_ptr + line * 3).to(tl.int64) * TABLE_STRIDE
        for first in range(0, length, BLOCK):
            positions = first + tl.arange(0, BLOCK)
            inside = positions < length
            tokens = _load_history(pages_ptr, history_ptr, positions, inside, PAGE)
            if skipped_ptr is not None:
                inside &= ~is_skipped(tl.load(skipped_ptr + line), length - 1 - positions)
            tl.atomic_or(counters_ptr + tokens, 1, positions < num_prompt, sem="relaxed")
            tl.atomic_add(counters_ptr + tokens, 2, inside & (positions >= num_prompt), sem="relaxed")
        tl.debug_barrier()
        for first in range(0, length, BLOCK):
            positions = first + tl.arange(0, BLOCK)
            inside = positions < length
            tokens = _load_history(pages_ptr, history_ptr, positions, inside, PAGE)
            # Of a token's occurrences, only the one that empties its counter applies the penalty.
            counter = tl.atomic_xchg(counters_ptr + tokens, 0, inside, sem="relaxed")
            applies = inside & (counter > 0)
            logits = tl.load(logits_ptr + line * VOCAB + tokens, applies, 0.0)
            logits = tl.where(logits < 0, logits * repetition, logits / repetition)
            logits -= tl.where(counter > 1, presence + frequency * (counter >> 1), 0.0)
            tl.store(logits_ptr + line * VOCAB + tokens, logits, applies)
        tl.debug_barrier()
