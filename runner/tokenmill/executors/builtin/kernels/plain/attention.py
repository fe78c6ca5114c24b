"""Paged attention: tiles of like size are gathered, padded and multiplied together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import PLAIN, Batch, Form, KvCache, Scoring, is_skipped
from tokenmill.executors.builtin.kernels.plain.layer import quantize
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS

_HIDDEN = -1e30  # finite, since a window can hide all of a tile from a token
_BUNDLE_ELEMENTS = 2**19  # keys that a bundle gathers, or its scores: about what a core's cache holds
# What `scaled_dot_product_attention` calls, which keeps the log-sum-exp to itself.
_FLASH = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


def tile_tokens(values: Tensor, group: int) -> tuple[int, int]:
    """The tokens that suit a shared tile and a prefill tile, for these cached values and query heads for each."""
    return 256, 64


def attend(
    queries: Tensor,
    batch: Batch,
    cache: KvCache,
    scoring: Scoring,
    form: Form = PLAIN,
    gates: Tensor | None = None,
    latent_queries: Tensor | None = None,
) -> Tensor:
    """Causal attention of [token, head, dim] queries over the cache, which already holds these tokens' keys.

    Each output is multiplied by the sigmoid of its gate. In latent attention the cached values are keys too, and
    their product with `latent_queries` adds to the score. The form's scale is not one for each token.
    """
    num_tokens, num_heads, _ = queries.shape
    _, num_kv_heads, _, value_dim = cache.values.shape
    kind = (cache.table, scoring.window, num_heads, num_kv_heads, value_dim)
    if kind not in batch.memo:
        # The sequences of a group each have a window of their own, so none of it is read for all.
        kinds = (
            batch.shared_tiles[:0] if scoring.window else batch.shared_tiles,
            batch.decode_tiles,
            batch.prefill_tiles,
        )
        group = num_heads // num_kv_heads
        batch.memo[kind] = [bundle for tiles in kinds for bundle in _bundle(tiles, batch, cache, group, scoring.window)]
    scaled = queries.float() * (scoring.scale * cache.key_scale)
    if latent_queries is not None:
        scaled = torch.cat([scaled, latent_queries.float() * (scoring.scale * cache.value_scale)], 2)
    scaled = scaled.flatten(0, 1)
    attended = scaled.new_zeros((len(scaled) + 1, value_dim))  # padding lands in the extra line
    log_sums = scaled.new_full((len(attended), 1), _HIDDEN)
    for bundle in batch.memo[kind]:
        own, own_log_sums = _attend_bundle(scaled, bundle, cache, scoring.softcap, latent_queries is not None)
        if bundle.resumes:
            prefix_log_sums = log_sums.index_select(0, bundle.targets)
            own.lerp_(attended.index_select(0, bundle.targets), torch.sigmoid(prefix_log_sums - own_log_sums))
            own_log_sums = torch.logaddexp(prefix_log_sums, own_log_sums)
        attended.index_copy_(0, bundle.targets, own)
        log_sums.index_copy_(0, bundle.targets, own_log_sums)

    result = attended[:-1].view(num_tokens, num_heads, -1).mul_(cache.value_scale)
    if scoring.sinks is not None:
        result *= torch.sigmoid(log_sums[:-1].view(num_tokens, -1) - scoring.sinks)[:, :, None]
    if gates is not None:
        result *= torch.sigmoid(gates.float())
    return quantize(result.flatten(1), form).values.to(form.dtype(queries.dtype))


@dataclass(frozen=True)
class _Bundle:
    """Tiles padded to one shape. A tile's rows are its pairs of token and query head, for each KV head."""

    sources: Tensor
    """For each (tile, KV head, row), its line among the queries."""
    targets: Tensor
    pages: Tensor
    """[tile, 1, page]"""
    bias: Tensor
    """[tile, 1, row, position]"""
    resumes: bool


