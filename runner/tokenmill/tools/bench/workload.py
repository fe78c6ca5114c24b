"""What a benchmark runs: a sample of the job's own rows, or random token ids."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenmill.cluster.gpus import count_real_gpus
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import Dataset, open_dataset
from tokenmill.job.load import load_job
from tokenmill.job.spec import Job
from tokenmill.runtime.options import Warmup
from tokenmill.runtime.resolve import resolve_engine

MAX_SYNTHETIC_TOKENS = 2**30
_SEQUENCES_PER_GPU, _SEQUENCES_ON_CPU = 4096, 64
_NUM_RUNS = 32
_WARMUP_ROWS, _WARMUP_PROMPT_TOKENS, _WARMUP_TOKENS = 16, 64, 8
_TOKENS_PER_ROW_GROUP = 2**24
_SEED = 128_128  # not the warm-up's, whose prompts would then be ours


@dataclass(frozen=True)
class WorkloadShape:
    """The workload that the user asked for. With an `input_len` it is synthetic."""

    requests: int | None = None
    input_len: int | None = None
    output_len: int | None = None
    streaming: bool = False


@dataclass(frozen=True)
class Workload:
    """A job that reads the rows to be timed."""

    job: Job
    warmup: Warmup
    description: dict[str, Any]
    streaming: bool


def nest(settings: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Dotted keys as the sections of a job file, laid over `base`."""
    values = copy.deepcopy(dict(base or {}))
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = values
        for step in sections:
            section = section.setdefault(step, {})
        section[name] = value
    return values


def change(job: Job, settings: Mapping[str, Any]) -> Job:
    """The job with these dotted keys replaced, validated afresh. None means the default."""
    return load_job(nest(settings, job.model_dump(mode="json", exclude_unset=True)))


def make_workload(job: Job, shape: WorkloadShape, folder: Path) -> Workload:
    """Any rows that have to be written go in `folder`."""
    settings: dict[str, Any] = {"max_error_rate": 1, "output.path": folder / "unused"}
    if shape.input_len:
        settings |= {"sampling.columns": {}, "sampling.min_tokens": None, "sampling.ignore_eos": True, "rollout": None}
    if shape.output_len:
        columns = {} if shape.input_len else job.sampling.columns
        columns = {option: name for option, name in columns.items() if option not in ("max_tokens", "ignore_eos")}
        settings |= {"sampling.max_tokens": shape.output_len, "sampling.ignore_eos": True, "sampling.columns": columns}
    changed = change(job, settings)
    sequences = count_real_gpus(job.engine.device) * _SEQUENCES_PER_GPU or _SEQUENCES_ON_CPU
    requests = shape.requests or max(8, sequences // job.sampling.num_samples)

    rows = folder / "rows"
    rows.mkdir()
    if shape.input_len:
        _write_random_ids(changed, requests, shape.input_len, rows / "ids.parquet")
        changed = change(changed, {"input": {"path": rows, "window_mb": job.input.window_mb}, "output.columns": None})
        description = {"kind": "synthetic", "input_len": shape.input_len, "output_len": changed.sampling.max_tokens}
    else:
        # Under the job's own output path, which a search of the input's folder knows to leave out.
        dataset = open_dataset(change(changed, {"output.path": job.output.path}))
        if not dataset.num_rows:
            raise InvalidJob("the input has no rows to time: give --input-len and --output-len for a synthetic load")
        requests = min(requests, dataset.num_rows)
        _write_sample(dataset, requests, rows)
        changed = change(changed, _sample_settings(dataset, rows))
        description = {"kind": "sample", "input_rows": dataset.num_rows, "output_len": shape.output_len}

    max_tokens = min(_WARMUP_TOKENS, changed.sampling.max_tokens)
    warmup = Warmup(min(_WARMUP_ROWS, requests), shape.input_len or _WARMUP_PROMPT_TOKENS, max_tokens)
    return Workload(changed, warmup, description | {"requests": requests}, shape.streaming)


def _write_random_ids(job: Job, requests: int, input_len: int, path: Path) -> None:
    limits = resolve_engine(job.engine, job.sampling).blueprint.limits
    if input_len > limits.max_prompt_tokens or input_len + job.sampling.max_tokens > limits.max_sequence_tokens:
        raise InvalidJob(
            f"{input_len} tokens in and {job.sampling.max_tokens} out do not fit: the engine takes prompts of "
            f"{limits.max_prompt_tokens} and sequences of {limits.max_sequence_tokens} at most"
        )
    if requests * input_len > MAX_SYNTHETIC_TOKENS:
        raise InvalidJob(f"--requests times --input-len may be {MAX_SYNTHETIC_TOKENS:,} at most")
    rng, step = np.random.default_rng(_SEED), max(1, _TOKENS_PER_ROW_GROUP // input_len)
    schema = pa.schema({"input_ids": pa.list_(pa.int32())})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, requests, step):
            ids = rng.integers(limits.vocab_size, size=min(step, requests - start) * input_len, dtype=np.int32)
            offsets = np.arange(0, len(ids) + 1, input_len, dtype=np.int32)
            writer.write_table(pa.table([pa.ListArray.from_arrays(offsets, ids)], schema=schema))


def sample_rows(num_rows: int, count: int) -> NDArray[np.int64]:
    """Runs of neighbours, spread evenly: fair to an input sorted by length, and to neighbours that share a prefix."""
    num_runs = min(_NUM_RUNS, count)
    index = np.arange(count)
    run = index * num_runs // count
    return index + (2 * run + 1) * (num_rows - count + 1) // (2 * num_runs)


def _write_sample(dataset: Dataset, count: int, folder: Path) -> None:
    chosen = sample_rows(dataset.num_rows, count)

    def wanted(start: int, stop: int) -> NDArray[np.bool_]:
        flags = np.zeros(stop - start, bool)
        flags[chosen[slice(*np.searchsorted(chosen, [start, stop]))] - start] = True
        return flags

    for number, window in enumerate(dataset.windows(wanted)):
        table = window.select(dataset.layout.schema.names).rename_columns(list(dataset.layout.input_names))
        pq.write_table(table, folder / f"{number:06d}.parquet")


def _sample_settings(dataset: Dataset, folder: Path) -> dict[str, Any]:
    """Say outright what was evident from the whole input, as the sample has only the columns in use."""
    layout = dataset.layout
    if layout.kind == "openai":
        return {"input.path": folder, "input.format": None}
    input_name = dict(zip(layout.schema.names, layout.input_names, strict=True))
    return {
        "input.path": folder,
        "input.format": None,
        "input.column": None if layout.kind in ("template", "rollout") else input_name[layout.prompt_column],
        "sampling.columns": {option: input_name[name] for option, name in layout.option_columns.items()},
    }
