"""Validates a job, its engine and its data, and estimates what the job will take."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenmill.checkpoint.files import ModelFiles, read_json
from tokenmill.checkpoint.tokenizer import Tokenizer, load_tokenizer
from tokenmill.cluster.gpus import read_gpu
from tokenmill.cluster.placement import RankHost, local_hosts
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.fit import Fit, estimate_fit
from tokenmill.inputs.columns import holds_json
from tokenmill.inputs.dataset import Dataset
from tokenmill.job.slurm import Slurm
from tokenmill.job.spec import Job
from tokenmill.launch.slurm.script import allocated_hosts
from tokenmill.rollout.rollout import Rollout, open_rollout
from tokenmill.rows.finish import result_schema
from tokenmill.rows.prepare import Preparer
from tokenmill.rows.warnings import job_warnings
from tokenmill.runtime.openai_batch import fit_to_batch
from tokenmill.runtime.preflight import fingerprint_of, open_input
from tokenmill.runtime.resolve import Resolved, resolve
from tokenmill.store.changes import check_output, check_output_path
from tokenmill.store.fingerprint import Fingerprint
from tokenmill.tools.check.rows import RowCounts, SpecialIds, count_rows
from tokenmill.tools.check.schema import (
    Findings,
    FirstPrompt,
    JobFindings,
    PlacementFindings,
    PromptFindings,
    RolloutDescription,
    RolloutFindings,
    TimeEstimate,
)

SAMPLE_ROWS_OF_TEXT = 50_000
_ROLLOUT_PROMPT_TOKENS = 1024  # a guess, as only its function knows
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_BYTES_PER_RESULT = 32
_TEXT_BYTES_PER_TOKEN = 5


@dataclass(frozen=True)
class Rate:
    output_tokens_per_second: float
    """Of one GPU, or of one replica where there are no GPUs."""
    output_tokens_per_row: float | None = None

    @classmethod
    def from_report(cls, path: Path) -> "Rate":
        report = read_json(path)
        try:
            rate = report["output_tokens_per_second"] / (report["gpus"] or report["replicas"])
            if rate > 0:
                return cls(rate, report["output_tokens"] / report["rows"])
        except (KeyError, TypeError, ZeroDivisionError):
            pass
        raise InvalidJob(f"--bench: {path} is not a report of `tokenmill bench` in which tokens were generated")


def check_job(
    job: Job, rate: Rate | None = None, sample_rows: int | None = None, gpu_gb: float | None = None
) -> Findings:
    """Raises `InvalidJob` for whatever a run would refuse. Writes nothing but the hub's cache."""
    dataset = open_input(job)
    check_output_path(job)
    on_cluster = job.slurm != Slurm()
    if on_cluster:
        hosts = partial(allocated_hosts, job)
    else:  # a job that insists on GPUs may be meant for another machine
        hosts = partial(local_hosts, RankHost.here("cpu" if job.engine.device == "cpu" else "auto"), job.replicas)
    job, resolved = fit_to_batch(job, dataset, partial(resolve, hosts=hosts, weights=os.path.isdir(job.engine.model)))
    setup = resolved.setup
    rollout = open_rollout(job, resolved.source, setup) if resolved.source else None
    findings: JobFindings = {
        "rows": dataset.num_rows,
        "files": len(dataset.files),
        "model": job.engine.model,
        "backend": setup.engine.backend,
        "backend_reason": resolved.backend_reason,
        "context_tokens": resolved.blueprint.limits.max_sequence_tokens,
        "eos_ids": list(setup.model.eos_ids),
        "placement": _placement(resolved, on_cluster),
        "warnings": list(job_warnings(job, dataset, setup)),
        "fit": _fit(resolved, gpu_gb, _ROLLOUT_PROMPT_TOKENS) if rollout else None,
        "output_problem": _output_problem(job, fingerprint_of(job, resolved, dataset, rollout), dataset, on_cluster),
    }
    if rollout:
        return RolloutFindings(**findings, rollout=_describe_rollout(rollout, dataset))
    found = _with_prompts(findings, job, resolved, dataset, rate, sample_rows)
    found["fit"] = _fit(resolved, gpu_gb, (found["prompt_lengths"] or {}).get("p50", 0))
    return found


def _describe_rollout(rollout: Rollout, dataset: Dataset) -> RolloutDescription:
    source = rollout.worker_setup.source
    return {
        "function": source.function,
        "files": [file.path for file in source.files.values()],
        "input_columns": list(dataset.layout.prompt_columns),
        "options": list(rollout.worker_setup.options),
        "record": {field.name: "JSON" if holds_json(field) else str(field.type) for field in rollout.record_schema},
    }


