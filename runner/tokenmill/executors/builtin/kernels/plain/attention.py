"""Paged attention: tiles of like size are gathered, padded and multiplied together."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch, LayerCache, Scoring, to_fp8

_HIDDEN = -1e30  # finite, since a window can hide all of a tile from a token
_BUNDLE_ELEMENTS = 2**19  # keys that a bundle gathers, or its scores: about what a core's cache holds


def tile_rows(device: torch.device, kv_dtype: torch.dtype, dim: int, group: int) -> tuple[int, int]:
    """The most pairs of token and query head of one KV head in a shared tile, and in a prefill tile."""
    return 256 * group, 64 * group


def attend(
    queries: Tensor, batch: Batch, cache: LayerCache, scoring: Scoring, fp8_scale: float | None = None
) -> Tensor:
    """Causal attention of [token, head, dim] queries over the cache, which already holds these tokens' keys."""
    num_tokens, num_heads, dim = queries.shape
    num_kv_heads = cache.keys.shape[1]
    if scoring.window not in batch.memo:
        batch.memo[scoring.window] = [
            bundle
            for tiles in (batch.shared_tiles, batch.decode_tiles, batch.prefill_tiles)
            for bundle in _bundle(tiles, batch, cache, num_heads // num_kv_heads, scoring.window)
        ]
    scaled = (queries.float() * (scoring.scale * cache.key_scale)).reshape(-1, dim)
    attended = scaled.new_zeros((len(scaled) + 1, dim))  # padding lands in the extra line
    log_sums = scaled.new_full((len(attended), 1), _HIDDEN)
    for bundle in batch.memo[scoring.window]:
        own, own_log_sums = _attend_bundle(scaled, bundle, cache, scoring.softcap)
        if bundle.resumes:
            prefix_shares = torch.sigmoid(log_sums.index_select(0, bundle.targets) - own_log_sums)
            own.lerp_(attended.index_select(0, bundle.targets), prefix_shares)
        attended.index_copy_(0, bundle.targets, own)
        log_sums.index_copy_(0, bundle.targets, own_log_sums)

    result = attended[:-1].view(num_tokens, -1).mul_(cache.value_scale)
    return result.to(queries.dtype) if fp8_scale is None else to_fp8(result, fp8_scale)


@dataclass(frozen=True)
class _Bundle:
    """Tiles padded to one shape. A tile's rows are its pairs of token and query head, for each KV head."""

    sources: Tensor
    """For each (tile, KV head, row), its line among the queries."""
    targets: Tensor
    blocks: Tensor
    """For each (tile, KV head, page), its line in the cache seen as [page and KV head, token and dim]."""
    bias: Tensor
    """[tile, 1, row, position]"""
    resumes: bool


def _attend_bundle(queries: Tensor, bundle: _Bundle, cache: LayerCache, softcap: float) -> tuple[Tensor, Tensor]:
    """For each of the bundle's sources, its weighted values and the log-sum-exp of its scores."""
    _, num_kv_heads, page_size, dim = cache.keys.shape
    shape = (len(bundle.bias), num_kv_heads, -1, dim)
    rows = queries.index_select(0, bundle.sources).view(shape)
    keys, values = (
        pages.view(-1, page_size * dim).index_select(0, bundle.blocks).view(shape).float()
        for pages in (cache.keys, cache.values)
    )
    if softcap:
        scores = softcap * torch.tanh(rows @ keys.mT / softcap) + bundle.bias
        weighted, log_sums = scores.softmax(3) @ values, scores.logsumexp(3)
    else:  # what `scaled_dot_product_attention` calls, which keeps the log-sum-exp to itself
        weighted, log_sums = torch._scaled_dot_product_flash_attention_for_cpu(
            rows, keys, values, attn_mask=bundle.bias, scale=1.0
        )
    return weighted.reshape(-1, dim), log_sums.reshape(-1, 1)


def _bundle(tiles: Tensor, batch: Batch, cache: LayerCache, group: int, window: int) -> Iterator[_Bundle]:
    _, num_kv_heads, page_size, dim = cache.keys.shape
    padding_line = len(batch.positions) * num_kv_heads * group
    tiles = tiles[tiles[:, 1] > 0].long()
    tiles = tiles[torch.argsort(tiles[:, 3] - tiles[:, 4])]
    while len(tiles):
        longest = int(tiles[0, 4] - tiles[0, 3])
        elements_per_tile = longest * num_kv_heads * max(dim, int(tiles[:, 1].max()) * group)
        count = max(1, _BUNDLE_ELEMENTS // elements_per_tile)
        (first, sizes, slots, starts, ends), tiles = tiles[:count].T[:, :, None], tiles[count:]

        is_real = torch.arange(int(sizes.max())) < sizes
        tokens = first + torch.arange(is_real.shape[1]) * is_real
        page_numbers = torch.minimum(
            starts // page_size + torch.arange(-(-longest // page_size)), (ends - 1) // page_size
        )
        blocks = batch.page_table[slots, page_numbers][:, None] * num_kv_heads + torch.arange(num_kv_heads)[:, None]
        columns = (starts + torch.arange(page_numbers.shape[1] * page_size))[:, None]
        positions = batch.positions[tokens][:, :, None]
        visible = (columns <= positions) & (columns < ends[:, None])
        if window:
            visible &= columns > positions - window
        sources = tokens[:, None, :, None] * (num_kv_heads * group) + torch.arange(num_kv_heads * group).view(
            -1, 1, group
        )
        yield _Bundle(
            sources=sources.flatten(),
            targets=sources.where(is_real[:, None, :, None], padding_line).flatten(),
            blocks=blocks.flatten(),
            bias=torch.where(visible, 0.0, _HIDDEN).repeat_interleave(group, 1)[:, None],
            resumes=bool(starts.any()),
        )
