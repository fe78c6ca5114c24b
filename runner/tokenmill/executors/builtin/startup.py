"""Loads the model, and settles the limits that depend on the device."""

import logging
from dataclasses import dataclass

import torch

from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.blueprint import inspect
from tokenmill.executors.builtin.device.memory import GIB, affordable_pages, rehearse_forward
from tokenmill.executors.builtin.device.shapes import LEAST_GRAPH_TOKENS, Shapes, gpu_batch_tokens
from tokenmill.executors.builtin.device.worker import Worker
from tokenmill.executors.builtin.models.architectures import has_description
from tokenmill.executors.builtin.models.drafting import draft_source
from tokenmill.executors.builtin.models.loading import load_model
from tokenmill.executors.builtin.models.network import Network
from tokenmill.executors.builtin.models.shard import Shard, join_shards
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, CacheLayout, lay_out
from tokenmill.executors.builtin.scheduling.pace import PRODUCT_TILE_TOKENS
from tokenmill.executors.builtin.speculation.payoff import StepCost
from tokenmill.executors.protocol import Limits, Setup
from tokenmill.job.engine import Engine

log = logging.getLogger(__name__)

_CPU_BATCH_TOKENS = 1024
_CPU_BATCH_SIZE = 256
_CPU_FREE_TOKENS = 8


@dataclass(frozen=True)
class Loaded:
    shard: Shard
    worker: Worker
    limits: Limits
    max_batch_tokens: int
    num_pages: int
    free_tokens: int
    step_cost: StepCost


def start_engine(setup: Setup) -> Loaded:
    engine, bounds = setup.engine, inspect(setup).limits
    shard = join_shards(engine.tensor_parallel, setup.num_nodes, _uses_gpu(engine))
    device = shard.device
    if device.type == "cuda":
        _claim_gpu(device, engine)

    model, heads = load_model(setup, shard)
    weight_bytes = _weight_bytes(setup, shard)
    layer_bytes = shard.least(weight_bytes) // len(model.cache_needs)
    usual_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else gpu_batch_tokens(layer_bytes)
    max_batch_tokens = engine.max_batch_tokens or max(usual_tokens, engine.max_batch_size or 0)
    max_batch_size = engine.max_batch_size or (_CPU_BATCH_SIZE if device.type == "cpu" else bounds.max_batch_size)
    max_batch_size = min(max_batch_size, max_batch_tokens)
    tree_drafts = len(heads.tree.paths) if heads else 0
    layout = lay_out(model.cache_needs, bounds.max_sequence_tokens, max_batch_tokens, tree_drafts)
    step_cost, shapes = _step_cost(device, model, layout, weight_bytes), Shapes(layer_bytes, max_batch_tokens)
    worker = Worker(model, heads, layout, setup.sampling, device)

    wanted_pages = max_batch_size * layout.pages_for_tokens(layout.main_columns * PAGE_TOKENS)
    if engine.kv_tokens:
        wanted_pages = layout.pages_for_tokens(engine.kv_tokens)
    drafts = draft_source(engine) != "none"
    affordable = affordable_pages(worker, setup, max_batch_tokens, max_batch_size, shapes.max_tokens, drafts)
    num_pages = shard.least(min(wanted_pages, affordable - 1))
    if not (cache_tokens := layout.longest_sequence(num_pages)):
        raise InvalidJob(
            "no memory is left for the KV cache: raise engine.kv_tokens or engine.tensor_parallel, "
            "lower engine.max_batch_tokens, or set engine.quantization: fp8"
        )
    uses_graphs = engine.cuda_graphs is not False and device.type == "cuda" and has_description(setup.model.config)
    worker.allocate(num_pages + 1, max_batch_size, shapes if uses_graphs else None)
    if uses_graphs:  # the largest comes first, so that the others fit in its memory
        rehearse_forward(worker, shapes.max_tokens)
        torch.cuda.synchronize(device)

    max_prompt_tokens = bounds.max_prompt_tokens
    if engine.chunked_prefill is False:
        max_prompt_tokens = min(max_prompt_tokens, max_batch_tokens)
    log.info("%s in %s; the KV cache holds %d tokens", device, model.dtype, cache_tokens)
    limits = Limits(bounds.vocab_size, max_prompt_tokens, bounds.max_sequence_tokens, max_batch_size)
    limits = limits.with_cache(cache_tokens)
    free_tokens = min(model.free_tokens, LEAST_GRAPH_TOKENS) if device.type == "cuda" else 0
    return Loaded(shard, worker, limits, max_batch_tokens, num_pages + 1, free_tokens, step_cost)


def _weight_bytes(setup: Setup, shard: Shard) -> int:
    """Call it while a GPU holds only the weights."""
    if shard.device.type == "cuda":
        return torch.cuda.memory_allocated(shard.device)
    return sum(path.stat().st_size for path in setup.model.folder.glob("*.safetensors")) // shard.size


def _step_cost(device: torch.device, model: Network, layout: CacheLayout, weight_bytes: int) -> StepCost:
    if device.type == "cuda":
        return StepCost(layout, max(model.free_tokens, PRODUCT_TILE_TOKENS), weight_bytes, len(model.cache_needs))
    return StepCost(layout, _CPU_FREE_TOKENS, weight_bytes)


def _uses_gpu(engine: Engine) -> bool:
    if engine.device == "cuda" and not torch.cuda.is_available():
        raise InvalidJob(f"engine.device is cuda, but torch {torch.__version__} finds no GPU")
    return engine.device != "cpu" and torch.cuda.is_available()


def _claim_gpu(device: torch.device, engine: Engine) -> None:
    torch.cuda.set_device(device)
    # Graphs cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream(device))
    if engine.gpu_memory_gb is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, engine.gpu_memory_gb * GIB / total), device)