def _with_prompts(
    findings: JobFindings, job: Job, resolved: Resolved, dataset: Dataset, rate: Rate | None, sample_rows: int | None
) -> PromptFindings:
    model, blueprint = resolved.setup.model, resolved.blueprint
    tokenizer = load_tokenizer(model) if model.tokenizer_folder else None
    preparer = Preparer(job, dataset.layout, model, blueprint.limits)
    sample_rows = sample_rows or (SAMPLE_ROWS_OF_TEXT if dataset.layout.is_text else dataset.num_rows)
    counts = count_rows(job, dataset, preparer, _special_ids(model, tokenizer), sample_rows)
    scale = dataset.num_rows / counts.num_rows
    totals = Counter({name: round(total * scale) for name, total in counts.totals.items()})
    folder = next(path for path in (job.output.path, *job.output.path.parents) if path.exists())
    return {
        **findings,
        "examined_rows": counts.num_rows,
        "prompt": {"kind": dataset.layout.kind, "columns": list(dataset.layout.prompt_columns)},
        "first_prompt": _first_prompt(counts, tokenizer),
        "prompt_lengths": {name: counts.percentile(p) for name, p in _PERCENTILES.items()} if counts.lengths else None,
        "error_rows": round(counts.errors.total() * scale),
        "errors": {
            code: {"rows": round(count * scale), "examples": dict(counts.examples[code])}
            for code, count in counts.errors.most_common()
        },
        "signs": {sign: round(count * scale) for sign, count in counts.signs.items() if count},
        "shared_prefill": {"planned": counts.planned_share, "input_order": counts.arrival_share},
        "truncated_rows": totals["truncated_rows"],
        "prompt_tokens": totals["prompt_tokens"],
        "max_output_tokens": totals["output_tokens"],
        "max_disk_bytes": _disk_bytes(job, dataset, totals),
        "free_disk_bytes": shutil.disk_usage(folder).free,
        "time": _time(rate, totals["output_tokens"], dataset.num_rows, findings["placement"]) if rate else None,
    }


def _fit(resolved: Resolved, gpu_gb: float | None, prompt_tokens: int) -> Fit | None:
    """On the GPU that the command or the job names, or else on this machine's."""
    setup = resolved.setup
    readings = (read_gpu(gpu.uuid) for host in resolved.hosts for gpu in host.gpus if gpu.uuid)
    gpu_gb = (
        gpu_gb or setup.engine.gpu_memory_gb or min((each.total_bytes / 2**30 for each in readings if each), default=0)
    )
    if not gpu_gb or setup.engine.backend != "builtin":
        return None
    tokens = min(max(1, prompt_tokens + setup.sampling.max_tokens), resolved.blueprint.limits.max_sequence_tokens)
    return estimate_fit(setup, int(gpu_gb * 2**30), tokens)


def _placement(resolved: Resolved, on_cluster: bool) -> PlacementFindings:
    blueprint, hosts, places = resolved.blueprint, resolved.hosts, resolved.places
    used_gpus = sum(place.num_gpus for place in places)
    return {
        "where": "under Slurm" if on_cluster else "on this machine",
        "gpus_per_replica": blueprint.world_size,
        "mode": blueprint.mode,
        "replicas": [
            {node: [gpu.name for gpu in gpus] for node, gpus in place.gpus_by_node.items()} for place in places
        ],
        "gpus": used_gpus,
        "unused_gpus": sum({host.node: len(host.gpus) for host in hosts}.values()) - used_gpus,
    }


def _special_ids(model: ModelFiles, tokenizer: Tokenizer | None) -> SpecialIds:
    bos = tokenizer.bos_id if tokenizer else model.config.get("bos_token_id")
    pads = (tokenizer.pad_id if tokenizer else None, model.config.get("pad_token_id"), 0, *model.eos_ids)
    adds_bos = tokenizer is not None and tokenizer.encode(["a"])[0][:1] == [bos]
    return SpecialIds(bos, adds_bos, tuple(pad for pad in pads if isinstance(pad, int)))


def _first_prompt(counts: RowCounts, tokenizer: Tokenizer | None) -> FirstPrompt | None:
    if not counts.first_prompt:
        return None
    row, ids = counts.first_prompt
    return {"row": row, "ids": ids, "text": tokenizer.decode([ids])[0] if tokenizer else None}


def _disk_bytes(job: Job, dataset: Dataset, totals: Counter[str]) -> int:
    """Before compression, if every answer runs to `max_tokens`."""
    sampling = job.sampling
    columns = result_schema(job, dataset.layout).names
    written = 4 + _TEXT_BYTES_PER_TOKEN * ("output_text" in columns)
    in_messages = _TEXT_BYTES_PER_TOKEN * bool(dataset.layout.transcript)
    per_output_token = written + in_messages + 4 * ("logprobs" in columns) + 8 * sampling.top_logprobs
    per_prompt_token = written * job.output.include_prompt + (4 + 8 * sampling.top_logprobs) * sampling.prompt_logprobs
    per_prompt_token += in_messages
    tokens = totals["output_tokens"] * per_output_token + totals["sample_prompt_tokens"] * per_prompt_token
    return tokens + totals["carried_bytes"] + totals["samples"] * _BYTES_PER_RESULT


def _time(rate: Rate, max_output_tokens: int, num_rows: int, placement: PlacementFindings) -> TimeEstimate:
    def hours(tokens: float) -> float:
        return tokens / rate.output_tokens_per_second / 3600

    likely = rate.output_tokens_per_row and hours(min(max_output_tokens, rate.output_tokens_per_row * num_rows))
    return {
        "output_tokens_per_second_per_gpu": rate.output_tokens_per_second,
        "max_gpu_hours": hours(max_output_tokens),
        "gpu_hours_at_benchmark_lengths": likely,
        "max_wall_hours": hours(max_output_tokens) / (placement["gpus"] or len(placement["replicas"])),
    }


def _output_problem(job: Job, fingerprint: Fingerprint, dataset: Dataset, on_cluster: bool) -> str | None:
    """Why the job cannot resume the results that are there."""
    try:
        check_output(job, fingerprint, dataset.num_rows, sees_gpus=not on_cluster)
    except InvalidJob as error:
        return str(error)
    return None
