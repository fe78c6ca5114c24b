"""The model and its cache on one device. No call waits for the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.decoding.draws import DraftInputs, PromptLines, SampleInputs
from tokenmill.executors.builtin.device.cache import Cache
from tokenmill.executors.builtin.device.graphs import Graphs
from tokenmill.executors.builtin.device.sampler import TokenSampler
from tokenmill.executors.builtin.device.shapes import Shapes, round_kept
from tokenmill.executors.builtin.device.transfer import Download, upload
from tokenmill.executors.builtin.kernels.operands import Batch, Branches, KvCache
from tokenmill.executors.builtin.models.mtp import MtpHead
from tokenmill.executors.builtin.models.network import DraftHeads, Network
from tokenmill.executors.builtin.scheduling.layout import CHUNK_TOKENS, CacheLayout, KvNeed, Table
from tokenmill.executors.builtin.scheduling.pages import Ints
from tokenmill.executors.builtin.scheduling.step import Step
from tokenmill.executors.builtin.scheduling.tiles import TileSizes
from tokenmill.job.sampling import Sampling


class Worker:
    """It starts with only the scratch page, which is enough to rehearse a step."""

    def __init__(
        self, model: Network, heads: DraftHeads | None, layout: CacheLayout, sampling: Sampling, device: torch.device
    ) -> None:
        self.model, self.heads, self.layout, self.device = model, heads, layout, device
        self.sampler = TokenSampler(model, sampling, device)
        self._lines = self._drawn = torch.empty(0, dtype=torch.int32, device=device)
        self._for_mtp: tuple[Step, Tensor, Tensor] | None = None  # the last step, all its hidden states, and `kept`
        self._usage_on_device = model.expert_usage
        self._expert_usage = np.zeros(2, np.int64)
        self._next_usage: Download | None = None
        self.allocate(1, 0)
        sizes = [
            kernels.tile_tokens(cache.values, need.heads // need.kv_heads)
            for need, cache in zip(model.cache_needs, self._cache.layers, strict=True)
            if isinstance(need, KvNeed) and isinstance(cache, KvCache)
        ]
        self.tile_sizes = TileSizes(*map(max, zip(*sizes or [(CHUNK_TOKENS, CHUNK_TOKENS)], strict=True)))

    def allocate(self, num_pages: int, num_slots: int, shapes: Shapes | None = None) -> None:
        """With `shapes`, steps run in graphs. Their padding takes one more slot, with only the scratch page."""
        self._cache = Cache(self.model, self.layout, num_pages, self.device)
        self._page_table = torch.zeros((num_slots + 1, self.layout.columns), dtype=torch.int32, device=self.device)
        self._last_tokens = torch.zeros(num_slots + 1, dtype=torch.int32, device=self.device)
        self.graphs = Graphs(self._run_model, shapes, self._lines, num_slots) if shapes else None

    def forward(self, step: Step) -> None:
        """Compute the step's lines, for `draw` and `score`."""
        cells, pages = upload([step.table_cells, step.table_pages], self.device)
        if len(step.table_cells):
            self._page_table.view(-1)[cells] = pages
        if isinstance(self.heads, MtpHead):  # which needs every token's hidden state
            hidden = self._compute_lines(replace(step, kept=np.arange(len(step.input_ids), dtype=np.int32)))
            (kept,) = upload([step.kept], self.device)
            self._lines, self._for_mtp = hidden[kept], (step, hidden, kept)
        else:
            self._lines = self._compute_lines(step)

    def draw(self, draws: SampleInputs) -> Download:
        slots, drawn = self.sampler.draw(self._lines, draws, self._page_table, self._cache.tokens)
        self._last_tokens[slots] = self._drawn = drawn[0][:, 0].clamp(min=0)
        return Download(*drawn)

    def draft(self, inputs: DraftInputs) -> Download:
        """After the step's `draw`, if any: [sequence, guess] tokens, and the probabilities that the heads gave them."""
        assert self.heads is not None
        depth, *arrays = vars(inputs).values()
        lasts, next_ids, lines, parents, drafts, filters, keys = upload(arrays, self.device)
        hidden, drawn = self._lines, self._drawn[: len(lines)]
        if isinstance(self.heads, MtpHead) and self._for_mtp:
            step, hidden, kept = self._for_mtp
            next_ids[kept[lines]] = drawn
            others = upload(step.by_token[1:] + step.tiles, self.device)
            hidden = self.heads.forward(
                self._batch([next_ids, *others], step.has_drafts), self._cache.layers, hidden, kept
            )
        if depth:  # as `Nodes.successors`, but on the device, and a node with no right child stays where it is
            nodes = torch.arange(len(lines), device=self.device)
            successors = nodes.scatter_reduce(0, parents, nodes * (drawn[parents] == drafts), "amax")
            for _ in range(depth):
                lasts = successors[lasts]
        return Download(*self.sampler.draft(self.heads, hidden[lines[lasts]], filters[lasts], keys[lasts]))

    def score(self, prompt: PromptLines) -> Download:
        return Download(self.sampler.score(self._lines, prompt))

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        """From each first page to its second. No page is both."""
        self._cache.copy(*upload(list(np.array(copies).T), self.device))

    def move_tokens(self, moves: Ints) -> None:
        """As `Slots.take_moves` lists them."""
        self._cache.move(*upload([moves.astype(np.intp)], self.device)[0])

    def counters(self) -> dict[str, float]:
        """Those of experts lag by a step or two, so that nothing waits for them."""
        counters: dict[str, float] = {"graph_steps": self.graphs.num_replays if self.graphs else 0}
        if self._usage_on_device is None:
            return counters
        if self._next_usage and self._next_usage.has_arrived():
            (self._expert_usage,), self._next_usage = self._next_usage.wait(), None
        self._next_usage = self._next_usage or Download(self._usage_on_device.clone())
        return counters | dict(zip(("experts_used", "experts_offered"), self._expert_usage.tolist(), strict=True))

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.allocate(1, 0)
        del self.model, self.heads, self.sampler

    def _compute_lines(self, step: Step) -> Tensor:
        if self.graphs is not None and len(step.input_ids) <= self.graphs.max_tokens:
            return self.graphs.run(step)
        kept = step.kept
        if self.device.type == "cuda":  # a product of a new size may load a kernel, which waits for the device
            kept = np.resize(kept, round_kept(len(kept), len(step.input_ids)))
        inputs = upload([*step.by_token, *step.tiles, kept], self.device)
        return self._run_model(inputs, step.has_drafts)[: len(step.kept)]

    def _run_model(self, inputs: list[Tensor], has_drafts: bool) -> Tensor:
        ids, *others, kept = inputs
        batch = self._batch(
            [torch.where(ids < 0, self._last_tokens[(-1 - ids).clamp(min=0)], ids), *others], has_drafts
        )
        self._cache.tokens.view(-1)[batch.locations(Table())] = batch.input_ids
        return self.model.forward(batch, self._cache.layers, kept)

    def _batch(self, inputs: list[Tensor], has_drafts: bool) -> Batch:
        ids, positions, *branches, slots, shared_tiles, decode_tiles, prefill_tiles, runs, chunks = inputs
        tiles = (shared_tiles, decode_tiles, prefill_tiles, runs, chunks)
        sizes = replace(self.tile_sizes, decode=1 + has_drafts * self.layout.max_drafts)
        tree = Branches(branches[0], branches[1].view(torch.int64)[:, 0]) if branches else None
        return Batch(ids, positions, slots, *tiles, self._page_table, sizes, tree)
