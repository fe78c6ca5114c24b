"""Chooses the order in which the rows of a window run. It changes no result, only the time that they take.

The rows form a tree of shared prefixes. Any order of the branches under a node keeps every prefix's rows adjacent, so
that freedom goes to starting costly branches first and to mixing those heavy in prefill with those heavy in decode.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.inputs.arrays import Flags, Int64s, ranges, row_bytes, split_by_size, take_rows
from tokenmill.inputs.dataset import Dataset
from tokenmill.inputs.formats import Wanted
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import Job
from tokenmill.rows.prefixes import STRIDE_TOKENS, Keys

Costs = NDArray[np.float64]

_CONTEXT_PER_TOKEN = 1024
"""Reading this much KV cache takes about as long as one token's matrix products, for an 8B model on an H100."""
_ORDERED_LEVELS = 4
_TAIL_SHARE = 0.25
_COPIED_AT_ONCE_BYTES = 2**23


@dataclass(frozen=True)
class Plan:
    """Every array is in planned order."""

    order: Int64s
    """Indices into the window."""
    cost: Costs
    """Estimated work, in units of one prompt token, given that the row before it ran on the same replica."""
    num_samples: Int64s
    nbytes: Int64s
    shares_prefix: Flags
    """With the row before it, beyond what its surroundings share anyway. Chunks are best cut where this is false."""


def plan(window: pa.Table, layout: Layout, job: Job) -> Plan:
    keys = Keys.of(window, layout, job.input.pad_id)
    max_tokens = _option(window, layout, "max_tokens", job.sampling.max_tokens)
    beams = _option(window, layout, "beam_width", job.sampling.beam_width)
    sequences = np.maximum(1, np.maximum(beams, _option(window, layout, "n", job.sampling.n or 1)))
    decode = sequences * (max_tokens * (1 + (keys.num_tokens + max_tokens / 2) / _CONTEXT_PER_TOKEN))

    if job.plan:
        order = keys.sorted_order()
        order, depth = _order_branches(order, keys.shared_strides(order), keys.num_tokens, decode)
    else:
        order, depth = np.arange(len(window)), np.zeros(len(window), np.int64)
    starts_deeper_branch = np.append(depth[1:], 0) > depth + 1
    return Plan(
        order=order,
        cost=np.maximum(1, keys.num_tokens[order] - depth * STRIDE_TOKENS + decode[order]),
        num_samples=sequences[order],
        nbytes=row_bytes(window)[order],
        shares_prefix=(depth > depth[1:].min(initial=depth.max())) & ~starts_deeper_branch,
    )


def _option(window: pa.Table, layout: Layout, option: str, default: int) -> Int64s:
    """Only an estimate: the preparer judges each value."""
    if option in layout.option_columns:
        try:
            values = window[layout.option_columns[option]].cast(pa.float64()).to_numpy()
            return np.asarray(np.nan_to_num(values, nan=default).clip(0, 2**20), np.int64)
        except pa.ArrowException:
            pass
    return np.full(len(window), default, np.int64)


def _order_branches(order: Int64s, depth: Int64s, num_tokens: Int64s, decode: Costs) -> tuple[Int64s, Int64s]:
    """Goes down the tree a level at a time. `depth` is the strides that each row shares with the one before it."""
    nodes = np.zeros(1, np.int64)  # where each starts
    for _ in range(_ORDERED_LEVELS):
        if len(nodes) == len(order):
            break
        inner = depth.copy()
        inner[nodes] = np.iinfo(np.int64).max
        node_sizes = np.diff(nodes, append=len(order))
        common = np.minimum.reduceat(inner, nodes)
        inner[nodes] = common
        branches = np.flatnonzero(inner == np.repeat(common, node_sizes))
        parent = np.searchsorted(nodes, branches, side="right") - 1

        prefill = num_tokens[order] - np.minimum(inner, num_tokens[order] // STRIDE_TOKENS) * STRIDE_TOKENS
        ranking = _rank(
            parent,
            prefill=np.add.reduceat(prefill.astype(np.float64), branches),
            decode=np.add.reduceat(decode[order], branches),
            longest=np.maximum.reduceat(prefill + decode[order], branches),
            arrival=np.minimum.reduceat(order, branches),
        )
        sizes = np.diff(branches, append=len(order))[ranking]
        moves = ranges(branches[ranking], sizes)
        inner = inner[moves]
        inner[nodes] = depth[nodes]
        order, depth, nodes = order[moves], inner, np.cumsum(sizes) - sizes
    return order, depth


def _rank(parent: Int64s, prefill: Costs, decode: Costs, longest: Costs, arrival: Int64s) -> Int64s:
    """Under each parent, two queues with their costliest rows first, drawn on so that both run out together."""
    is_prefill_heavy = (
        prefill * np.bincount(parent, decode)[parent] > 1.05 * decode * np.bincount(parent, prefill)[parent]
    )
    queue, work = 2 * parent + is_prefill_heavy, prefill + decode + 1
    by_arrival = np.argsort(arrival)
    queued = by_arrival[np.lexsort((-longest[by_arrival], queue[by_arrival]))]
    queue, work = queue[queued], work[queued]
    totals = np.bincount(queue, work)
    ahead = np.cumsum(work) - work - (np.cumsum(totals) - totals)[queue]
    return queued[np.lexsort((-longest[queued], (ahead / totals[queue]).round(12), parent[queued]))]


def planned_windows(dataset: Dataset, job: Job, wanted: Wanted, num_wanted: int) -> Iterator[tuple[pa.Table, Plan]]:
    """Tables, each with a plan for some of its rows. One after another, the plans hold every wanted row once.

    The end of each window but the last comes as a copy of its own. The window is then freed while there are still rows
    to hand out, so the next is read beside a quarter of a window and not beside a whole one.
    """
    for window in dataset.windows(wanted):
        whole, num_wanted = plan(window, dataset.layout, job), num_wanted - len(window)
        cut = int(np.searchsorted(np.cumsum(whole.nbytes), (1 - _TAIL_SHARE) * whole.nbytes.sum())) + 1
        if num_wanted <= 0 or cut >= len(window):
            yield window, whole
        else:
            yield window, _part(whole, slice(cut), whole.order[:cut])
            spans = split_by_size(whole.nbytes[cut:], _COPIED_AT_ONCE_BYTES)
            window = pa.concat_tables([take_rows(window, whole.order[cut:][start:stop]) for start, stop in spans])
            yield window, _part(whole, slice(cut, None), np.arange(len(window)))
        del window, whole


def _part(whole: Plan, span: slice, order: Int64s) -> Plan:
    return Plan(order, whole.cost[span], whole.num_samples[span], whole.nbytes[span], whole.shares_prefix[span])
