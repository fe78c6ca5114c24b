"""All that can be known of a run, and refused, before its output is touched or an engine loads."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenmill.cluster.placement import RankHost
from tokenmill.errors import InvalidJob
from tokenmill.inputs.arrays import Flags
from tokenmill.inputs.dataset import Dataset, open_dataset
from tokenmill.inputs.files import find_files
from tokenmill.job.spec import Job
from tokenmill.report.format import counted
from tokenmill.rollout.results import rollout_schema
from tokenmill.rollout.rollout import Rollout, open_rollout
from tokenmill.rows.finish import result_schema
from tokenmill.rows.prepare import Preparer
from tokenmill.rows.warnings import job_warnings
from tokenmill.runtime.openai_batch import fit_to_batch
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.resolve import Resolved, resolve
from tokenmill.store.bounds import Bounds
from tokenmill.store.changes import in_recorded_order
from tokenmill.store.fingerprint import Fingerprint, job_fingerprint
from tokenmill.store.folder import OutputFolder

FIRST_ROWS = 1000
_FIRST_ROWS_CPU_SECONDS = 15.0  # a template that loops on every row would take a quarter of an hour


@dataclass(frozen=True)
class Preflight:
    job: Job
    """As it will run, with what a batch file asks for."""
    dataset: Dataset
    resolved: Resolved
    rollout: Rollout | None
    fingerprint: Fingerprint
    notes: tuple[str, ...]
    """What to tell the user if there is work to do."""
    warnings: tuple[str, ...]


def preflight(job: Job, options: RunOptions, hosts: Sequence[RankHost]) -> Preflight:
    dataset = open_input(job, overwrite=options.overwrite)
    resolver = partial(resolve, hosts=hosts, overwrite=options.overwrite, streaming=options.streaming)
    job, resolved = fit_to_batch(job, dataset, resolver)
    setup, places = resolved.setup, resolved.places
    rollout = open_rollout(job, resolved.source, setup) if resolved.source else None
    if rollout is None:
        _refuse_bad_beginning(job, dataset, Preparer(job, dataset.layout, setup.model, resolved.blueprint.limits))
    fingerprint = fingerprint_of(job, resolved, dataset, rollout)
    hardware = f"{counted(places[0].num_gpus, 'GPU')} each" if places[0].num_gpus else "the CPU"
    backend = f"backend {setup.engine.backend}, as {resolved.backend_reason}"
    note = f"{counted(len(places), 'replica')} on {hardware}; {backend}"
    notes, warnings = (note, *resolved.placement.notes), tuple(job_warnings(job, dataset, setup))
    return Preflight(job, dataset, resolved, rollout, fingerprint, notes, warnings)


def open_input(job: Job, *, overwrite: bool = False) -> Dataset:
    """With its rows numbered as the job's output folder has them."""
    files = find_files(job)
    return open_dataset(job, files if overwrite else in_recorded_order(OutputFolder(job.output.path), files))


def fingerprint_of(job: Job, resolved: Resolved, dataset: Dataset, rollout: Rollout | None) -> Fingerprint:
    layout, code = dataset.layout, resolved.source.digests() if resolved.source else None
    schema = rollout_schema(rollout.record_schema, layout) if rollout else result_schema(job, layout)
    limits = resolved.blueprint.limits
    memory_gb = min((gpu.memory_gb for place in resolved.places for gpu in place.gpus), default=0)
    bounds = Bounds.of(job.model_dump(mode="json"), limits.max_prompt_tokens, limits.max_sequence_tokens, memory_gb)
    return job_fingerprint(job, resolved.setup, resolved.dtype, bounds, dataset, schema, code)


def _refuse_bad_beginning(job: Job, dataset: Dataset, preparer: Preparer) -> None:
    """As a rule the very first row is good, and no other is looked at."""
    if dataset.num_rows < FIRST_ROWS or job.max_error_rate == 1:
        return
    errors, deadline = [], time.thread_time() + _FIRST_ROWS_CPU_SECONDS
    windows = (window for rows in (range(1), range(1, FIRST_ROWS)) for window in dataset.windows(partial(_among, rows)))
    for batch in (batch for window in windows for batch in window.to_batches(max_chunksize=16)):
        prepared = preparer.prepare(batch)
        if len(prepared.requests):
            return
        errors += prepared.errors.select(["row", "error_code", "error"]).to_pylist()
        if len(errors) > 1 and time.thread_time() > deadline:
            break
    code, count = Counter(error["error_code"] for error in errors).most_common(1)[0]
    example = next(error for error in errors if error["error_code"] == code)
    raise InvalidJob(
        f"the first {len(errors):,} rows are all bad, {count:,} of them with {code} (row {example['row']}: "
        f"{example['error']}). Nothing was run. To run the job all the same, set max_error_rate: 1"
    )


def _among(rows: range, start: int, stop: int) -> Flags:
    flags = np.zeros(stop - start, np.bool_)
    flags[max(0, rows.start - start) : max(0, rows.stop - start)] = True
    return flags
