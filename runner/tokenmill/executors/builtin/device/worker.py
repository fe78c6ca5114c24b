"""The model and its KV cache on one device. No call waits for the device."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin.decoding.draws import Draws, PromptLines
from tokenmill.executors.builtin.device.graphs import MAX_GRAPH_TOKENS, Graphs
from tokenmill.executors.builtin.device.sampler import Sampler
from tokenmill.executors.builtin.device.transfer import Download, upload
from tokenmill.executors.builtin.kernels import kernels_for
from tokenmill.executors.builtin.kernels.operands import Batch
from tokenmill.executors.builtin.models.model import Model
from tokenmill.executors.builtin.scheduling.pages import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.step import Step
from tokenmill.executors.builtin.scheduling.tiles import TileSizes
from tokenmill.job.sampling import Sampling

_COPY_BYTES = 2**26  # of pages at a time


class Worker:
    def __init__(self, model: Model, sampling: Sampling, device: torch.device, table_shape: tuple[int, int]) -> None:
        self.model, self.device = model, device
        self.sampler = Sampler(model, sampling, device)
        self.graphs: Graphs | None = None
        shape = model.shape
        rows = kernels_for(device).tile_rows(device, shape.kv_dtype, shape.head_dim, shape.group_size)
        self.tile_sizes = TileSizes(*(count // shape.group_size for count in rows))
        self.page_bytes = (
            shape.num_layers * 2 * shape.num_kv_heads * PAGE_TOKENS * shape.head_dim * shape.kv_dtype.itemsize
        )
        self._page_table = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(table_shape[0], dtype=torch.int32, device=device)
        self._lines = torch.empty(0)
        self.allocate_pages(1, use_graphs=False)

    def allocate_pages(self, num_pages: int, use_graphs: bool) -> None:
        shape = self.model.shape
        size = (shape.num_layers, 2, num_pages, self.page_bytes // shape.num_layers // 2)
        if self.device.type == "cpu":
            self._pool = torch.from_numpy(np.zeros(size, np.uint8))  # unlike torch's, these take no memory until used
        else:
            self._pool = torch.zeros(size, dtype=torch.uint8, device=self.device)
        self._pages = self._pool.view(shape.kv_dtype).view(*size[:3], shape.num_kv_heads, PAGE_TOKENS, shape.head_dim)
        self._caches = self.model.layer_caches(self._pages)
        self._history = torch.zeros((num_pages, PAGE_TOKENS), dtype=torch.int32, device=self.device)
        self.graphs = Graphs(self._run_model, self.device) if use_graphs else None

    def forward(self, step: Step) -> None:
        """Compute the step's lines, for `draw` and `score`."""
        cells, pages, kept = upload([step.table_cells, step.table_pages, step.kept], self.device)
        self._page_table.view(-1)[cells] = pages
        by_token = [step.input_ids, step.positions, step.locations]
        tiles = [step.shared_tiles, step.decode_tiles, step.prefill_tiles]
        if self.graphs is not None and len(step.input_ids) <= MAX_GRAPH_TOKENS:
            self._lines = self.graphs.run(by_token, tiles)[kept]
        else:
            self._lines = self._run_model(upload(by_token + tiles, self.device), kept)

    def draw(self, draws: Draws) -> Download:
        slots, drawn = self.sampler.draw(self._lines, draws, self._page_table, self._history)
        self._last_tokens[slots] = drawn[0][:, 0].clamp(min=0)
        return Download(*drawn)

    def score(self, prompt: PromptLines) -> Download:
        return Download(self.sampler.score(self._lines, prompt))

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        """From each first page to its second. No page is both."""
        sources, targets = upload(list(np.array(copies).T), self.device)
        self._history[targets] = self._history[sources]
        words, count = self._pool.view(torch.int64), math.ceil(_COPY_BYTES / self.page_bytes)
        for some_sources, some_targets in zip(torch.split(sources, count), torch.split(targets, count), strict=True):
            words[:, :, some_targets] = words[:, :, some_sources]

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.allocate_pages(1, use_graphs=False)
        del self.model, self.sampler

    def _run_model(self, inputs: list[Tensor], kept: Tensor | None = None) -> Tensor:
        ids, positions, locations, shared_tiles, decode_tiles, prefill_tiles = inputs
        ids = torch.where(ids < 0, self._last_tokens[(-1 - ids).clamp(min=0)], ids)
        self._history.view(-1)[locations] = ids
        batch = Batch(ids, positions, locations, shared_tiles, decode_tiles, prefill_tiles, self._page_table)
        return self.model.forward(batch, self._caches, kept)
