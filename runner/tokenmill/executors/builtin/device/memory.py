"""Sizes the KV cache: what is left after a rehearsal of the costliest step."""

import numpy as np
import psutil
import torch

from tokenmill.executors.builtin.decoding.draws import DraftInputs, PromptLines, SampleInputs
from tokenmill.executors.builtin.device.worker import Worker
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS
from tokenmill.executors.builtin.scheduling.step import Step
from tokenmill.executors.builtin.scheduling.tiles import make_tiles
from tokenmill.executors.protocol import Setup

GIB = 2**30
_KV_FRACTION = 0.99
_DRIVER_BYTES = GIB // 2  # for what the CUDA driver allocates later: graphs, and kernels that it loads on first use
_CPU_KV_BYTES = 4 * GIB


def affordable_pages(
    worker: Worker, setup: Setup, max_batch_tokens: int, max_batch_size: int, max_graph_tokens: int, drafts: bool
) -> int:
    engine, device = setup.engine, worker.device
    if device.type == "cpu":
        spare = psutil.virtual_memory().available / 2
        return int((spare if engine.kv_tokens else min(spare / 2, _CPU_KV_BYTES)) // worker.layout.page_bytes)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    rehearse_forward(worker, max_batch_tokens)
    # Graphs keep their activations apart from those of direct steps, and their many sizes pack less tightly.
    activation_bytes = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    graph_bytes = 2 * activation_bytes * max_graph_tokens / max_batch_tokens
    num_lines = min(max_batch_size * (1 + drafts * worker.layout.max_drafts), max_batch_tokens)
    _rehearse_sampling(worker, setup, num_lines, max_batch_tokens)
    for power in range(max_graph_tokens.bit_length()):  # compile the kernels of smaller steps
        rehearse_forward(worker, 2**power)
    for num_tokens in (1, max_batch_tokens) if drafts else ():
        rehearse_forward(worker, num_tokens, has_drafts=True)
        if worker.heads and not worker.heads.tree.is_chain:
            rehearse_forward(worker, num_tokens, has_drafts=True, has_branches=True)
    torch.cuda.synchronize(device)

    free, _ = torch.cuda.mem_get_info(device)
    if engine.gpu_memory_gb is not None:
        free = min(free, int(engine.gpu_memory_gb * GIB) - torch.cuda.memory_reserved(device) - _DRIVER_BYTES)
    table_bytes = 4 * max_batch_size * worker.layout.columns
    spare = (free - graph_bytes - table_bytes - _DRIVER_BYTES) * (engine.kv_fraction or _KV_FRACTION)
    return int(spare // (worker.layout.page_bytes + 4 * PAGE_TOKENS))


def rehearse_forward(worker: Worker, num_tokens: int, has_drafts: bool = False, has_branches: bool = False) -> None:
    """A step with each kind of tile, all on the scratch page."""
    zeros, tokens = np.zeros(num_tokens, np.int32), np.arange(num_tokens)
    tiles = make_tiles(tokens, 1, zeros[:1].astype(np.intp), 0, zeros + 1)
    one, run = tiles[:1], tiles[: bool(worker.layout.state_pages)]
    ids = (tokens % worker.model.vocab_size).astype(np.int32)
    kept = tokens.astype(np.int32)
    branches = (zeros, np.zeros((num_tokens, 2), np.int32)) if has_branches else ()
    worker.forward(
        Step(ids, zeros, zeros, one, tiles, one, run, run, kept, tokens[:0], zeros[:0], has_drafts, branches)
    )


def _rehearse_sampling(worker: Worker, setup: Setup, num_lines: int, num_tokens: int) -> None:
    sampling, lines = setup.sampling, np.zeros(num_lines, np.intp)
    ones = np.ones((num_lines, 4), np.float32)
    is_penalized = any(sampling.uses(f"{kind}_penalty") for kind in ("repetition", "presence", "frequency"))
    mask_shape = (num_lines, -(-worker.model.vocab_size // 8))
    worker.draw(
        SampleInputs(
            lines,
            lines,
            ones,
            lines.astype(np.int64),
            penalties=ones[:, :3] if is_penalized else None,
            histories=np.zeros((num_lines, 3), np.int32) if is_penalized else None,
            banned=lines[:, None] if sampling.uses("min_tokens") else None,
            allowed=np.ones(mask_shape, np.uint8) if sampling.is_constrained else None,
            is_beam=lines == 0 if sampling.uses("beam_width") else None,
            num_candidates=2 * sampling.beam_width,
        )
    )
    if worker.heads:
        keys, ids = np.zeros((num_lines, worker.heads.tree.depth), np.int64), np.zeros(num_tokens, np.int32)
        worker.draft(DraftInputs(1, lines, ids, lines, lines, lines, ones, keys))
    if sampling.prompt_logprobs:
        lines = np.zeros(worker.sampler.max_lines, np.intp)
        worker.score(PromptLines(lines, lines.astype(np.int32), np.ones(len(lines), np.float32)))
    worker.copy_pages([(0, 0)] * num_lines)
    for count in range(1, min(num_lines, worker.sampler.max_lines), PRODUCT_TILE_TOKENS):  # load the head's kernels
        some = np.zeros(count, np.intp)
        worker.draw(SampleInputs(some, some, ones[:count], some.astype(np.int64)))
