"""Checks a job, freezes it in its output folder, and queues it on Slurm."""

import logging
import secrets
import shutil
import time
from functools import partial
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tokenmill.checkpoint.files import ModelFiles, locate_model
from tokenmill.cluster.mpi import find_mpi
from tokenmill.cluster.placement import NoRoom
from tokenmill.cluster.slurm import ACTIVE_STATES, job_state, queue_script
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.io import is_url
from tokenmill.job.load import dump_job
from tokenmill.job.spec import Job
from tokenmill.launch.slurm.script import Allocation, Submission, allocated_hosts, batch_script, sbatch_options
from tokenmill.rows.prepare import check_model_fits
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.runtime.resolve import Resolved, resolve
from tokenmill.store.manifest import check_output
from tokenmill.store.redact import redact
from tokenmill.store.staging import explain_write_error

log = logging.getLogger(__name__)


def prepare_submission(job: Job, *, dry_run: bool, overwrite: bool = False, retry_errors: bool = False) -> Submission:
    """Make every check that needs no GPU. This writes nothing, but fetches the model: in a dry run, without weights."""
    _refuse_secrets(job)
    resolved = _resolve(job, overwrite)
    allocation, model = Allocation.of(job, resolved.blueprint.world_size), resolved.setup.model
    for name, path in (("image", job.slurm.image), ("python", None if job.slurm.container else job.slurm.python)):
        if path and path.startswith("/") and not Path(path).exists():
            log.warning("slurm.%s: there is no %s here, and the job will fail unless the nodes have it", name, path)
    is_ready = _input_is_ready(job, model)  # before the weights, which may take an hour to fetch
    if not dry_run and is_ready:
        checked = preflight(job, RunOptions(overwrite=overwrite), resolved.hosts)
        check_output(job, checked.fingerprint, checked.dataset.num_rows, overwrite=overwrite)
    elif not dry_run:
        locate_model(job.engine)

    if model.hub_commit:
        job = job.model_copy(update={"engine": job.engine.model_copy(update={"revision": model.hub_commit})})
    return Submission(
        job=job,
        name=f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}",
        allocation=allocation,
        mpi_plugin=job.slurm.mpi or ("pmix" if job.slurm.container else find_mpi().srun_plugin),
        folders_read=[*_input_folders(job), *_model_folders(model)],
        environment=_hub_settings(model),
        first_options=["--overwrite"] * overwrite + ["--retry-errors"] * retry_errors,
    )


def queue(submission: Submission) -> str:
    """Returns the Slurm job's id."""
    out, id_file, script = submission.out, submission.job_id_file, batch_script(submission)
    earlier = id_file.read_text().strip() if id_file.exists() else None
    if earlier and not submission.job.slurm.dependency and job_state(earlier) in ACTIVE_STATES:
        raise InvalidJob(
            f"Slurm job {earlier} is already queued or running on {out.path}: wait, or `scancel {earlier}`"
        )
    try:
        out.create()
        submission.folder.mkdir(parents=True, mode=0o755)  # the script runs what is put here
        submission.job_file.write_text(dump_job(submission.job), encoding="utf-8")
        submission.script_file.write_text(script)
    except OSError as error:
        raise explain_write_error(error, out.path) from error
    try:
        job_id = queue_script(submission.script_file, sbatch_options(submission))
    except InvalidJob:
        shutil.rmtree(submission.folder)
        raise
    id_file.write_text(f"{job_id}\n")
    return job_id


def _refuse_secrets(job: Job) -> None:
    for section, settings in job.model_dump(mode="json", include={"engine", "slurm"}).items():
        for name, value in settings.items():
            if redact(value) != value:
                raise InvalidJob(
                    f"{section}.{name} seems to hold a secret, and the submitted job is kept in the output folder. "
                    "Export it in your shell, whose environment the job inherits, or `source` a private file"
                )


def _resolve(job: Job, overwrite: bool) -> Resolved:
    try:
        resolved = resolve(job, partial(allocated_hosts, job), overwrite=overwrite, weights=False)
    except NoRoom as error:
        gpus = f" and gpus_per_node: {job.slurm.gpus_per_node}" if job.slurm.gpus_per_node else ""
        raise InvalidJob(f"with slurm.nodes: {job.slurm.nodes}{gpus}, {error}") from None
    for note in resolved.placement.notes:
        log.warning("%s", note)
    return resolved


def _input_is_ready(job: Job, model: ModelFiles) -> bool:
    try:
        check_model_fits(job, open_dataset(job).layout, model)
    except InvalidJob as error:
        if not job.slurm.dependency:
            raise
        log.warning("the input is not ready, which is fine if the jobs that this one waits for write it: %s", error)
        return False
    return True


def _input_folders(job: Job) -> list[Path]:
    """For a glob, or a path that is not there yet, the nearest folder that is."""
    paths = [Path(path.removeprefix("file://")) for path in job.input.path if not is_url(path.removeprefix("file://"))]
    folders = [next(folder for folder in (path, *path.parents) if folder.is_dir()) for path in paths]
    return [*folders, *(folder.resolve() for folder in folders)]


def _model_folders(model: ModelFiles) -> list[Path]:
    """A snapshot in the hub's cache is made of links to files elsewhere in it."""
    folders = filter(None, (model.folder, model.tokenizer_folder))
    return [Path(HF_HUB_CACHE) if folder.is_relative_to(HF_HUB_CACHE) else folder for folder in folders]


def _hub_settings(model: ModelFiles) -> dict[str, str]:
    """The nodes read what was fetched here, and need no network."""
    uses_hub = Path(HF_HUB_CACHE) in _model_folders(model)
    return {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"} if uses_hub else {}