def _attend_bundle(
    queries: Tensor, bundle: _Bundle, cache: KvCache, softcap: float, is_latent: bool
) -> tuple[Tensor, Tensor]:
    """For each of the bundle's sources, its weighted values and the log-sum-exp of its scores."""
    keys, values = _gather(cache.keys, bundle.pages), _gather(cache.values, bundle.pages)
    rows = queries.index_select(0, bundle.sources).view(*keys.shape[:2], -1, queries.shape[1])
    if _FLASH and rows.is_cpu and not softcap and not is_latent:
        weighted, log_sums = _FLASH(rows, keys, values, attn_mask=bundle.bias, scale=1.0)
    else:
        scores = rows @ (torch.cat([keys, values], 3) if is_latent else keys).mT
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bundle.bias
        weighted, log_sums = scores.softmax(3) @ values, scores.logsumexp(3)
    return weighted.flatten(0, 2), log_sums.reshape(-1, 1)


def _gather(stored: Tensor, pages: Tensor) -> Tensor:
    """[tile, KV head, position, dim], in one pass: `index_select` is much faster than indexing by two tensors."""
    num_pages, num_heads, _, dim = stored.shape
    size = PAGE_TOKENS * dim
    step = math.gcd(stored.stride(0), size)
    count = ((num_pages - 1) * stored.stride(0) + (num_heads - 1) * size) // step + 1
    starts = pages * (stored.stride(0) // step) + torch.arange(num_heads)[:, None] * (size // step)
    gathered = stored.as_strided((count, size), (step, 1)).index_select(0, starts.flatten())
    return gathered.view(len(pages), num_heads, -1, dim).float()


def _bundle(tiles: Tensor, batch: Batch, cache: KvCache, group: int, window: int) -> Iterator[_Bundle]:
    _, num_kv_heads, _, dim = cache.values.shape
    padding_line = len(batch.positions) * num_kv_heads * group
    tiles = tiles[tiles[:, 1] > 0].long()
    if window:
        tiles[:, 3] = (tiles[:, 4] - tiles[:, 1] - window + 1).clamp(min=0) // PAGE_TOKENS * PAGE_TOKENS
    tiles = tiles[torch.argsort(tiles[:, 3] - tiles[:, 4])]
    while len(tiles):
        longest = int(tiles[0, 4] - tiles[0, 3])
        elements_per_tile = longest * num_kv_heads * max(dim, int(tiles[:, 1].max()) * group)
        count = max(1, _BUNDLE_ELEMENTS // elements_per_tile)
        (first, sizes, slots, starts, ends), tiles = tiles[:count].T[:, :, None], tiles[count:]

        is_real = torch.arange(int(sizes.max())) < sizes
        tokens = first + torch.arange(is_real.shape[1]) * is_real
        page_numbers = torch.minimum(
            starts // PAGE_TOKENS + torch.arange(-(-longest // PAGE_TOKENS)), (ends - 1) // PAGE_TOKENS
        )
        columns = (starts + torch.arange(page_numbers.shape[1] * PAGE_TOKENS))[:, None]
        places = batch.places[tokens][:, :, None]
        visible = (columns <= places) & (columns < ends[:, None])
        if batch.branches:
            visible &= ~is_skipped(batch.branches.skipped[tokens][:, :, None], places - columns)
        if window:
            visible &= columns > batch.positions[tokens][:, :, None] - window
        heads = torch.arange(num_kv_heads * group).view(-1, 1, group)
        sources = tokens[:, None, :, None] * (num_kv_heads * group) + heads
        yield _Bundle(
            sources=sources.flatten(),
            targets=sources.where(is_real[:, None, :, None], padding_line).flatten(),
            pages=batch.page_table[slots, cache.table.columns(page_numbers)][:, None].long(),
            bias=torch.where(visible, 0.0, _HIDDEN).repeat_interleave(group, 1)[:, None],
            resumes=not window and bool(starts.any()),
        )
