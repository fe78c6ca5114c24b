"""All that can be known of a run, and refused, before its output is touched or an engine loads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenmill.checkpoint.files import ModelFiles, locate_model
from tokenmill.cluster.placement import Place, RankHost, place_replicas
from tokenmill.errors import InvalidJob
from tokenmill.executors.backends import BACKENDS, choose_backend, get_backend, make_setup
from tokenmill.executors.protocol import Blueprint, Setup
from tokenmill.inputs.arrays import Flags
from tokenmill.inputs.dataset import Dataset, open_dataset
from tokenmill.job.spec import Job
from tokenmill.report.format import counted
from tokenmill.rows.finish import result_schema
from tokenmill.rows.prepare import Preparer
from tokenmill.runtime.options import RunOptions
from tokenmill.store.fingerprint import Fingerprint, job_fingerprint
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import recorded_backend

FIRST_ROWS = 1000


@dataclass(frozen=True)
class Preflight:
    dataset: Dataset
    setup: Setup
    blueprint: Blueprint
    places: tuple[Place | None, ...]
    fingerprint: Fingerprint
    notes: tuple[str, ...]
    """What to tell the user if there is work to do."""


def preflight(job: Job, options: RunOptions, hosts: Sequence[RankHost]) -> Preflight:
    dataset = open_dataset(job)
    has_gpu = any(gpu.uuid for host in hosts for gpu in host.gpus)
    setup, reason = resolve_setup(job, locate_model(job.engine), options, has_gpu=has_gpu)
    backend = get_backend(setup.engine.backend)
    blueprint = backend.inspect(setup)
    placement = place_replicas(hosts, blueprint.world_size, job.replicas)
    places = [place for place in placement.places if place]
    if len(places[0].nodes) > 1:
        setup = setup.model_copy(update={"num_nodes": len(places[0].nodes)})
        blueprint = backend.inspect(setup)
    _refuse_bad_beginning(job, dataset, Preparer(job, dataset.layout, setup.model, blueprint.limits))
    schema = result_schema(job, dataset.layout)
    fingerprint = job_fingerprint(job, setup, dataset.fingerprint(), schema, has_gpu=has_gpu)
    hardware = f"{counted(places[0].num_gpus, 'GPU')} each" if places[0].num_gpus else "the CPU"
    note = f"{counted(len(places), 'replica')} on {hardware}; backend {setup.engine.backend}, as {reason}"
    return Preflight(dataset, setup, blueprint, placement.places, fingerprint, (note, *placement.notes))


def resolve_setup(job: Job, model: ModelFiles, options: RunOptions, *, has_gpu: bool) -> tuple[Setup, str]:
    """With the reason for its backend. A resumed job keeps the one that it began with."""
    backend, reason = choose_backend(job.engine, model, has_gpu, job.sampling)
    if job.engine.backend == "auto" and not options.overwrite:
        recorded = recorded_backend(OutputFolder(job.output.path))
        if recorded in BACKENDS and recorded != backend:  # never a module:Class, as OUT must not choose what code runs
            backend, reason = recorded, "the job began with it"
    job = job.model_copy(update={"engine": job.engine.model_copy(update={"backend": backend})})
    return make_setup(job, model, has_gpu=has_gpu, streaming=options.streaming), reason


def _refuse_bad_beginning(job: Job, dataset: Dataset, preparer: Preparer) -> None:
    """As a rule the very first row is good, and no other is looked at."""
    if dataset.num_rows < FIRST_ROWS or job.max_error_rate == 1:
        return
    errors = []
    for rows in (range(1), range(1, FIRST_ROWS)):
        for window in dataset.windows(partial(_among, rows)):
            for batch in window.to_batches(max_chunksize=64):
                prepared = preparer.prepare(batch)
                if len(prepared.requests):
                    return
                errors += prepared.errors.select(["row", "error_code", "error"]).to_pylist()
    code, count = Counter(error["error_code"] for error in errors).most_common(1)[0]
    example = next(error for error in errors if error["error_code"] == code)
    raise InvalidJob(
        f"the first {FIRST_ROWS:,} rows are all bad, {count:,} of them with {code} (row {example['row']}: "
        f"{example['error']}). Nothing was run. To run the job all the same, set max_error_rate: 1"
    )


def _among(rows: range, start: int, stop: int) -> Flags:
    flags = np.zeros(stop - start, np.bool_)
    flags[max(0, rows.start - start) : max(0, rows.stop - start)] = True
    return flags
