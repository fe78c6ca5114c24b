"""The pages on a device, and each layer's view of them."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin.kernels.operands import FP8, DeltaCache, KvCache, States
from tokenmill.executors.builtin.models.network import Network
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, CacheLayout, KvNeed, StateArray, Table

_COPY_BYTES = 2**26  # of pages at a time


class Cache:
    def __init__(self, model: Network, layout: CacheLayout, num_pages: int, device: torch.device) -> None:
        size = (num_pages, layout.page_bytes)
        if device.type == "cpu":
            self._pages = torch.from_numpy(np.zeros(size, np.uint8))  # unlike torch's, these take no memory until used
        else:
            self._pages = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tokens = torch.zeros((num_pages, PAGE_TOKENS), dtype=torch.int32, device=device)
        """The ids whose keys a main page holds."""
        self._tables = (Table(), *layout.window_tables)
        self.layers: list[KvCache | DeltaCache] = []
        for index, need in enumerate(model.cache_needs):
            if isinstance(need, KvNeed):
                self.layers.append(self._kv_cache(need, model.dtype, *layout.places[index]))
                continue
            nth = sum(isinstance(layer, DeltaCache) for layer in self.layers)
            arrays = zip((model.dtype, torch.float32, torch.float32), layout.state_arrays, need.items, strict=True)
            states = (self._states(dtype, array, nth * count, count) for dtype, array, (count, _) in arrays)
            self.layers.append(DeltaCache(*states))

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """No page is both."""
        self.tokens[targets] = self.tokens[sources]
        words, count = self._pages.view(torch.int64), math.ceil(_COPY_BYTES / self._pages.shape[1])
        for some_sources, some_targets in zip(torch.split(sources, count), torch.split(targets, count), strict=True):
            words[some_targets] = words[some_sources]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Single tokens, between [move, table] locations. No move reads what an earlier one writes."""
        self.tokens.view(-1)[targets[:, 0]] = self.tokens.view(-1)[sources[:, 0]]
        (cells, cells_of_tables), count = self._cells, math.ceil(_COPY_BYTES * PAGE_TOKENS / self._pages.shape[1])
        for moves in torch.stack([sources, targets]).split(count, 1):
            (source_pages, target_pages), (source_offsets, target_offsets) = moves // PAGE_TOKENS, moves % PAGE_TOKENS
            for table, own in cells_of_tables.items():
                moved = cells[source_pages[:, table, None], own[source_offsets[:, table]]]
                cells[target_pages[:, table, None], own[target_offsets[:, table]]] = moved

    @cached_property
    def _cells(self) -> tuple[Tensor, dict[int, Tensor]]:
        """The pages as [page, cell, word], and by table the [token, cell] of all its layers, to move in one go."""
        caches = [layer for layer in self.layers if isinstance(layer, KvCache)]
        parts = [(each.table, part.view(torch.int32)) for each in caches for part in (each.keys, each.values)]
        words = self._pages.view(torch.int32)
        size = math.gcd(words.shape[1], *(n for _, part in parts for n in (part.shape[3], int(part.storage_offset()))))
        by_table: dict[int, list[Tensor]] = {}
        for table, part in parts:
            cells = (part.storage_offset() + torch.arange(0, part[0].numel(), size, device=part.device)) // size
            by_token = cells.view(*part.shape[1:3], -1).transpose(0, 1).flatten(1)
            by_table.setdefault(self._tables.index(table), []).append(by_token)
        return words.unflatten(1, (-1, size)), {table: torch.cat(own, 1) for table, own in by_table.items()}

    def _states(self, dtype: torch.dtype, array: StateArray, first_item: int, count: int) -> States:
        pages, nths = np.divmod(first_item + np.arange(count), array.per_page)
        places = np.stack([array.first_column + pages, nths * array.item_bytes // dtype.itemsize], 1)
        return States(self._pages.view(dtype), torch.tensor(places, dtype=torch.int32, device=self._pages.device))

    def _kv_cache(self, need: KvNeed, dtype: torch.dtype, table: Table, first_byte: int) -> KvCache:
        sizes = [need.kv_heads * PAGE_TOKENS * dim for dim in (need.key_dim, need.value_dim)]
        elements = self._pages.view(FP8 if need.itemsize == 1 else dtype).narrow(
            1, first_byte // need.itemsize, sum(sizes)
        )
        keys, values = (part.unflatten(1, (need.kv_heads, PAGE_TOKENS, -1)) for part in torch.split(elements, sizes, 1))
        return KvCache(keys, values, table, *need.scales)
