"""The pages on a device, and each layer's view of them."""

import math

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
