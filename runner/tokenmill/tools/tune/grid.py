"""The grid that is searched where the job gives none. No setting in it changes results."""

from collections.abc import Sequence
from typing import Any

from tokenmill.executors.protocol import Blueprint
from tokenmill.job.spec import Job

Grid = dict[str, Sequence[Any]]


def default_grid(job: Job, backend: str, blueprint: Blueprint, num_gpus: int) -> Grid:
    """Each setting also keeps the job's own value. What a backend refuses costs no trial."""
    engine = job.engine
    batch_sizes = (256, 1024, 4096) if num_gpus else (16, 64, 256)
    grid: Grid = {
        "engine.max_batch_tokens": (2048, 8192, 16384) if num_gpus else (256, 1024, 4096),
        "engine.max_batch_size": batch_sizes,
        "engine.scheduler_policy": ("max_utilization", "guaranteed_no_evict"),
        "engine.prefix_reuse": (engine.prefix_reuse is False,),
        "engine.chunked_prefill": (engine.chunked_prefill is False,),
    }
    if num_gpus:
        grid["engine.kv_fraction"] = (0.85, 0.95)
    if backend == "tensorrt":
        built = blueprint.limits.max_batch_size
        grid["engine.max_batch_size"] = [size for size in (built // 2, built // 4) if size]
        grid["engine.multi_block_mode"] = (engine.multi_block_mode is False,)
    elif job.replicas == "auto" and num_gpus > 1:  # an engine folder states its own sharding
        fitting = [ways for ways in (1, 2, 4, 8) if num_gpus % (ways * engine.pipeline_parallel) == 0]
        grid = {"engine.tensor_parallel": fitting, **grid}
    own = job.model_dump(mode="json")
    return {key: list(dict.fromkeys([look_up(own, key), *values])) for key, values in grid.items()}


def look_up(values: Any, key: str) -> Any:
    """What a dotted key names in a dumped job, or None."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values
