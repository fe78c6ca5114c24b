"""Paged attention: tiles of like size are gathered, padded and multiplied together."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import Batch, LayerCache, Scoring, to_fp8

_HIDDEN = -1e30  # finite, since a window can hide all of a tile from a token
_BUNDLE_ELEMENTS = 2**19  # keys that a bundle gathers, or its scores: about what a core's cache holds


def tile_rows(device: torch.device, dtype: torch.dtype, dim: int, group: int) -> tuple[int, int]:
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
            list(_bundle(tiles, batch, cache, num_heads // num_kv_heads, scoring.window))
            for tiles in (batch.shared_tiles, batch.decode_tiles, batch.prefill_tiles)
        ]
    shared, decode, prefill = batch.memo[scoring.window]
    scaled = (queries.float() * (scoring.scale * cache.key_scale)).reshape(-1, dim)
    attended = scaled.new_zeros((len(scaled) + 1, dim))  # padding lands in the extra line
    log_sums = scaled.new_full((len(attended), 1), _HIDDEN)

    for bundle in shared:
        scores = _score(scaled, bundle, cache, scoring)
        log_sums[bundle.targets] = scores.logsumexp(2, keepdim=True)
        attended[bundle.targets] = scores.softmax(2) @ _gather(cache.values, bundle)
    for bundle in decode + prefill:
        scores = _score(scaled, bundle, cache, scoring)
        own = scores.softmax(2) @ _gather(cache.values, bundle)
        if bundle.resumes:
            prefix_share = torch.sigmoid(log_sums[bundle.targets] - scores.logsumexp(2, keepdim=True))
            own.lerp_(attended[bundle.targets], prefix_share)
        attended[bundle.targets] = own

    result = attended[:-1].view(num_tokens, -1).mul_(cache.value_scale)
    return result.to(queries.dtype) if fp8_scale is None else to_fp8(result, fp8_scale)


@dataclass(frozen=True)
class _Bundle:
    """Tiles padded to one shape. The first axis of each tensor is (tile, KV head)."""

    sources: Tensor
    """For each (token, query head), its line among the queries."""
    targets: Tensor
    blocks: Tensor
    """Lines of the cache seen as [page and KV head, token and dim]."""
    bias: Tensor
    resumes: bool


def _score(queries: Tensor, bundle: _Bundle, cache: LayerCache, scoring: Scoring) -> Tensor:
    rows = queries.index_select(0, bundle.sources.view(-1)).view(*bundle.sources.shape, -1)
    scores = rows @ _gather(cache.keys, bundle).transpose(1, 2)
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    num_tiles, _, num_tokens, _, num_columns = bundle.bias.shape
    scores.view(num_tiles, cache.keys.shape[1], num_tokens, -1, num_columns).add_(bundle.bias)
    return scores


def _gather(pages: Tensor, bundle: _Bundle) -> Tensor:
    blocks = pages.view(-1, pages.shape[2] * pages.shape[3]).index_select(0, bundle.blocks.view(-1))
    return blocks.view(len(bundle.blocks), -1, pages.shape[3]).float()


def _bundle(tiles: Tensor, batch: Batch, cache: LayerCache, group: int, window: int) -> Iterator[_Bundle]:
    _, num_kv_heads, page_size, dim = cache.keys.shape
    tiles = tiles[tiles[:, 1] > 0].long()
    tiles = tiles[torch.argsort(tiles[:, 3] - tiles[:, 4])]
    while len(tiles):
        longest = int(tiles[0, 4] - tiles[0, 3])
        elements_per_tile = longest * num_kv_heads * max(dim, int(tiles[:, 1].max()) * group)
        count = max(1, _BUNDLE_ELEMENTS // elements_per_tile)
        (first, sizes, slots, starts, ends), tiles = tiles[:count].T[:, :, None], tiles[count:]

        def span(length: int) -> Tensor:
            return torch.arange(length, device=batch.positions.device)

        is_real = span(int(sizes.max())) < sizes
        tokens = first + span(is_real.shape[1]) * is_real
        page_numbers = torch.minimum(starts // page_size + span(-(-longest // page_size)), (ends - 1) // page_size)
        blocks = batch.page_table[slots, page_numbers][:, None] * num_kv_heads + span(num_kv_heads)[:, None]
        columns = (starts + span(page_numbers.shape[1] * page_size))[:, None]
        positions = batch.positions[tokens][:, :, None]
        visible = (columns <= positions) & (columns < ends[:, None])
        if window:
            visible &= columns > positions - window
        sources = tokens[:, None, :, None] * (num_kv_heads * group) + span(num_kv_heads * group).view(-1, 1, group)
        yield _Bundle(
            sources=sources.flatten(2).flatten(0, 1),
            targets=sources.where(is_real[:, None, :, None], -1).flatten(2).flatten(0, 1),
            blocks=blocks.flatten(0, 1),
            bias=torch.where(visible, 0.0, _HIDDEN)[:, None, :, None],
            resumes=bool(starts.any()),
        )
